"""Keeps faith with code that holds tensors of its own: forward hooks, and custom Functions. It needs the extension."""

import functools

from .._native.loader import extension
from .._torch import ForHookedModules, patches
from .forward_hooks import way_to_call


@functools.cache
def install() -> None:
    """For good, since hooks run and Functions are differentiated outside any scope too."""
    if extension is None:
        return
    setattr(*patches.MODULE_CALL, ForHookedModules(way_to_call))
    stock = getattr(*patches.SAVED_TENSORS)
    setattr(*patches.SAVED_TENSORS, property(functools.partial(extension.saved_tensors, stock.__get__)))
