"""Seeing every tensor that autograd saves, and getting past the places where stock PyTorch would stop.

Only the innermost saved-tensor hooks apply, so hooks that the program installs are wrapped in ours. A guard wraps
ours in turn, as it does anyone's, and routes nothing to the safe ops meanwhile.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd import graph

from .. import _torch
from .._native.loader import native
from .._torch import Hooks, patches
from .._torch import explain as private
from .ledger import Ledger
from .origin import Origin

_stock_enter = graph.saved_tensors_hooks.__enter__
_stock_disable = graph.disable_saved_tensors_hooks
_stock_hook_forward = getattr(*patches.BACKWARD_HOOK_FORWARD)


class _Recorder:
    """A pack hook that tells the ledgers of all enclosing `explain` blocks, and lets `others` do their job."""

    def __init__(self, ledgers: tuple[Ledger, ...], others: Hooks | None) -> None:
        self.ledgers = ledgers
        self.others = others
        self.explains = True

    def __getattr__(self, name: str) -> Any:  # checkpointing knows its hooks by their attributes
        value = getattr(self.others and self.others[0], name)
        if name == _torch.ENCLOSING_HOOKS and value and getattr(value[0], "explains", False):
            return value[0].others  # selective checkpointing would warn that it bypasses ours
        return value

    def __call__(self, tensor: Tensor) -> object:
        return [ledger.save(tensor) for ledger in self.ledgers], self.others and self.others[0](tensor)

    def unpack(self, packed: Any) -> Tensor:
        records, inner = packed
        returned = self.others[1](inner) if self.others else None
        return [ledger.read(saved, returned) for ledger, saved in zip(self.ledgers, records, strict=True)][-1]

    def as_context(self) -> graph.saved_tensors_hooks:
        return graph.saved_tensors_hooks(self, self.unpack)


def _innermost() -> Any:
    """This thread's recorder, perhaps in a guard's wrapper, or None. Autograd's threads inherit it."""
    top = _torch.top_hooks()
    return top[0] if top and getattr(top[0], "explains", False) else None


def ledgers() -> tuple[Ledger, ...]:
    """Those of the `explain` blocks that this thread is in."""
    return recorder.ledgers if (recorder := _innermost()) else ()


def under_others() -> bool:
    return bool((recorder := _innermost()) and recorder.others)


def _enter(self: graph.saved_tensors_hooks) -> None:
    if recorder := _innermost():
        self = _Recorder(recorder.ledgers, (self.pack_hook, self.unpack_hook)).as_context()
    _stock_enter(self)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """`torch.func.grad` refuses to run under any hooks, so ours step aside."""
    with contextlib.ExitStack() as restore:
        while _innermost() and not under_others():
            restore.callback(_torch.push_hooks, *_torch.top_hooks() or ())
            _torch.pop_hooks()
        yield


@contextlib.contextmanager
def _disable(error_message: str) -> Iterator[None]:
    with aside(), _stock_disable(error_message):
        yield


def _hook_forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Stock returns views, which may not be written to. These share memory and versions too, but may be."""
    if not _innermost():
        return _stock_hook_forward(ctx, *tensors)
    ctx.explained_at = Origin()
    with private.unobserved():
        aliases = tuple(tensor.detach() if tensor.requires_grad else tensor for tensor in tensors)
    ctx.mark_non_differentiable(*(tensor for tensor in tensors if not tensor.requires_grad))
    return aliases


def backward_hook_on(tensor: Tensor) -> Origin | None:
    """Where a full backward hook wrapped this tensor or its base, if one did."""
    return getattr(_torch.root(tensor).grad_fn, "explained_at", None)


_shims = patches.Shims(
    {
        patches.ENTER_HOOKS: _enter,
        patches.WITHOUT_HOOKS: _disable,
        patches.BACKWARD_HOOK_FORWARD: staticmethod(_hook_forward),
    }
)
_torch.never_compile(_Recorder.__call__, _Recorder.__getattr__, _enter, _hook_forward, nor_callees=True)
_torch.never_compile(_Recorder.unpack, nor_callees=True)


@contextlib.contextmanager
def shims_lifted() -> Iterator[None]:
    """The compiler knows the stock functions by their identity, so it must not meet ours."""
    with contextlib.ExitStack() as undo:
        for ledger in ledgers():
            undo.callback(_shims.hold, ledger)
            _shims.drop(ledger)
        yield


@contextlib.contextmanager
def installed(ledger: Ledger) -> Iterator[None]:
    if enclosing := _innermost():
        recorder = _Recorder((*enclosing.ledgers, ledger), enclosing.others)
    else:
        top = _torch.top_hooks()
        recorder = _Recorder((ledger,), top if top and native.settings_of(top[0]) is None else None)
    with contextlib.ExitStack() as undo:
        _stock_enter(context := recorder.as_context())
        undo.callback(context.__exit__)
        undo.callback(_shims.drop, ledger)
        _shims.hold(ledger)
        yield
