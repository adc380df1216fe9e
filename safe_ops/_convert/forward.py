"""What `convert` puts in a module's `__dict__`, so that the module runs in a scope and yet keeps its class."""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _torch
from .._compile import is_compiling_for_training
from .._compile.shield import call_shielded
from .._guard import scope
from .._guard.parameters import Policy
from .._guard.recomputation import Level
from . import fusion


def _settings(recompute: Level | None, parameters: Policy | None) -> scope.Settings:
    return scope.Settings(parameters, route=True, recompute=recompute, converted=True)


def _note_in_graph(recompute: Level | None, parameters: Policy | None) -> None:
    """A model that is called from compiled code opens no scope."""
    scope.note_in_graph(_settings(recompute, parameters))


_torch.run_while_tracing(_note_in_graph)


class _Bound:
    """Stands in a module's `__dict__` for one of its methods.

    It holds the module weakly: a cycle would keep the parameters in memory until a garbage collection.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)

    @property
    def _owner(self) -> torch.nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError(
                "this method of a converted model has outlived the model; keep a reference to the model itself"
            )
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._owner,)


class Forward(_Bound):
    """A module's `forward`, run in a scope."""

    def __init__(
        self,
        module: torch.nn.Module,
        recompute: Level,
        parameters: Policy | None,
        replaced: Callable[..., Any] | None,
    ) -> None:
        super().__init__(module)
        self.settings = _settings(recompute, parameters)
        self.inner_leaf = False  # it is a layer of some converted model, and perhaps of other models too
        self.replaced = replaced  # a `forward` that was on the instance already
        self._may_fuse = not replaced and fusion.fused_forward(module) is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            if is_compiling_for_training():
                if is_dynamo_compiling():  # `is_compiling` is also true while another thread compiles
                    _note_in_graph(self.settings.recompute, self.settings.parameters)
                return call_shielded(self.settings.recompute, self.__wrapped__, *args, **kwargs)
            return self.__wrapped__(*args, **kwargs)
        forward, needs_scope = self._plan()
        if needs_scope:
            forward = functools.partial(scope.Scope(self.settings).run, forward)
        if _torch.is_under_compile() and torch.is_grad_enabled():
            return call_shielded(self.settings.recompute, forward, *args, **kwargs)
        return forward(*args, **kwargs)

    def _plan(self) -> tuple[Callable[..., Any], bool]:
        """What to call, and whether to open a scope first."""
        # This runs for every block, from a cache that the last convolution has emptied: the common case asks least.
        module, needs_scope = self._owner, not scope.is_in_force(self.settings)
        fused = fusion.fused_forward(module) if self._may_fuse else None
        if (fused or needs_scope) and torch.jit.is_tracing():  # it would record what the hooks do
            return self.__wrapped__, False
        # A checkpoint's replay must save what its forward pass saved, even if a module's hooks are gone by then.
        if fused and not (_torch.calls_are_intercepted() or scope.under_other_hooks()):
            return MethodType(fused, module), needs_scope
        return self.__wrapped__, needs_scope

    # Signatures, source and TorchScript all see the original through these three.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind = self.replaced.__class__ if self.replaced else MethodType
        return kind if kind in (MethodType, functools.partial) else Forward

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self._owner
        return self.replaced or type(module).forward.__get__(module)

    def __getattr__(self, name: str) -> Any:
        if name in ("_module", "replaced", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._owner, self.settings.recompute, self.settings.parameters, self.replaced)


# `torch.compile` keeps a few graphs for each function that it starts at. It must start at a model's own `forward`,
# or all converted models would share those few. The scope is then open while the compiled code runs.
_torch.never_compile(Forward.__call__, nor_callees=False)
_torch.never_compile(Forward._plan, Forward.__getattr__, nor_callees=True)


class _Replicate(_Bound):
    """Gives each of DataParallel's replicas a `forward` of its own, in place of the original module's."""

    def __call__(self) -> torch.nn.Module:
        module = self._owner
        return _rebind(getattr(type(module), _torch.REPLICATE)(module))


