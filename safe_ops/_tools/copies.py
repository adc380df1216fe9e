"""Copies of a user's model and inputs, on which the tools can train."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import backward


def copy_of(model: torch.nn.Module) -> torch.nn.Module:
    """`deepcopy` alone refuses lazy buffers, and the computed tensors that `weight_norm`, pruning and caches leave."""
    values = [value for module in model.modules() for value in (*vars(module).values(), *module.buffers(recurse=False))]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    ready: dict[int, Any] = {id(t): t.detach().clone() for t in values if isinstance(t, Tensor) and not t.is_leaf}
    lazy: Any = torch.nn.UninitializedBuffer
    ready |= {id(t): lazy(device=t.device, dtype=t.dtype) for t in model.buffers() if isinstance(t, lazy)}
    return copy.deepcopy(model, ready)


def fresh(value: Any) -> Any:
    """A copy of some inputs for one step, which may overwrite them."""
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad).clone()
    if type(value) in (list, tuple):
        return type(value)(map(fresh, value))
    if isinstance(value, MutableMapping):
        items, value = list(value.items()), copy.copy(value)
        for key, item in items:
            value[key] = fresh(item)
    return value


class NotACopy(ValueError):
    pass


@contextlib.contextmanager
def shielded(model: torch.nn.Module) -> Iterator[None]:
    """Stops any call of the model's layers meanwhile. A copy shares its functions, which may still refer to them."""

    def refuse(module: torch.nn.Module, _inputs: object) -> None:
        raise NotACopy(f"a function still calls the original model's {type(module).__name__}, not its copy")

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.callback(module.register_forward_pre_hook(refuse, prepend=True).remove)
        yield


@contextlib.contextmanager
def gradients_kept(twin: torch.nn.Module) -> Iterator[None]:
    """Puts back the gradient of each leaf outside `twin`, such as a loss's weight, that the first backward reaches."""
    own = {id(weight) for weight in twin.parameters()}

    def set_aside(roots: Sequence[Any], _creates_graph: bool) -> contextlib.AbstractContextManager[None]:
        for node in backward.nodes_behind(roots) if own else ():
            if isinstance(leaf := getattr(node, "variable", None), Tensor) and id(leaf) not in own:
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        own.clear()
        return contextlib.nullcontext()

    with contextlib.ExitStack() as undo, backward.surrounded(set_aside):
        yield


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as undo, torch.random.fork_rng([device] if device.type == "cuda" else []):
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
