"""Keeps faith with code that holds tensors of its own: forward hooks, custom Functions and Triton.

It needs the extension.
"""

import functools

from .._native.interface import Extension
from .._native.loader import extension
from .._torch import ForHookedModules, patches
from . import triton_kernels
from .forward_hooks import way_to_call


def install() -> None:
    """For good, since hooks run and Functions are differentiated outside any scope too."""
    if extension is not None:
        _patch_torch(extension)
        triton_kernels.install_if_imported(extension)


@functools.cache
def _patch_torch(extension: Extension) -> None:
    setattr(*patches.MODULE_CALL, ForHookedModules(way_to_call))
    stock = getattr(*patches.SAVED_TENSORS)
    setattr(*patches.SAVED_TENSORS, property(functools.partial(extension.saved_tensors, stock.__get__)))
