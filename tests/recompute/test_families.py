"""Each family of models gives stock's results, in less memory."""

import copy

import pytest
import torch
from support import assert_same, growth, native, rebuilding
from support.families import FAMILIES, model_and_input, need, vision
from support.models import memory_shares, results_of

import safe_ops

pytestmark = [pytest.mark.filterwarnings("ignore")]
each_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("convnext", "vit") else pytest.mark.slow) for name in FAMILIES]
)


@each_family
def test_results_match_stock_and_recipes_cause_no_copy(name, verified, anywhere):
    stock, x = model_and_input(name, torch.float64)
    converted = [safe_ops.convert(copy.deepcopy(stock), recompute=level) for level in (True, "more")]
    expected = results_of(stock, x)
    with growth(native.bytes_copied) as copied:  # an in-place SiLU keeps a copy of its input, as on stock
        results_of(safe_ops.convert(copy.deepcopy(stock), recompute=False), x)
        without_recipes = copied()
    for model in converted:
        with rebuilding(), growth(native.bytes_copied) as copied:
            torch.testing.assert_close(results_of(model, x), expected, rtol=1e-8, atol=1e-8)
        assert copied() <= without_recipes


@each_family
def test_memory_is_at_most_as_pinned(name):
    stock, x = model_and_input(name)
    peaks, held = zip(*(memory_shares(stock, x, recompute=level) for level in (True, "more")), strict=True)
    print("PIN", name, [round(value, 2) for value in held], peaks)
    assert max(peaks) <= 1 and all(share <= pin + 0.02 for share, pin in zip(held, FAMILIES[name][2], strict=True))


def gradients_of(model, x):
    return torch.cat([value.flatten() for name, value in results_of(model, x)[1].items() if name.startswith("grad.")])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convnext", "vit", "llama", "gpt2", "diffusion_unet"])
def test_the_gradients_and_the_saving_hold_under_autocast(name):
    stock, x = model_and_input(name)
    exact = gradients_of(stock, x)
    stock.forward = torch.autocast("cpu")(stock.forward)
    stocks_error = (gradients_of(stock, x) - exact).norm()
    with safe_ops.patch(recompute=False):
        kept = gradients_of(stock, x)
    with safe_ops.patch(), rebuilding():
        actual = gradients_of(stock, x)
    assert_same(actual, kept)
    assert (actual - exact).norm() <= 1.5 * stocks_error < 0.2 * exact.norm()
    assert memory_shares(stock, x, patched=True)[1] <= FAMILIES[name][2][0] + 0.05


@pytest.mark.slow
def test_with_no_kernels_stocks_are_replayed(no_kernels):
    stock, x = vision("resnet50")(), torch.randn(8, 3, 160, 160)
    assert memory_shares(stock, x)[0] <= 0.65
    stock, x = stock.double(), x[:2, :, :64, :64].double()
    with rebuilding():
        actual = results_of(safe_ops.convert(copy.deepcopy(stock)), x)
    torch.testing.assert_close(actual, results_of(stock, x), rtol=0, atol=0)


def meta_tensor(x):
    return need("monai.data").MetaTensor(x, meta={"name": "scan"})


def tv_image(x):
    return need("torchvision.tv_tensors").Image(x)


class Marked(torch.Tensor):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [meta_tensor, tv_image, lambda x: x.as_subclass(Marked)], ids=["monai", "tv", "own"])
@pytest.mark.parametrize("name", ["dynunet", "segresnet", "attention_unet", "inception"])
def test_a_subclass_gets_the_saving_and_keeps_its_class(name, wrap):
    stock, x = model_and_input(name)
    assert memory_shares(stock, wrap(x))[1] <= FAMILIES[name][2][0] + 0.03
    stock, x = stock.double(), wrap(x.double())
    with rebuilding():
        (output,), state = results_of(safe_ops.convert(copy.deepcopy(stock)), x)
    (expected,), expected_state = results_of(stock, x)
    assert type(output) is type(expected) and repr(vars(output)) == repr(vars(expected))
    plain = [tensor.as_subclass(torch.Tensor) for tensor in (output, expected)]
    torch.testing.assert_close([plain[0], state], [plain[1], expected_state], rtol=1e-8, atol=1e-8)
