"""What all our modules share. Above all, `torch.fx` treats them as it treats torch's."""

from typing import Any

import torch

from .. import _holders
from . import _converters


def mark_as_leaf(module: torch.nn.Module) -> None:
    """fx traces into any module whose `__module__` lies outside `torch.nn`, which fails for BatchNorm.

    The name goes on the instance: on the class it would break pickling.
    """
    module.__dict__["__module__"] = "torch.nn.modules"


def unmark(module: torch.nn.Module) -> None:
    module.__dict__.pop("__module__", None)


class Leaf(torch.nn.Module):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        _holders.install()
        _converters.install()
        if cls.__module__ == "safe_ops.nn":  # a user's subclass is traced into, as with torch's classes
            mark_as_leaf(module)
        return module
