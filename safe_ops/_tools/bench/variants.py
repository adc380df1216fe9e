"""What each contender makes of a model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..._convert import convert
from .race import OURS, STOCK

NO_RECOMPUTE, MORE = "safe_ops, no recompute", "safe_ops, more"


def _out_of_place(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if getattr(module, "inplace", False):
            module.__dict__["inplace"] = False
    return model


def _checkpointed(model: nn.Module) -> nn.Module:
    """Checkpoints each block: the outermost modules that have children and are more than a list of them."""
    for child in model.children():
        if type(child) in (nn.Sequential, nn.ModuleList):
            _checkpointed(child)
        elif list(child.children()):
            child.__dict__["forward"] = functools.partial(checkpoint, child.forward, use_reentrant=False)
    return model


def _inplace_abn(model: nn.Module) -> nn.Module:
    """Replaces each BatchNorm + ReLU with InPlace-ABN's layer, whose activation leaks: that is another model."""
    from inplace_abn import InPlaceABN

    traced = torch.fx.symbolic_trace(model)

    def called(node: Any) -> nn.Module | None:
        return traced.get_submodule(node.target) if node.op == "call_module" else None

    for node in list(traced.graph.nodes):
        norm, users = called(node), list(node.users)
        if not isinstance(norm, nn.BatchNorm2d) or not len(users) == len(node.args[0].users) == 1:
            continue
        if isinstance(called(users[0]), nn.ReLU | nn.ReLU6):
            traced.add_submodule(node.target, InPlaceABN(norm.num_features).to(norm.weight.device))
            users[0].replace_all_uses_with(node)
            traced.graph.erase_node(users[0])
    traced.recompile()
    return traced


VARIANTS: dict[str, Callable[[nn.Module], Any]] = {
    OURS: convert,
    NO_RECOMPUTE: functools.partial(convert, recompute=False),
    MORE: functools.partial(convert, recompute="more"),
    STOCK: lambda model: model,
    "out-of-place": _out_of_place,
    "compile": functools.partial(torch.compile, options={"fallback_random": True}),  # so dropout can be compared
    "checkpoint": _checkpointed,
    "inplace-abn": _inplace_abn,
}
