"""What the test files share: references, layouts and tolerances."""

import contextlib

import pytest
import torch
import torch.nn.functional as TF

from safe_ops import _measure
from safe_ops._loader import native

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
STOCK_ACTIVATIONS = {
    None: lambda x: x,
    "relu": TF.relu,
    "leaky_relu": TF.leaky_relu,
    "relu6": TF.relu6,
    "silu": TF.silu,
    "hardswish": TF.hardswish,
}
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}
CONFLICT = "modified by an inplace operation"

needs_watch = pytest.mark.skipif(not native.can_watch, reason="this torch cannot watch a storage")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def name_of(value):
    return str(value).removeprefix("torch.")


def channels_last(tensor):
    """Channels innermost, at any rank."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_near(actual, expected, dtype=None, scale=None):
    """`actual` is float64 `expected` to within a few roundings of values of size `scale` (default: the largest)."""
    assert actual.shape == expected.shape
    eps = torch.finfo(dtype or actual.dtype).eps
    scale = float(expected.detach().abs().max()) if scale is None else scale
    roundings = 2 if eps > 1e-4 else 16  # the 16-bit types compute in float32, and round only their results
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=roundings * eps * scale + 1e-300)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_strides(actual, expected):
    def strides(tensor):
        return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]

    assert strides(actual) == strides(expected)


def leaf(*shape, dtype=torch.float64, device=CPU):
    return torch.randn(*shape, dtype=dtype, device=device).requires_grad_()


def node_names(tensor):
    """The name of every node in a tensor's history."""
    seen, pending = {}, [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = node.name()
            pending.extend(child for child, _ in node.next_functions)
    return list(seen.values())


@contextlib.contextmanager
def growth(counter):
    """Yields a function that tells how much `counter()` has grown."""
    before = counter()
    yield lambda: counter() - before


def held_bytes(function):
    """The allocator's bytes that are still held after `function` returns, while its result is alive."""
    return sum(_measure.allocations(function))


def state_and_gradients(model):
    return {
        **{f"state.{name}": value for name, value in model.state_dict().items()},
        **{f"grad.{name}": p.grad for name, p in model.named_parameters() if p.grad is not None},
    }
