"""Whether stock operators have to do the work, for something that traces or transforms them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .. import _torch
from .._torch import fallback as internals

# What stands for the outermost dispatch modes, and how many of them it stands for.
_as_if: ContextVar[tuple[bool, int]] = ContextVar("as_if", default=(False, 0))


def is_intercepted() -> bool:
    intercepted, modes = _as_if.get()
    return intercepted or internals.is_transformed() or internals.count_modes() > modes


def as_if_intercepted(intercepted: bool, function: Callable[[Any], Tensor], argument: Any) -> Tensor:
    token = _as_if.set((intercepted, internals.count_modes()))
    try:
        return function(argument)
    finally:
        _as_if.reset(token)


_torch.never_compile(as_if_intercepted, nor_callees=False)
