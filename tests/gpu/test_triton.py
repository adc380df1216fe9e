"""Triton's kernels take a mutable pointer to everything, and must cost a copy only of what they may write."""

import pytest
import torch
from support import growth, native

import safe_ops

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.cuda
SIZE = 256


@triton.jit
def scale(source, target, unused, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * factor, mask=at < count)


@triton.jit
def write_in_a_loop(source, target, unused, count, factor, BLOCK: tl.constexpr):
    place = target + tl.arange(0, BLOCK)
    for start in range(0, count, BLOCK):
        tl.store(place, tl.load(source + start + tl.arange(0, BLOCK)))
        place += BLOCK


@triton.jit
def accumulate(source, target, unused, count, factor, BLOCK: tl.constexpr):
    tl.atomic_add(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


@triton.jit
def write_to_either(source, target, unused, count, factor, BLOCK: tl.constexpr):
    chosen = source if count > 5 else target
    tl.store(chosen + tl.arange(0, BLOCK), 0.0)


@triton.jit
def write_by_address(source, target, unused, count, factor, BLOCK: tl.constexpr):
    again = (target.to(tl.int64) + count * 0).to(tl.pointer_type(tl.float32))
    tl.store(again + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


def copied_by(kernel, source, target):
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        _savers = source.sin(), target.sin()
        kernel[(1,)](source, target=target, unused=None, count=SIZE, factor=1, BLOCK=SIZE)
        return copied()


def activations(size):
    return torch.ones(size, device="cuda", requires_grad=True).clone()


@pytest.mark.parametrize(
    "kernel", [scale, write_in_a_loop, accumulate, write_by_address], ids=lambda each: each.__name__
)
def test_only_the_target_is_copied(kernel):
    source, target = activations(2 * SIZE), activations(SIZE)
    assert [copied_by(kernel, source, target) for _ in range(2)] == [target.nbytes] * 2


def test_a_tensor_that_may_be_written_is_copied():
    source, target = activations(2 * SIZE), activations(SIZE)
    assert copied_by(write_to_either, source, target) == source.nbytes + target.nbytes
    assert copied_by(scale, target, target) == target.nbytes


@triton.jit
def oddly_named(function, stock, extension: tl.constexpr):
    tl.store(stock + tl.arange(0, extension), tl.load(function + tl.arange(0, extension)))


def test_a_kernels_arguments_may_have_any_names():
    source, target = activations(2 * SIZE), activations(SIZE)
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        _savers = source.sin(), target.sin()
        oddly_named[(1,)](function=source, stock=target, extension=SIZE)
        assert copied() == target.nbytes


def test_the_barrier_is_still_up_afterwards():
    source = activations(SIZE)
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        _saver = source.sin()
        scale[(1,)](source, torch.empty_like(source), None, SIZE, 2.0, SIZE)
        assert copied() == 0
        source.detach().zero_()
        assert copied() == source.nbytes
