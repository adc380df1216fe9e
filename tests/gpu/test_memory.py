"""Whole models on a GPU: they save memory, and with no conflict they copy nothing."""

import copy

import pytest
import standin
import torch
from support import growth, name_of, native, rebuilding
from support.architectures import ARCHITECTURES, Detector
from support.families import FAMILIES, model_and_input

import safe_ops
from safe_ops._native.build import cuda
from safe_ops._tools import measure

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _benchmarking():
    """cuDNN then takes mutable pointers while it tries its algorithms."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        yield


def step_of(model, x, autocast=True):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    return measure.training_step(torch.autocast("cuda", enabled=autocast)(model), x)


def on_gpu(name):
    with GPU:
        return pytest.importorskip("torchvision.models").get_model(name)


@pytest.mark.launches
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=name_of)
@pytest.mark.parametrize(("name", "most"), [("resnet50", 0.62), ("vit_b_16", 0.75)])
def test_the_first_step_under_autocast(name, most, layout):
    stock, x = on_gpu(name).to(memory_format=layout), torch.ones(64, 3, 224, 224, device=GPU).to(memory_format=layout)
    step_of(stock, x)()  # cuDNN tries its algorithms now, or their workspaces would count towards our peak alone
    with growth(native.bytes_copied) as copied, growth(native.kernel_calls) as calls, rebuilding():
        ours = measure.peak_memory(step_of(safe_ops.convert(copy.deepcopy(stock)), x), GPU)
    # Replaying stock's BatchNorm would meet the bound too. Each of ours has a forward and a backward call.
    assert calls() >= 2 * sum(isinstance(module, torch.nn.BatchNorm2d) for module in stock.modules())
    share = ours / measure.peak_memory(step_of(stock, x), GPU)
    print(f"{name}: {share:.3f}")
    assert copied() == 0 and share <= most


@pytest.mark.launches
@pytest.mark.parametrize("elements", [1 << 17, 1 << 18])
def test_a_tensor_under_a_mebibyte_is_not_worth_a_launch(elements):
    x = torch.ones(elements, device=GPU, requires_grad=True)
    with growth(native.rebuilds) as rebuilt, safe_ops.patch():
        x.sin().cos().sum().backward()
    assert rebuilt() == (x.nbytes >= 1 << 20)


def launches_of(model, x):
    step = step_of(model, x, autocast=False)
    step()
    with standin.trace() as works:
        step()
    return len(works)


@pytest.mark.traced
@pytest.mark.parametrize("layer", [torch.nn.Dropout(), torch.nn.MaxPool2d(3, 2, 1)], ids=["dropout", "max_pool"])
def test_packing_takes_one_launch_each_way(layer):
    model, x = torch.nn.Sequential(layer), torch.ones(8, 16, 64, 64, device=GPU, requires_grad=True)
    stock = launches_of(model, x)
    with rebuilding():
        assert 2 <= launches_of(safe_ops.convert(model), x) - stock <= 3  # the loss saves the output, which is rebuilt


@pytest.mark.traced
@pytest.mark.launches
@pytest.mark.parametrize("name", ["llama", "lora", "gemma"])
def test_a_language_model_takes_fewer_launches_than_on_stock(name):
    model, x = model_and_input(name, torch.bfloat16, GPU)
    x = x.repeat(4096 // x.numel(), 1)  # so that its activations are worth a launch
    stock = launches_of(model, x)
    with rebuilding():
        assert launches_of(safe_ops.convert(model), x) < stock


@pytest.mark.traced
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=name_of)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_resnet_needs_only_the_kernels_that_an_install_builds(autocast, layout):
    model = safe_ops.convert(on_gpu("resnet50").to(memory_format=layout))
    with standin.trace() as works:
        step_of(model, torch.ones(32, 3, 224, 224, device=GPU).to(memory_format=layout), autocast)()
    launched = {work.name for work in works if work.name.startswith("safe_ops")}
    assert launched and launched - set(cuda.common_kernels()) == set()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", [*ARCHITECTURES, *FAMILIES])
def test_no_byte_is_copied(name, autocast):
    if name in FAMILIES:
        model, x = model_and_input(name, device=GPU)
    else:
        model, x = ARCHITECTURES[name][0]().cuda(), torch.randn(ARCHITECTURES[name][1], device=GPU)
    for module in model.modules():
        # These overwrite a value that backward needs, so they copy it, as stock's do.
        if isinstance(module, torch.nn.SiLU | torch.nn.Hardswish | torch.nn.Hardsigmoid | torch.nn.Dropout):
            module.inplace = False
    if isinstance(model, Detector):
        model.training = False  # its loss has shapes that depend on values
    with growth(native.bytes_copied) as copied:
        step_of(safe_ops.convert(model), x, autocast)()
    assert copied() == 0
