"""U-Nets, transformers and detectors from other libraries, at small sizes."""

import pytest
import torch

need = pytest.importorskip


def vision(name, **options):
    return lambda: need("torchvision.models").get_model(name, **options)


def timm(name, **options):
    return lambda: need("timm").create_model(name, num_classes=10, **options)


def monai(name, **options):
    return lambda: getattr(need("monai.networks.nets"), name)(spatial_dims=3, in_channels=1, out_channels=2, **options)


def language(name, **options):
    def make():
        library = need("transformers")
        # As in real ones, the products sum over too many terms to be replayed, and a head is 64 wide.
        sizes = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 50}
        special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
        return library.AutoModel.from_config(library.AutoConfig.for_model(name, **sizes, **special, **options))

    return make


def lora():
    peft = need("peft")
    return peft.get_peft_model(
        llama(), peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    )


class Diffusion(torch.nn.Module):
    def __init__(self, name, *conditions, **options):
        super().__init__()
        self.net, self.conditions = getattr(need("diffusers"), name)(**options), conditions

    def forward(self, x):
        return self.net(x, *(value.to(x if value.dim() > 1 else x.device) for value in self.conditions)).sample


def diffusion(name, *conditions, **options):
    return lambda: Diffusion(name, *conditions, **options)


llama = language("llama", intermediate_size=688)
STEP, SMALL_UNET = torch.tensor([10] * 4), {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
BLOCKS = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
CROSS = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 8,
}
CODER = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
DIT = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 3, "sample_size": 16}
DYNAMIC = {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2] * 2, "filters": (8, 16, 32)}
IMAGES, VOLUMES, TOKENS = (4, 3, 64, 64), (2, 1, 24, 24, 24), (8, 64)

# Each with its input's shape, and the most of stock's that its forward pass may hold, by default and with "more".
FAMILIES = {
    "vgg": (lambda: vision("vgg11")().features, IMAGES, (0.28, 0.28)),
    "inception": (vision("googlenet", init_weights=False, aux_logits=False), IMAGES, (0.33, 0.26)),
    "convnext": (timm("convnext_atto", drop_path_rate=0.2), IMAGES, (0.5, 0.12)),
    "convnextv2": (timm("convnextv2_atto"), IMAGES, (0.32, 0.07)),
    "group_norm": (timm("resnet10t", norm_layer="groupnorm1", drop_path_rate=0.2), IMAGES, (0.48, 0.40)),
    "nfnet": (timm("test_nfnet"), IMAGES, (0.61, 0.29)),
    "vit": (timm("vit_small_patch16_224", img_size=64, depth=3, attn_drop_rate=0.1), IMAGES, (0.61, 0.54)),
    "quick_gelu": (timm("vit_small_patch16_224", img_size=64, depth=3, act_layer="quick_gelu"), IMAGES, (0.5, 0.5)),
    "eva": (timm("eva02_small_patch14_224", img_size=56, depth=3), (4, 3, 56, 56), (0.52, 0.52)),
    "swin": (
        timm("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2), embed_dim=48, num_heads=(3, 6)),
        IMAGES,
        (0.74, 0.32),
    ),
    "dynunet": (monai("DynUNet", **DYNAMIC), VOLUMES, (0.52, 0.35)),
    "monai_unet": (
        monai("UNet", channels=(8, 16, 32), strides=(2, 2), num_res_units=2, dropout=0.1),
        VOLUMES,
        (0.35, 0.24),
    ),
    "segresnet": (monai("SegResNet", init_filters=8, dropout_prob=0.2), VOLUMES, (0.5, 0.43)),
    "attention_unet": (monai("AttentionUnet", channels=(4, 8, 16), strides=(2, 2)), VOLUMES, (0.43, 0.18)),
    "diffusion_unet": (diffusion("UNet2DModel", STEP, **SMALL_UNET, **BLOCKS), (4, 3, 16, 16), (0.37, 0.15)),
    "conditional_unet": (
        diffusion("UNet2DConditionModel", STEP, torch.ones(4, 5, 8).cumsum(1), **SMALL_UNET, **CROSS),
        (4, 4, 16, 16),
        (0.48, 0.13),
    ),
    "autoencoder": (diffusion("AutoencoderKL", **SMALL_UNET, **CODER), (4, 3, 16, 16), (0.38, 0.2)),
    "dit": (diffusion("DiTTransformer2DModel", STEP, STEP, **DIT), (4, 4, 16, 16), (0.54, 0.14)),
    "llama": (llama, TOKENS, (0.54, 0.54)),
    "lora": (lora, TOKENS, (0.43, 0.43)),
    "gpt2": (language("gpt2"), TOKENS, (0.34, 0.28)),
    "bert": (language("bert", intermediate_size=1024), TOKENS, (0.52, 0.43)),
    "gemma": (language("gemma2", intermediate_size=1024, head_dim=64, num_key_value_heads=2), TOKENS, (0.46, 0.4)),
}


def model_and_input(name, dtype=torch.float32, device=None):
    make, shape, _ = FAMILIES[name]
    device = device or torch.empty(0).device
    model, x = (
        make().to(device, dtype),
        torch.randint(3, 50, shape) if shape == TOKENS else torch.randn(shape, dtype=dtype),
    )
    return model.train(), x.to(device)
