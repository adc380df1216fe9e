"""Finds who does an op's work: the extension, the fallback or the compiler. None leaves it to stock PyTorch."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from .. import _compile, _fallback
from .._native.loader import extension, native


def _needs_fallback(input: Tensor) -> bool:
    # Under `patch` and `convert` the guard protects stock's kernels and replays them, which takes less memory.
    if extension and extension.is_routing():
        return False
    return _fallback.is_ordinary(input) and native.backend_name(input.device) is None


def activate(input: Tensor, kind: str, a: float, b: float, inplace: bool) -> Tensor | None:
    if is_compiling():
        return _compile.activate(input, kind, a, b, inplace)
    result = native.activate(input, kind, a, b, inplace)
    return _fallback.activate(input, kind, a, b, inplace) if result is None and _needs_fallback(input) else result


def add(input: Tensor, other: Tensor, alpha: float, kind: str, inplace: bool) -> Tensor | None:
    if is_compiling():
        return None
    result = native.add(input, other, alpha, kind, inplace)
    return _fallback.add(input, other, alpha, kind, inplace) if result is None and _needs_fallback(input) else result


def batch_norm(*arguments: Any, exchange: object = None) -> Tensor | None:
    """Takes `batch_norm`'s arguments, then residual, the activation's kind, a and b, and inplace."""
    if is_compiling():
        return None
    arguments += (exchange,)
    result = native.batch_norm(*arguments)
    return _fallback.batch_norm(*arguments) if result is None and _needs_fallback(arguments[0]) else result
