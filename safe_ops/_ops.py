"""The way into the native ops. Each function returns None where stock PyTorch must do the work."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ._loader import native


def activate(input: Tensor, kind: str, a: float, b: float, inplace: bool) -> Tensor | None:
    return None if is_compiling() else native.activate(input, kind, a, b, inplace)


def add(input: Tensor, other: Tensor, alpha: float, relu: bool, inplace: bool) -> Tensor | None:
    return None if is_compiling() else native.add(input, other, alpha, relu, inplace)


def batch_norm(*arguments: Any, exchange: object = None) -> Tensor | None:
    """Takes `batch_norm`'s arguments, then residual, the activation's kind, a and b, and inplace."""
    return None if is_compiling() else native.batch_norm(*arguments, exchange)
