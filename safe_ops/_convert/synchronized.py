"""Keeps a converted model on our ops when another library synchronizes its norms."""

from torch.nn import Module

from ..nn import _converters
from ..nn._sync import take_over
from . import forward


def _adopt(parent: Module, old: Module, new: Module) -> Module:
    # A container such as ModuleList bears no mark of `convert`, so its layers are reached from further up.
    if forward.has_helpers(parent):
        for module in new.modules():
            take_over(module)
    if new is not old and (converted := forward.converted_forward(old)):
        forward.wrap_like(new, converted)
    return new


_converters.adopters.append(_adopt)
