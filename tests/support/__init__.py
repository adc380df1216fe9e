"""What the test files share: references, layouts and tolerances."""

import contextlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as TF

import safe_ops
from safe_ops._activations import BY_NAME, TABLE
from safe_ops._native.loader import native
from safe_ops._ops import dispatch
from safe_ops._tools import measure

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ACTIVATIONS = [row.name for row in TABLE]
MASKED = [row.name for row in TABLE if row.masked]
SMOOTH = [row.name for row in TABLE if not row.masked]
KINKS = {row.name: row.kinks for row in TABLE}
CONFLICT = "modified by an inplace operation"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def function_of(library, name):
    """An activation of torch's `functional` or of ours. Where that has no `inplace`, the operator stands in."""
    row = BY_NAME[name]
    if row.has_inplace:
        return getattr(library, row.function)

    def call(x, inplace=False):
        if not inplace:
            return getattr(library, row.function)(x, **dict(row.form))
        if library is TF:
            return getattr(torch.ops.aten, f"{row.operator}_")(x, **dict(row.form))
        result = dispatch.activate(x, row.kind, 0.0, 0.0, True)
        return function_of(TF, name)(x, True) if result is None else result

    return call


def module_of(library, name, inplace=False):
    row = BY_NAME[name]
    return getattr(library, row.module)(**dict(row.form), **({"inplace": inplace} if row.has_inplace else {}))


STOCK_ACTIVATIONS = {None: lambda x: x, **{name: function_of(TF, name) for name in ACTIVATIONS}}
# Stock's GELUs add 1 to a number near -1, and so lose more in float64 than ours do in float32. The
# derivative of its sigmoid cancels likewise.
EXACT_ACTIVATIONS = {
    **STOCK_ACTIVATIONS,
    "gelu": lambda x: x * (torch.erfc(-x / 2**0.5) / 2),
    "gelu_tanh": lambda x: x * TF.logsigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).exp(),
}


def name_of(value):
    return str(value).removeprefix("torch.")


def channels_last(tensor):
    """Channels innermost, at any rank."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": channels_last,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "sliced_channels_last": lambda x: channels_last(x.repeat_interleave(2, -1))[..., ::2],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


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
    """Surrounds a step in which backward must rebuild something."""
    with growth(native.rebuilds) as rebuilt:
        yield
    assert rebuilt() > 0, "nothing was rebuilt"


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


def python_in(folder, *arguments):
    paths = [str(Path(safe_ops.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
