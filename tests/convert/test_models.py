"""Real architectures against stock: results in float64, and peak memory."""

import copy

import pytest
import torch
from support import growth, native
from support.architectures import ARCHITECTURES, models, timm
from support.models import memory_shares, results_of

import safe_ops

# The most that each architecture's `memory_shares` may be. A change that lowers one writes the new figures here.
PINNED = {
    "resnet18": (0.58, 0.4751),
    "resnet50": (0.56, 0.5329),
    "resnext50_32x4d": (0.55, 0.5254),
    "mobilenet_v2": (0.35, 0.3452),
    "mobilenet_v3_small": (0.39, 0.3677),
    "efficientnet_b0": (0.32, 0.3102),
    "densenet121": (0.25, 0.1995),
    "regnet_y_400mf": (0.53, 0.477),
    "shufflenet_v2_x0_5": (0.45, 0.4084),
    "mnasnet0_5": (0.51, 0.5017),
    "squeezenet1_1": (0.43, 0.3101),
    "resnetv2_18": (0.51, 0.3814),
    "cs3darknet_s": (0.40, 0.3263),
    "ghostnet_050": (0.40, 0.3603),
    "repvgg_a0": (0.76, 0.686),
    "dla34": (0.50, 0.4393),
    "tf_efficientnetv2_b0": (0.36, 0.3286),
    "mobilevit_xxs": (0.44, 0.4165),
    "lraspp": (0.55, 0.4237),
    "ssdlite_backbone": (0.45, 0.4241),
    "retinanet": (1.00, 0.9593),
    "r2plus1d": (0.65, 0.5076),
    "unet": (0.64, 0.4802),
    "dcgan": (0.83, 0.6571),
}
each_architecture = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("resnet18", "unet") else pytest.mark.slow) for name in ARCHITECTURES],
)


def scramble(model):
    """Random gammas of both signs, a fifth of them zero."""
    with torch.no_grad():
        for module in model.modules():
            if hasattr(module, "running_var"):
                gamma = (torch.rand_like(module.weight) + 0.5) * torch.randn_like(module.weight).sign()
                module.weight.copy_(gamma * (torch.rand_like(gamma) > 0.2))
                module.bias.normal_(0, 0.3)
    return model


@each_architecture
def test_results_match_stock(name, verified, anywhere):
    factory, shape, _ = ARCHITECTURES[name]
    stock, x = scramble(factory().double()), torch.randn(shape, dtype=torch.float64)
    converted = [safe_ops.convert(copy.deepcopy(stock), recompute=level) for level in (True, "more")]
    for training in (True, False):
        results = []
        for model in (stock, *converted):
            with growth(native.kernel_calls) as calls, growth(native.rebuilds) as rebuilds:
                results.append(results_of(model.train(training), x))
            assert (calls() > 0) == (model is not stock)
            assert (rebuilds() > 0) == (model is not stock)
        torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=1e-8, atol=1e-8)


@each_architecture
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_memory_is_at_most_as_pinned(name, threads):
    """The peak includes oneDNN's scratch memory, which depends a little on the processor. What is held does not."""
    make, _, shape = ARCHITECTURES[name]
    peak, held = memory_shares(make(), torch.randn(shape))
    print("PIN", name, round(peak, 2), round(held, 4))
    assert peak <= min(PINNED[name][0] + 0.03, 1.01) and held <= PINNED[name][1] + 0.001


@pytest.mark.slow
@pytest.mark.parametrize("patched", [False, True], ids=["convert", "patch"])
def test_mobilenet_v2_needs_well_under_half(patched):
    assert memory_shares(models.mobilenet_v2(), torch.randn(16, 3, 224, 224), patched)[0] <= 0.40


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.slow
def test_frozen_batch_norm_needs_less_than_stock(trainable):
    model = models.resnet18()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval().requires_grad_(trainable)
    assert memory_shares(model, torch.randn(8, 3, 160, 160))[0] < 0.9


@pytest.mark.slow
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
