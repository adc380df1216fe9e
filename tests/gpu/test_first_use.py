"""The self-check, with PyTorch's own allocator, capture and threads round it. tests/native/test_gpu.py has the rest."""

import gc

import pytest
import standin
import torch
from support import leaf

import safe_ops
from safe_ops import functional as F
from safe_ops._native import gpu as first_use
from safe_ops._tools import check

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def passed(gpu, monkeypatch):
    """Leaves every family unchecked. Gives a function that lists those which have passed since."""
    for name in ("_unchecked", "_passed", "_put_off"):
        monkeypatch.setattr(first_use, name, set())
    first_use.prepare_on_first_use(check.first_failure)
    with standin.set_to(most_blocks=0):
        yield lambda: sorted((use.family, use.general) for use in first_use._passed)


def test_a_full_gpu_is_checked_once_it_has_room(passed):
    x, filling = leaf(64, device="cuda").clone(), []
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                filling.append(torch.empty(1 << 14, dtype=torch.uint8, device="cuda"))
        del filling[-1]  # which is room for the op, but not for its check
        assert not F.relu_(x).grad_fn.name().startswith("Safe") and passed() == []
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert F.relu_(x).grad_fn.name().startswith("Safe") and passed() == [("relu", False)]


def test_capture_uses_what_has_passed_and_checks_nothing_more(passed):
    x = leaf(64, device="cuda")
    F.relu(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours = [function(x).grad_fn.name().startswith("Safe") for function in (F.relu, F.silu)]
    assert ours == [True, False] and passed() == [("relu", False)]


def test_backward_checks_the_kernel_that_an_unaligned_gradient_needs(passed):
    x, dy = torch.randn(64), torch.randn(65)
    y = F.relu(on_gpu := x.cuda().requires_grad_())
    assert passed() == [("relu", False)]
    assert torch.equal(torch.autograd.grad(y, on_gpu, dy.cuda()[1:])[0].cpu(), dy[1:] * (x > 0))
    assert passed() == [("relu", False), ("relu", True)]


def test_cross_entropy_is_checked_before_it_is_used(passed):
    x, target = leaf(8, 100, dtype=torch.bfloat16, device="cuda"), torch.arange(8).cuda()
    with torch.autocast("cuda"):
        loss, stocks = F.cross_entropy(x, target), torch.nn.functional.cross_entropy(x, target)
    assert loss.grad_fn.name().startswith("Safe") and loss.dtype == stocks.dtype and passed() == [("losses", True)]


def test_programs_are_checked_in_the_middle_of_a_converted_step(passed):
    x, dy = torch.randn(64, 512), torch.randn(64, 512)
    on_gpu = x.cuda().requires_grad_()
    with safe_ops.patch():
        y = on_gpu * on_gpu.tanh()
    assert y.grad_fn.name() == "SafeMulBackward" and passed() == [("programs", True)]
    (expected,) = torch.autograd.grad(x.requires_grad_() * x.tanh(), x, dy)
    torch.testing.assert_close(torch.autograd.grad(y, on_gpu, dy.cuda())[0].cpu(), expected)
