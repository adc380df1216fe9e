"""Runs a module's forward hooks so that a write which stock refuses cannot reach what they see or keep."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._native.interface import Snapshot
from .._native.loader import extension
from . import marks
from .kept import call_and_note, tensors_in


class _Calls(threading.local):
    """For each hooked module that is being called, snapshots of its inputs."""

    def __init__(self) -> None:
        self.inputs: dict[int, list[Snapshot]] = {}


_calls = _Calls()


def _snapshots(module: torch.nn.Module, values: object) -> list[Snapshot]:
    if extension is None or not _torch.has_hooks_after_forward(module):
        return []
    return [snapshot for tensor in tensors_in([values]) if (snapshot := extension.snapshot(tensor))]


def _as_given(value: Any, snapshots: list[Snapshot]) -> Any:
    """A module's arguments as they were before it overwrote them. If it did not, this is `value` itself."""
    if isinstance(value, Tensor):
        return next((old for each in snapshots if (old := each.in_place_of(value)) is not None), value)
    if type(value) not in (tuple, dict):
        return value
    parts = list(value.values() if type(value) is dict else value)
    given = [_as_given(part, snapshots) for part in parts]
    if all(a is b for a, b in zip(parts, given, strict=True)):
        return value
    return dict(zip(value, given, strict=True)) if type(value) is dict else tuple(given)


class _Observed:
    """Stands in for a hook while its module is being called, by any number of threads."""

    def __init__(self, hook: Callable[..., Any], after_forward: bool) -> None:
        self._hook, self._after_forward = hook, after_forward
        self._callers: set[object] = set()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # pruning and weight_norm find their hooks by `isinstance`
        return self._hook.__class__

    def __eq__(self, other: object) -> bool:
        return other is self or self._hook == other

    def __hash__(self) -> int:
        return hash(self._hook)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hook, name)

    def __reduce_ex__(self, protocol: Any) -> Any:  # a copy that is made meanwhile gets the hook itself
        return next, (iter([self._hook]),)

    def __call__(self, module: torch.nn.Module, *arguments: Any) -> Any:
        snapshots = _calls.inputs.get(id(module))
        if snapshots is None or extension is None:
            return self._hook(module, *arguments)
        if self._after_forward:  # the last argument is the output
            arguments = (*_as_given(arguments[:-1], snapshots), arguments[-1])
        with marks.noted(extension, tensors_in(arguments)):
            result = call_and_note(extension, self._hook, module, *arguments)
        if not self._after_forward:
            snapshots += _snapshots(module, result)
        return result


def _call_hooked(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    caller, outer, swapped = object(), _calls.inputs.get(id(module)), []
    try:
        for hooks, after_forward in _torch.forward_hook_tables(module):
            for key, hook in list(hooks.items()):
                observed = hooks[key] = hook if type(hook) is _Observed else _Observed(hook, after_forward)
                observed._callers.add(caller)
                swapped.append((hooks, key, observed))
        _calls.inputs[id(module)] = _snapshots(module, (args, kwargs))
        return _torch.call_module(module, *args, **kwargs)
    finally:
        _calls.inputs.pop(id(module), None)
        if outer is not None:
            _calls.inputs[id(module)] = outer
        for hooks, key, observed in swapped:
            observed._callers.discard(caller)
            if not observed._callers and hooks.get(key) is observed:
                hooks[key] = observed._hook


def way_to_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    """For a module that has forward hooks. None is torch's own way, which will do unless autograd may be recording."""
    if torch.compiler.is_compiling():
        return None
    # A reentrant checkpoint's first pass has grad mode off, though its input may be overwritten later.
    may_record = torch.is_grad_enabled() or _torch.top_hooks() is not None
    if not may_record or _torch.is_under_compile() or torch.jit.is_tracing():
        return None
    return functools.partial(_call_hooked, module)


_torch.never_compile(_torch.ForHookedModules.__get__, way_to_call, _torch.is_under_compile, nor_callees=False)
