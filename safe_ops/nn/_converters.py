"""Hears other libraries' `convert_sync_batchnorm`, which put a new SyncBatchNorm of torch's in each BatchNorm's place.

They work from the leaves up, and register each child with its parent again, whether or not they have replaced it.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

# Each takes the parent, the child that it has, and the one that it is being given. It returns the one that it will get.
adopters: list[Callable[[Module, Module, Module], Module]] = []


def is_converter(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_name == "convert_sync_batchnorm"


def _on_registration(parent: Module, name: str, new: Module) -> Module:
    if is_dynamo_compiling() or not is_converter(sys._getframe(2)):  # a layer that the user assigns stays as it is
        return new
    if (old := getattr(parent, name, None)) is not None:
        for adopt in adopters:
            new = adopt(parent, old, new)
    return new


@functools.cache
def _register() -> None:
    register_module_module_registration_hook(_on_registration)  # type: ignore[arg-type]


def install() -> None:
    """For good."""
    if not is_dynamo_compiling():  # it would ignore the cache
        _register()
