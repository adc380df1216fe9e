"""What the test files share: references, layouts and tolerances."""

import contextlib
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as TF

from safe_ops._activations import TABLE
from safe_ops._native.loader import native
from safe_ops._tools import measure

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ACTIVATIONS = [row.function for row in TABLE]
MASKED = [row.function for row in TABLE if row.masked]
SMOOTH = [row.function for row in TABLE if not row.masked]
STOCK_ACTIVATIONS = {None: lambda x: x, **{name: getattr(TF, name) for name in ACTIVATIONS}}
KINKS = {row.function: row.kinks for row in TABLE}
CONFLICT = "modified by an inplace operation"

needs_watch = pytest.mark.skipif(not native.can_watch, reason="this torch cannot watch a storage")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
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
    assert actual.stride() == expected.stride()


def seeded(shape, generator, dtype=torch.float64):
    """From a generator of the CPU's, on whichever device new tensors go to."""
    return torch.empty(shape, dtype=dtype).copy_(torch.randn(shape, dtype=dtype, generator=generator, device=CPU))


def leaf(*shape, dtype=torch.float64, device=None):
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


@contextlib.contextmanager
def rebuilding():
    """Surrounds a step in which backward must rebuild something, on any torch that has recipes."""
    with growth(native.rebuilds) as rebuilt:
        yield
    assert rebuilt() > 0 or not native.can_watch, "nothing was rebuilt"


@contextlib.contextmanager
def recipe_events():
    """Yields a function that tells what has become of recipes meanwhile."""
    before = Counter(native.recipe_counts())
    yield lambda: Counter(native.recipe_counts()) - before


def consume(y):
    """Saves `y`. Returns a function that gives what backward sees, and how many rebuilds that took."""
    node = (y * torch.ones((), dtype=torch.float64, device=y.device, requires_grad=True)).grad_fn

    def unpack():
        with growth(native.rebuilds) as calls:
            return node._saved_self.detach(), calls()

    return unpack


def held_bytes(function):
    """The allocator's bytes that are still held after `function` returns, while its result is alive."""
    return sum(measure.allocations(function))


def state_and_gradients(model):
    return {
        **{f"state.{name}": value for name, value in model.state_dict().items()},
        **{f"grad.{name}": p.grad for name, p in model.named_parameters() if p.grad is not None},
    }
