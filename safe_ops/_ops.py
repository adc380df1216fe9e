"""The way into the ops. Each function returns None where stock PyTorch must do the work."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from . import _gpu, _plain, _stock
from ._loader import native

_gpu.prepare_on_first_use()


def _lacks_kernels(input: Tensor) -> bool:
    return _plain.is_plain(input) and native.backend_name(input.device) is None


def activate(input: Tensor, kind: str, a: float, b: float, inplace: bool) -> Tensor | None:
    if is_compiling():
        return _stock.activate_compiled(input, kind, a, b, inplace)
    result = native.activate(input, kind, a, b, inplace)
    return _plain.activate(input, kind, a, b, inplace) if result is None and _lacks_kernels(input) else result


def add(input: Tensor, other: Tensor, alpha: float, relu: bool, inplace: bool) -> Tensor | None:
    if is_compiling():
        return None
    result = native.add(input, other, alpha, relu, inplace)
    return _plain.add(input, other, alpha, relu, inplace) if result is None and _lacks_kernels(input) else result


def batch_norm(*arguments: Any, exchange: object = None) -> Tensor | None:
    """Takes `batch_norm`'s arguments, then residual, the activation's kind, a and b, and inplace."""
    if is_compiling():
        return None
    arguments += (exchange,)
    result = native.batch_norm(*arguments)
    return _plain.batch_norm(*arguments) if result is None and _lacks_kernels(arguments[0]) else result
