"""Real architectures against stock: results in float64, and peak memory."""

import copy
import statistics

import pytest
import torch
from networks import UNet, dcgan
from support import CPU, growth, native, needs_watch, state_and_gradients

import safe_ops
from safe_ops import _measure

models = pytest.importorskip("torchvision.models")
timm = pytest.importorskip("timm")

TORCHVISION = [
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "densenet121",
    "regnet_y_400mf",
    "shufflenet_v2_x0_5",
    "mnasnet0_5",
    "squeezenet1_1",
]
TIMM = ["resnetv2_18", "cs3darknet_s", "ghostnet_050", "repvgg_a0", "dla34", "tf_efficientnetv2_b0", "mobilevit_xxs"]
CLASSIFIERS = TORCHVISION + TIMM


class Detector(torch.nn.Module):
    """RetinaNet's losses or, in eval, its raw predictions, on a backbone with FrozenBatchNorm2d."""

    def __init__(self):
        super().__init__()
        backbone = models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        self.net = models.detection.RetinaNet(backbone, 3, min_size=64, max_size=64)

    def forward(self, images):
        if not self.training:
            return self.net.head(list(self.net.backbone(images).values()))
        target = {"boxes": images.new_tensor([[5, 9, 40, 50]]), "labels": torch.tensor([1])}
        return self.net(list(images), [target] * len(images))


# Each gives a factory, the input's shape for comparing results, and its shape for measuring memory.
IMAGES = (3, 3, 64, 64), (8, 3, 160, 160)
ARCHITECTURES = {
    **{name: (lambda name=name: models.get_model(name, num_classes=10), *IMAGES) for name in TORCHVISION},
    **{name: (lambda name=name: timm.create_model(name, num_classes=10), *IMAGES) for name in TIMM},
    "lraspp": (lambda: models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None), *IMAGES),
    "ssdlite_backbone": (
        lambda: models.get_model("ssdlite320_mobilenet_v3_large", weights_backbone=None).backbone,
        *IMAGES,
    ),
    "retinanet": (Detector, (2, 3, 64, 64), (8, 3, 64, 64)),
    "r2plus1d": (lambda: models.get_model("r2plus1d_18"), (2, 3, 4, 32, 32), (2, 3, 8, 64, 64)),
    "unet": (UNet, *IMAGES),
    "dcgan": (dcgan, (4, 16, 1, 1), (64, 16, 1, 1)),
}


def scramble(model):
    """Random gammas of both signs, a fifth of them zero."""
    with torch.no_grad():
        for module in model.modules():
            if hasattr(module, "running_var"):
                gamma = (torch.rand_like(module.weight) + 0.5) * torch.randn_like(module.weight).sign()
                module.weight.copy_(gamma * (torch.rand_like(gamma) > 0.2))
                module.bias.normal_(0, 0.3)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_results_match_stock(name):
    factory, shape, _ = ARCHITECTURES[name]
    stock = scramble(factory().double())
    converted, x = safe_ops.convert(copy.deepcopy(stock)), torch.randn(shape, dtype=torch.float64)
    for training in (True, False):
        results = []
        for model in (converted, stock):
            torch.manual_seed(1)
            model.train(training).zero_grad()
            with growth(native.kernel_calls) as calls:
                outputs = list(_measure.tensors_in(model(x)))
                sum(torch.asinh(y).square().mean() for y in outputs).backward()
            assert (calls() > 0) == (model is converted)
            results.append((outputs, state_and_gradients(model)))
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


def memory_share(stock, x, patched=False):
    peaks = []
    for ours in (True, False):
        model = safe_ops.convert(copy.deepcopy(stock)) if ours and not patched else stock
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        if ours and patched:
            safe_ops.patch()
        peaks.append(_measure.peak_memory(_measure.training_step(model, x), CPU))
        safe_ops.unpatch()
    return peaks[0] / peaks[1]


@needs_watch
def test_no_architecture_needs_more_memory_and_classifiers_need_much_less():
    shares = {name: memory_share(make(), torch.randn(shape)) for name, (make, _, shape) in ARCHITECTURES.items()}
    print({name: round(share, 2) for name, share in shares.items()})
    assert {name: share for name, share in shares.items() if share > 1.04} == {}
    assert statistics.geometric_mean(shares[name] for name in CLASSIFIERS) <= 0.65


@needs_watch
@pytest.mark.parametrize("patched", [False, True], ids=["convert", "patch"])
def test_mobilenet_v2_needs_well_under_half(patched):
    assert memory_share(models.mobilenet_v2(), torch.randn(16, 3, 224, 224), patched) <= 0.40


@needs_watch
@pytest.mark.parametrize("trainable", [False, True])
def test_frozen_batch_norm_needs_less_than_stock(trainable):
    model = models.resnet18()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval().requires_grad_(trainable)
    assert memory_share(model, torch.randn(8, 3, 160, 160)) < 0.9


def test_pretrained_resnet_gives_stocks_logits():
    try:
        stock = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download the weights: {error}")
    ours = timm.create_model("resnet18", act_layer=safe_ops.nn.ReLU, norm_layer=safe_ops.nn.BatchNorm2d).eval()
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 3, 224, 224)
    with torch.no_grad(), growth(native.kernel_calls) as calls:
        torch.testing.assert_close(ours(x), stock(x), rtol=1e-5, atol=1e-4)
    assert calls() == 20 + 17
