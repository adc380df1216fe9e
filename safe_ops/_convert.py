"""`convert()` and `revert()`."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from . import _compat, _fusion, _scope, nn
from ._parameters import Policy, check_policy
from .nn import _leaf

Model = TypeVar("Model", bound=torch.nn.Module)

_NAMES = ("ReLU", "LeakyReLU", "ReLU6", "SiLU", "Hardswish", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d")
SAFE_CLASS: dict[type, type] = {getattr(torch.nn, name): getattr(nn, name) for name in _NAMES}
STOCK_CLASS = {safe: stock for stock, safe in SAFE_CLASS.items()}


class _Bound:
    """Stands in a module's `__dict__` for one of its methods, so that the module can keep its class.

    It holds the module weakly: a cycle would keep the parameters in memory until a garbage collection.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)

    @property
    def __self__(self) -> torch.nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("this method of a converted model has outlived the model")
        return module


class Forward(_Bound):
    """A module's `forward`, run in a scope. Pickles name this class and hold its constructor's arguments."""

    def __init__(
        self,
        module: torch.nn.Module,
        recompute: bool,
        parameters: Policy | None,
        replaced: Callable[..., Any] | None,
    ) -> None:
        super().__init__(module)
        self.settings = _scope.Settings(parameters, route=True, recompute=recompute)
        self.replaced = replaced  # a `forward` that was on the instance already
        self._fused = None if replaced else _fusion.fused_forward(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.__wrapped__(*args, **kwargs)
        outer = _scope.current()
        if outer and (outer == self.settings or outer == self.settings.within(outer)):
            return self._run(args, kwargs)
        with _scope.Scope(self.settings):
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fused:
            return self._fused(self.__self__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    # Signatures, source and TorchScript all see the original through these two.
    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self.__self__
        return self.replaced or type(module).forward.__get__(module)

    def __getattr__(self, name: str) -> Any:
        if name in ("_module", "replaced", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.__self__, self.settings.recompute, self.settings.parameters, self.replaced)


class Replicate(_Bound):
    """Gives each of DataParallel's replicas a `forward` of its own, in place of the original module's."""

    def __call__(self) -> torch.nn.Module:
        module = self.__self__
        replica = getattr(type(module), _compat.REPLICATE)(module)
        if forward := converted_forward(module):
            _wrap(replica, bool(forward.settings.recompute), forward.settings.parameters)
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicate, (self.__self__,)


def converted_forward(module: torch.nn.Module) -> Forward | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, Forward) else None


def _wrap(module: torch.nn.Module, recompute: bool, parameters: Policy | None) -> None:
    _unwrap(module)
    module.__dict__["forward"] = Forward(module, recompute, parameters, module.__dict__.get("forward"))
    module.__dict__[_compat.REPLICATE] = Replicate(module)


def _unwrap(module: torch.nn.Module) -> None:
    if forward := converted_forward(module):
        del module.__dict__["forward"], module.__dict__[_compat.REPLICATE]
        if forward.replaced:
            module.__dict__["forward"] = forward.replaced


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")


def convert(model: Model, *, recompute: bool = True, parameters: Policy | None = None) -> Model:
    """Gives a model the safe ops, the guard, fusion and recomputation. It is changed in place and returned.

    The model keeps its class, parameters, hooks and `state_dict`. `recompute=False` trades the memory saving for
    speed. `parameters` is `guard`'s. Converting again only changes the options.
    """
    check_model(model)
    check_policy(parameters)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be converted; run it under safe_ops.patch()")
    seen: set[tuple[int, bool]] = set()

    def visit(module: torch.nn.Module, enclosed: bool) -> None:
        if (id(module), enclosed) in seen or isinstance(module, torch.jit.ScriptModule):
            return
        seen.add((id(module), enclosed))
        if module is not model and type(module) in SAFE_CLASS:
            module.__class__ = SAFE_CLASS[type(module)]
            _leaf.mark_as_leaf(module)
        children = list(module.children())
        callable_ = _compat.has_forward(module)
        # Every block gets a scope, since blocks are also called directly, and replayed by checkpoints.
        if callable_ and (children or not enclosed or _fusion.fused_forward(module)):
            _wrap(module, bool(recompute), parameters)
        for child in children:
            visit(child, enclosed or callable_)

    visit(model, False)
    return model


def revert(model: Model) -> Model:
    """Turns a model back into plain PyTorch, in place, and returns it.

    Modules from `safe_ops.nn` become torch's too, except `Add` and `BatchNormAct`, which torch lacks.
    """
    check_model(model)
    for module in model.modules():
        _unwrap(module)
        if type(module) in STOCK_CLASS:
            module.__class__ = STOCK_CLASS[type(module)]
            _leaf.unmark(module)
    return model
