"""`summary()`."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch, nn
from .._convert import check_model, convert, fusion
from .._convert.forward import converted_forward
from ..nn import _foreign
from .comparison import compare, copy_of

_SECTIONS = ("On our kernels", "Fused", "Left alone")
_LAYERS = (*fusion.ACTIVATIONS, *fusion.NORMS)
_TIMM_NORMS = (_foreign.TIMM_BATCH_NORM_ACT, _foreign.TIMM_GROUP_NORM_ACT)


def _findings(model: torch.nn.Module) -> Iterator[tuple[str, str, str]]:
    """(section, what and why, module name) for each module that conversion has an opinion on."""
    for name, module in model.named_modules():
        kind, known_as = type(module).__name__, _foreign.name_of(type(module))
        if type(module) in _LAYERS:
            yield "On our kernels", kind, name
        elif known_as == _foreign.FROZEN_BATCH_NORM:
            yield "Fused", f"{kind}: scale and shift in one pass", name
        elif known_as in _TIMM_NORMS or type(module) is nn.TimmSyncBatchNormAct:
            if fusion.timm_activation(module):
                yield "Fused", f"{kind} + {type(module.act).__name__}", name
            else:
                yield "Left alone", f"{kind}: it has hooks, dropout, or no activation that we fuse", name
        elif isinstance(module, torch.jit.ScriptModule):
            yield "Left alone", f"{kind}: TorchScript cannot be changed", name
        elif isinstance(module, (*_LAYERS, _torch.BatchNormBase)) and not known_as.startswith("safe_ops."):
            yield "Left alone", f"{kind}: an unknown subclass, whose forward may do anything", name
        elif fusion.is_sequential(module):
            for (child, norm), (_, following) in itertools.pairwise(_entries(module)):
                pair, path = f"{type(norm).__name__} + {type(following).__name__}", f"{name}.{child}".lstrip(".")
                if fusion.fused_pair(norm, following):
                    yield "Fused", pair, path
                elif type(norm) in fusion.NORMS and type(following) in fusion.ACTIVATIONS:
                    yield "Left alone", f"{pair}: not fused, so that hooks see the value between", path


def _entries(sequence: Any) -> list[tuple[str, torch.nn.Module]]:
    """Unlike named_children(), this lists a module that is used twice both times."""
    names = {module: name for name, module in sequence.named_children()}
    return [(names[module], module) for module in sequence]


def _describe(model: torch.nn.Module) -> Iterator[str]:
    groups: dict[str, dict[str, list[str]]] = {section: defaultdict(list) for section in _SECTIONS}
    for section, what, name in _findings(model):
        groups[section][what].append(name or "(the model)")
    for section, found in groups.items():
        yield f"{section}:" if found else f"{section}: nothing"
        for what, names in found.items():
            yield f"  {len(names):4} x {what} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
    yield "An activation or in-place add that follows any other of these norms joins its backward pass at run time."


def summary(model: torch.nn.Module, *example_inputs: Any) -> None:
    """Prints what `convert` put on our kernels, fused and left alone, and why; for a stock model, what it would.

    Given example inputs, it also measures the peak memory and time of a training step against stock PyTorch, and
    counts the recipes that were used and refused. That runs on copies, so the model, its gradients and the random state
    stay as they were.
    """
    check_model(model)
    name = type(model).__name__
    forward = next(filter(None, map(converted_forward, model.modules())), None)
    if forward is None:
        print(f"{name} is not converted. convert() would do this:")
        model = convert(copy_of(model))
    else:
        level = {True: "on", False: "off", "more": "set to 'more'"}[forward.settings.recompute or False]
        print(f"{name} is converted, with recomputation {level}.")
    print("\n".join(_describe(model)))
    if example_inputs:
        print("\n".join(compare(model, example_inputs)))