class _Reduce(_Bound):
    """Does likewise for `copy.copy`, and decides what a pickle holds of all this.

    A leaf may be shared with models that were never converted, so its own pickle is stock's. It is its converted
    parent's that has it wrapped again.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_leaves, (self._owner, _wrapped_leaves(self._owner))

    def __call__(self, protocol: int) -> Any:
        module = self._owner
        reduced: Any = type(module).__reduce_ex__(module, protocol)
        if sys._getframe(1).f_code is copy.copy.__code__:
            return _rebind, (_torch.reconstruct(module, reduced),)
        make, arguments, *rest = reduced
        forward = converted_forward(module)
        if forward and forward.inner_leaf:
            return make, arguments, *(_unwrapped(value, forward) for value in rest)
        # An fx module passes its attributes as an argument, before there is a module for `forward` to refer to.
        arguments = tuple(_without(value, *_HELPERS, "forward") for value in arguments)
        takes_attributes = type(module).__setstate__ is torch.nn.Module.__setstate__
        if not rest and takes_attributes and forward:
            rest = [{"forward": forward}]
        dropped = [_torch.REPLICATE] if _wrapped_leaves(module) else list(_HELPERS)
        return make, arguments, *(_without(value, *dropped) for value in rest)


_HELPERS = {_torch.REPLICATE: _Replicate, "__reduce_ex__": _Reduce}


def _without(state: Any, *names: str) -> Any:
    if type(state) is not dict:
        return state
    return {name: value for name, value in state.items() if not (name in names and isinstance(value, _Bound))}


def _unwrapped(state: Any, forward: Forward) -> Any:
    state = _without(state, *_HELPERS, "forward")
    return {**state, "forward": forward.replaced} if forward.replaced and type(state) is dict else state


Leaves = list[tuple[torch.nn.Module, Level, Policy | None]]


def _wrapped_leaves(module: torch.nn.Module) -> Leaves:
    """Those for which `module` is the nearest ancestor with helpers of its own."""
    found: Leaves = []
    for child in module.children():
        if (forward := converted_forward(child)) and forward.inner_leaf:
            found.append((child, forward.settings.recompute or False, forward.settings.parameters))
        elif not isinstance(child.__dict__.get("__reduce_ex__"), _Reduce):
            found += _wrapped_leaves(child)
    return found


def restore_leaves(module: torch.nn.Module, leaves: Leaves) -> _Reduce:
    """A module's `__reduce_ex__`. Pickles of converted models call this: its name and its arguments must stay."""
    for leaf, recompute, parameters in leaves:
        wrap(leaf, recompute, parameters, inner_leaf=True)
    return _Reduce(module)


def add_helpers(module: torch.nn.Module) -> None:
    for name, helper in _HELPERS.items():
        module.__dict__[name] = helper(module)


def restore(
    module: torch.nn.Module, recompute: Level, parameters: Policy | None, replaced: Callable[..., Any] | None
) -> Forward:
    """A module's `forward`. Pickles of converted models call this: its name and its arguments must stay."""
    add_helpers(module)
    return Forward(module, recompute, parameters, replaced)


for _named_by_pickles in (restore, restore_leaves, _Reduce, _Replicate):
    _named_by_pickles.__module__ = "safe_ops._forward"


def _rebind(twin: torch.nn.Module) -> torch.nn.Module:
    """Points a shallow copy of a module at itself."""
    add_helpers(twin)
    if forward := converted_forward(twin):
        wrap(twin, forward.settings.recompute or False, forward.settings.parameters, forward.inner_leaf)
    return twin


def converted_forward(module: torch.nn.Module) -> Forward | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, Forward) else None


def wrap(module: torch.nn.Module, recompute: Level, parameters: Policy | None, inner_leaf: bool) -> None:
    unwrap(module)
    forward = module.__dict__["forward"] = restore(module, recompute, parameters, module.__dict__.get("forward"))
    forward.inner_leaf = inner_leaf


def unwrap(module: torch.nn.Module) -> None:
    for name in _HELPERS:
        if isinstance(module.__dict__.get(name), _Bound):
            del module.__dict__[name]
    if forward := converted_forward(module):
        del module.__dict__["forward"]
        if forward.replaced:
            module.__dict__["forward"] = forward.replaced
