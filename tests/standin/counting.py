"""Counts the work that a step gives the GPU. It is no dispatch mode, so safe_ops does what it would unwatched."""

import contextlib
import math
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from .arithmetic import _CUDA, _as_tensors, _kernels

# These read of their first argument only what they write, and those after them nothing.
_PICKING = {"index_select", "gather", "index", "embedding", "nll_loss_forward"}
_FILLING = {"fill_", "zero_", "copy_", "bernoulli_", "nll_loss_backward", "max_pool2d_with_indices_backward"}
_inside = threading.local()


def _bytes_in(value):
    def distinct(tensor):
        return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)

    tensors = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.is_cuda)
    return sum(distinct(each) * each.itemsize for each in tensors)


def _work_of(op, args, kwargs, result):
    name = op.overloadpacket.__name__
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    moved = _bytes_in([args, kwargs]) + _bytes_in(written or result)
    if name in _PICKING:
        moved += _bytes_in(result) - _bytes_in(args[0])
    if name in _FILLING:
        moved -= _bytes_in(given["self"])
    if "batch_norm" in name:  # it takes one pass for the sums, and another to write
        moved += _bytes_in(args[: 1 + ("backward" in name)])
    formula = flop_registry.get(op.overloadpacket)
    return moved, formula(*args, **kwargs, out_val=result) / (1 + bool(given.get("is_causal"))) if formula else 0


@contextlib.contextmanager
def counting():
    """Yields a list, which gets the bytes and the flops of each of stock's operators that reaches the GPU."""
    works = []

    def kernel_for(op):
        stock = torch.library.get_kernel(op, "CUDA")

        def kernel(*args, **kwargs):
            was_inside, _inside.stock = getattr(_inside, "stock", False), True
            try:
                result = stock.call_boxed(_CUDA, *_as_tensors(op, args), **kwargs)
            finally:
                _inside.stock = was_inside
            if not was_inside:
                works.append(_work_of(op, args, kwargs, result))
            return result

        return kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in _kernels():
            if op is not torch.ops.aten.pow.Scalar:  # it makes a tensor that Python cannot be given
                library.impl(op, kernel_for(op), "CUDA")
    try:
        yield works
    finally:
        library._destroy()
