"""Seeing the program's calls above autograd, where tensors get their history and writes are refused."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._torch import explain as private
from . import dropped, refusals, tracing
from .history import Birth, Written
from .ledger import Ledger
from .origin import Origin
from .saved import Write

_LOOKUPS = ("grad", "_grad", "_base")  # these give a tensor that was made elsewhere
_OPERATORS = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_", "__idiv__": "div_"}
_OPERATORS |= {"__ipow__": "pow_", "__getitem__": "indexing"}


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "a call")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", name) + ("_" if name == "__set__" else "")
    return _OPERATORS.get(name, name)


def _tensors_among(*values: Any) -> Iterator[Tensor]:
    for value in values:
        yield from (
            each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)
        )


class CallMode(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        op, given = _name_of(func), list(_tensors_among(kwargs.get("out"), *args, *kwargs.values()))
        versions = private.versions(given)
        call, out = tracing.Call(op, func, args, kwargs, torch.is_grad_enabled()), kwargs.get("out") is not None
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            writer = None
            if given and (out or op.endswith("_") or kwargs.get("inplace")):
                with self._ledger.working():
                    writer = self._ledger.tracer.note_write(given[0], call, Origin(), refused=True)
            refusals.account_for(error, self._ledger, refusals.Call(op, given, out, writer))
            raise
        made = [] if op in _LOOKUPS else [t for t in _tensors_among(result) if all(t is not old for old in given)]
        written = [(t, new) for t, old, new in zip(given, versions, private.versions(given), strict=True) if old != new]
        if op == "requires_grad_":
            made = given[:1]
        if written or next(_tensors_among(result), None) is not None:
            with self._ledger.working():
                if op not in _LOOKUPS:
                    self._ledger.tracer.note_result(result, given)
                if made or written:
                    self._note(call, made, written, out)
        elif op == "register_hook":
            with self._ledger.working():
                dropped.note_hook(given[0], args[1] if len(args) > 1 else kwargs["hook"])
        return result

    def _note(self, call: tracing.Call, made: list[Tensor], written: list[tuple[Tensor, int]], out: bool) -> None:
        history, birth = self._ledger.history, Birth(call.op, Origin())
        for tensor in made:
            history.note_birth(tensor, birth)
        writers: dict[int, tracing.Writer | None] = {}  # An operand that is a view of the target changes version too.
        for tensor, version in written:
            history.note_node(tensor, birth)
            if not (root := _torch.root(tensor)).is_nested:
                if id(root) not in writers:
                    writers[id(root)] = self._ledger.tracer.note_write(tensor, call, birth.origin, refused=False)
                write = Write(call.op, "self", out, birth.origin, writer=writers[id(root)])
                history.writes.append(Written(write, root.shape, root.dtype, version, history.birth_of(root)))


_torch.never_compile(CallMode.__torch_function__, nor_callees=True)
