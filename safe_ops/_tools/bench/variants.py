"""What each contender makes of a model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..._convert import convert
from ..._torch import compiler
from .race import CHECKPOINT, OURS, STOCK

NO_RECOMPUTE, MORE = "safe_ops, no recompute", "safe_ops, more"
COMPILED, MORE_COMPILED = "safe_ops, compiled", "safe_ops, more, compiled"
BUDGETS = {f"compile, budget {budget}": budget for budget in (0.7, 0.5, 0.3)}
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _out_of_place(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if getattr(module, "inplace", False):
            module.__dict__["inplace"] = False
    return model


def _is_stage(module: nn.Module, whole: int) -> bool:
    """Whether it holds blocks, and is not one itself. `whole` counts the model's modules."""
    inside = list(module.modules())[1:]
    if type(module) in _LISTS or 2 * len(inside) > whole or type(module) in map(type, inside):
        return True
    for holder in (each for each in (module, *inside) if isinstance(each, _LISTS)):
        kinds = [type(item) for item in holder.children() if list(item.children()) and not isinstance(item, _LISTS)]
        if len(set(kinds)) < len(kinds):
            return True
    return False


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    copies = (list(each) if type(each) is list else each for each in args)  # DenseNet goes on adding to its list
    return checkpoint(functools.partial(forward, **kwargs), *copies, use_reentrant=False)


def _checkpoint_blocks(stage: nn.Module, whole: int) -> None:
    for child in stage.children():
        if _is_stage(child, whole):
            _checkpoint_blocks(child, whole)
        elif list(child.children()):
            child.__dict__["forward"] = functools.partial(_run_checkpointed, child.forward)


def _checkpointed(model: Any) -> nn.Module:
    """Uses the switch that a model of `transformers` has. Otherwise it checkpoints each block, as an author would."""
    if getattr(model, "supports_gradient_checkpointing", False):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    else:
        _checkpoint_blocks(model, len(list(model.modules())))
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
    if not any(isinstance(module, InPlaceABN) for module in traced.modules()):
        raise ValueError("the model has no BatchNorm2d that a ReLU follows")
    traced.recompile()
    return traced


def _compiled(model: nn.Module, budget: float = 1.0) -> Any:
    """Each call makes a back end of its own, so that no contender is handed another's graph."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with compiler.partitioner_settings().patch(activation_memory_budget=budget):
            return compiler.inductor(graph, inputs, {"fallback_random": True})  # so that dropout can be compared

    compiler.lift_limit_on_graphs()
    return torch.compile(model, backend=backend, dynamic=False)


def entrants(peers: Sequence[str], training: bool) -> list[str]:
    """Ours are compiled too whenever a peer is."""
    if not training:
        return [OURS, STOCK, *({"compile"} & set(peers))]
    compiled = [COMPILED, MORE_COMPILED] if {"compile", "budget"} & set(peers) else []
    others = [name for peer in peers for name in (BUDGETS if peer == "budget" else [peer])]
    return [OURS, MORE, NO_RECOMPUTE, *compiled, STOCK, *others]


VARIANTS: dict[str, Callable[[nn.Module], Any]] = {
    OURS: convert,
    NO_RECOMPUTE: functools.partial(convert, recompute=False),
    MORE: functools.partial(convert, recompute="more"),
    COMPILED: lambda model: _compiled(convert(model)),
    MORE_COMPILED: lambda model: _compiled(convert(model, recompute="more")),
    STOCK: lambda model: model,
    "out-of-place": _out_of_place,
    "compile": _compiled,
    **{name: functools.partial(_compiled, budget=budget) for name, budget in BUDGETS.items()},
    CHECKPOINT: _checkpointed,
    "inplace-abn": _inplace_abn,
}
