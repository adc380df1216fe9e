"""Seeing every operator that writes to a tensor. Under a dispatch mode, the safe ops also step aside to stock's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._torch import explain as private
from . import dropped, hooks
from .ledger import Ledger
from .origin import Origin
from .saved import STATISTICS, Write


@functools.cache
def _written_arguments(operator: object) -> list[tuple[int, torch.Argument]]:
    # BatchNorm's schemas do not admit to updating the running statistics.
    undeclared = () if "backward" in str(operator) else STATISTICS
    return [
        (position, argument)
        for position, argument in enumerate(private.schema_arguments(operator))
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]


def _writes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Tensor, Write]]:
    origin = None
    for position, argument in _written_arguments(operator):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if isinstance(tensor, Tensor):
                origin = origin or Origin()
                yield tensor, Write(operator.overloadpacket.__name__, argument.name, argument.is_out, origin)


class WriteMode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self._written: list[tuple[Tensor, Callable[[], None]]] = []  # each with what to do if backward passes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._follow_writes()
        exposed = []
        for tensor, write in _writes(func, args, kwargs):
            exposed.append((self.ledger.before_write(tensor, write), write))
            if torch.is_grad_enabled():
                if hook := hooks.backward_hook_on(tensor):
                    self.ledger.report_hooked(tensor, hook, write, under_hooks=hooks.under_others())
                with self.ledger.working():
                    if report := dropped.check_write(tensor, write, self.ledger):
                        self._written.append((_torch.root(tensor), report))
                if write.origin.in_safe_op:
                    self._written.append((_torch.root(tensor), functools.partial(setattr, write, "spared", True)))
        with private.stock_versioning(func):
            result = func(*args, **kwargs)
        for saved, write in exposed:
            if saved:
                self.ledger.after_write(saved, write)
        return result

    def _follow_writes(self) -> None:
        """A safe op spares, and a dropped hook is missed, only in a pass through the write's node. That exists now."""
        while self._written:
            tensor, action = self._written.pop()
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _, action=action: action())
