"""Models of many families at working sizes, each with its input and the memory and time that it should need."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from safe_ops._tools.bench.models import Race
from safe_ops._tools.bench.workloads import Workload


class Case(NamedTuple):
    title: str
    make: Callable[[], nn.Module]
    input: Callable[[], torch.Tensor]
    memory: float  # the most that its peak may be by default, as a share of stock's
    more: float | None = None  # likewise, with recompute="more"
    time: float = 1.02  # the most that a step may take by default


def vision(name, **options):
    def make():
        import torchvision

        return torchvision.models.get_model(name, **options)

    return make


def timm(name, **options):
    def make():
        import timm

        return timm.create_model(name, **options)

    return make


def monai(name, **options):
    def make():
        import monai.networks.nets

        return getattr(monai.networks.nets, name)(spatial_dims=3, in_channels=1, out_channels=2, **options)

    return make


def language(name, **options):
    def make():
        import transformers

        config = getattr(transformers, f"{name}Config")(num_hidden_layers=8, num_attention_heads=8, **options)
        config.vocab_size, config.use_cache, config.bos_token_id, config.eos_token_id = 1000, False, 1, 2
        return getattr(transformers, f"{name}Model")(config)

    return make


def frozen_resnet():
    import torchvision

    return torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.05))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        import diffusers

        self.net = diffusers.UNet2DModel(block_out_channels=(64, 128, 128, 256))

    def forward(self, images):
        return self.net(images, 10).sample


class FasterRCNN(nn.Module):
    """Its losses, on a backbone with FrozenBatchNorm2d and a frozen stem, as in fine-tuning."""

    def __init__(self):
        super().__init__()
        from torchvision.models import detection

        backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
        for name, buffer in backbone.named_buffers():
            if name.endswith("bn3.weight"):
                buffer.fill_(0.1)  # or random weights would make the activations overflow
        self.net = detection.FasterRCNN(backbone, 5, min_size=512, max_size=512, box_batch_size_per_image=128)

    def forward(self, images):
        target = {"boxes": images.new_tensor([[50, 90, 300, 400]]), "labels": torch.tensor([1])}
        return self.net(list(images), [target] * len(images))


def images(batch, size=224):
    return lambda: torch.randn(batch, 3, size, size)


def volumes(batch, size):
    return lambda: torch.randn(batch, 1, size, size, size)


def tokens(batch, length):
    return lambda: torch.randint(1000, (batch, length))


llama = language("Llama", hidden_size=512, intermediate_size=1376)
DYNUNET = {"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3}
WIDTHS = (16, 32, 64, 128)

CASES = {
    "resnet18": Case("ResNet-18", vision("resnet18"), images(16), 0.70),
    "resnet50": Case("ResNet-50", vision("resnet50"), images(16), 0.58, more=0.40, time=0.92),
    "mobilenet_v2": Case("MobileNetV2", vision("mobilenet_v2"), images(16), 0.35, time=0.80),
    "efficientnet_b0": Case("EfficientNet-B0", vision("efficientnet_b0"), images(16), 0.35, time=0.92),
    "densenet121": Case("DenseNet-121", vision("densenet121"), images(16), 0.28, time=0.92),
    "resnet50_drop_path": Case("ResNet-50 with drop_path", timm("resnet50", drop_path_rate=0.1), images(16), 0.66),
    "resnet50_frozen": Case("ResNet-50 with FrozenBatchNorm2d", frozen_resnet, images(16), 1.00, more=0.85),
    "resnet50_gn": Case("ResNet-50 with GroupNorm", timm("resnet50_gn"), images(8), 0.66, time=0.97),
    "faster_rcnn": Case("Faster R-CNN", FasterRCNN, images(2, 512), 1.00),
    "convnext_tiny": Case("ConvNeXt-T", timm("convnext_tiny"), images(8), 0.56, more=0.30),
    "vit_small": Case("ViT-S", timm("vit_small_patch16_224"), images(16), 0.69),
    "swin_tiny": Case("Swin-T", timm("swin_tiny_patch4_window7_224"), images(8), 0.69),
    "dynunet": Case("MONAI DynUNet", monai("DynUNet", filters=WIDTHS, **DYNUNET), volumes(2, 64), 0.76, time=0.97),
    "monai_unet": Case(
        "MONAI UNet",
        monai("UNet", channels=WIDTHS, strides=(2, 2, 2), num_res_units=2),
        volumes(2, 96),
        0.75,
        time=0.97,
    ),
    "segresnet": Case("MONAI SegResNet", monai("SegResNet", init_filters=16), volumes(1, 64), 0.68, time=0.97),
    "diffusion_unet": Case("Diffusion U-Net", Denoiser, images(4, 64), 0.53, time=0.97),
    "llama": Case("Llama", llama, tokens(4, 512), 0.63),
    "llama_lora": Case("Llama with LoRA", lora, tokens(4, 512), 1.00),
    "gpt2": Case("GPT-2", language("GPT2", hidden_size=512), tokens(4, 256), 0.43),
    "bert": Case("BERT", language("Bert", hidden_size=512, intermediate_size=2048), tokens(8, 128), 0.58),
}


def race_of(name, contenders):
    torch.manual_seed(0)
    case = CASES[name]
    return Race(case.title, Workload(case.make(), (case.input(),), {}), contenders)
