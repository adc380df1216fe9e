"""The in-place errors that PyTorch raises on the spot, each known by its message."""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._native.loader import extension
from .._torch import backward
from .._torch import explain as private
from . import advice
from .advice import Advice
from .history import Written
from .ledger import Ledger
from .origin import Origin
from .report import OUTCOMES, Kind, Site
from .saved import Write
from .tracing import Writer

_SEEN = "_safe_ops_explained_to"  # on an error, the reports that have it already


class Call(NamedTuple):
    op: str
    tensors: Sequence[Tensor]  # any that it writes come first
    out: bool = False
    writer: Writer | None = None


class _Refusal(NamedTuple):
    message: str
    kind: Kind
    cause: str
    fix: Callable[[Write, Tensor | None], Advice]
    is_culprit: Callable[[Tensor], bool] = lambda tensor: True


def _is_view(tensor: Tensor) -> bool:
    return _torch.root(tensor) is not tensor


def _is_leaf(tensor: Tensor) -> bool:
    return _torch.root(tensor).is_leaf and _torch.root(tensor).requires_grad


def _unlockable(write: Write, tensor: Tensor | None) -> Advice:
    is_ordinary = tensor is not None and not (_is_leaf(tensor) or private.is_wrapper(tensor))
    by_operator = not (write.out or write.op.startswith("_foreach_") or write.op == "apply")
    return advice.out_of_place(write, or_patch=extension is not None and is_ordinary and by_operator)


def _used_after(write: Write, tensor: Tensor | None) -> Advice:
    if extension is None or tensor is None or private.is_wrapper(tensor) or private.hooks_of(tensor):
        return advice.STALE_VIEW
    return advice.STALE_SPLIT if private.is_from_split(tensor) else advice.STALE_VIEW


def _says(fix: Advice) -> Callable[[Write, Tensor | None], Advice]:
    return lambda write, tensor: fix


def _out_of_place(write: Write, tensor: Tensor | None) -> Advice:
    return advice.out_of_place(write)


_RAISES = "Stock PyTorch raises."
_TOO_SMALL = f"is written in place with a result that has a larger shape or a wider dtype than its own. {_RAISES}"
_TABLE = [
    _Refusal(
        r"leaf Variable that requires grad|cannot resize variables that require grad",
        "leaf",
        f"is a leaf that needs a gradient, or a view of one, and autograd cannot record a write to it. {_RAISES}",
        advice.for_leaf,
        _is_leaf,
    ),
    _Refusal(
        r"is a view and its base or another view of its base|created in \w+ mode and its base or another view",
        "view",
        f"is a view whose history cannot be rewritten, and it was used after this write to its memory. {_RAISES}",
        _used_after,
        private.is_locked_view,
    ),
    _Refusal(
        r"A view was created in (no_grad|inference) mode",
        "view",
        f"is a view that was made with gradients off, so autograd cannot record a write to it. {_RAISES}",
        _out_of_place,
        _is_view,
    ),
    _Refusal(
        r"is a view and is being modified inplace",
        "view",
        f"is a view from split, chunk, unbind or a custom Function, and such a view may not be written. {_RAISES}",
        _unlockable,
        _is_view,
    ),
    _Refusal(
        r"Inference tensors (cannot be saved|do not track)|requires_grad=True on inference tensor",
        "inference",
        f"was made under inference_mode, so autograd cannot use it. {_RAISES}",
        _says(advice.NO_INFERENCE),
        Tensor.is_inference,
    ),
    _Refusal(
        r"Inplace update to inference tensor",
        "inference",
        f"was made under inference_mode, and may not be written outside it. {_RAISES}",
        _says(advice.NO_INFERENCE),
        Tensor.is_inference,
    ),
    _Refusal(
        r"more than one element of the written-to tensor",
        "overlap",
        f"has elements that share memory, as after expand(), so a write to one would change others. {_RAISES}",
        advice.for_expanded,
        lambda tensor: tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride(),
    ),
    _Refusal(
        r"some elements of the input tensor and the written-to tensor",
        "overlap",
        f"shares memory with an operand of the write, which would read values that it has just changed. {_RAISES}",
        _says(advice.OVERLAPPING_OPERAND),
    ),
    _Refusal(
        r"attempted to call in-place operation|vmap: .*(inplace|in-place)|Batch norm got a batched tensor",
        "transform",
        f"comes from outside a torch.func transform, or lacks its batch dimension, and is written in it. {_RAISES}",
        advice.for_transform,
    ),
    _Refusal(
        r"output with shape .* doesn't match the broadcast shape|can't be cast to the desired output type",
        "refused",
        _TOO_SMALL,
        advice.for_too_small,
    ),
    _Refusal(
        r"out=\.\.\. arguments don't support automatic differentiation",
        "refused",
        f"is given as out=, which autograd cannot record. {_RAISES}",
        advice.only_out_of_place,
    ),
]
_ANY = re.compile(r"\bin-?place\b|has been mutated|overwritten by a subsequent run", re.I)
_VERSION = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].* is at version (\d+)", re.S)
_CACHE = "cached during selective activation checkpoint has been mutated"


def account_for(error: BaseException, ledger: Ledger, call: Call | None = None) -> None:
    """Reports the in-place error that `error` is or stems from, once. `call` is the one that raised, if it is known."""
    for cause in reversed(list(_chain(error))):
        seen = vars(cause).get(_SEEN, ())
        if id(ledger.report) in seen:
            return
        if isinstance(cause, RuntimeError):
            with ledger.working():
                if _report(cause, ledger, call if cause is error else None):
                    vars(cause)[_SEEN] = (*seen, id(ledger.report))
                    ledger.settle_fixes()
                    return


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _report(error: RuntimeError, ledger: Ledger, call: Call | None) -> bool:
    message, origin = str(error), Origin(error)
    if _CACHE in message:
        return _report_cache(error, ledger, origin)
    if (found := _VERSION.search(message)) and _report_version(found, ledger):
        return True
    if call is None or call.op in ("backward", "grad"):
        call = _call_in(error, origin)
    write = Write(call.op, "self", call.out, origin, writer=call.writer)
    refusal = next((row for row in _TABLE if re.search(row.message, message)), None)
    if refusal and refusal.cause is _TOO_SMALL:
        if not (call.out or call.op.endswith("_")):  # the write is part of an operator's own workings
            return False
        if origin.in_transform:  # it lacks the batch dimension
            refusal = next(row for row in _TABLE if row.kind == "transform")
    if refusal is None:
        if not _ANY.search(message):
            return False
        cause = f'meets this error: "{message.strip().splitlines()[0][:300]}"'
        refusal = _Refusal("", "refused", cause, _says(advice.GENERAL))
    tensor = next(filter(refusal.is_culprit, call.tensors), None)
    if refusal.fix is _used_after and tensor is not None:
        earlier = _latest_write(ledger, _torch.root(tensor).shape, _torch.version(tensor))
        write = earlier.write if earlier else write
    source = _source_of(
        _torch.root(tensor) if tensor is not None and refusal.kind == "leaf" else tensor, ledger, origin
    )
    ledger.add(
        refusal.kind, tensor, source, write, refusal.cause, refusal.fix(write, tensor), (source.file, source.line)
    )
    return True


def _call_in(error: BaseException, origin: Origin) -> Call:
    """For a call that no mode saw: one in backward, or of a custom Function. Its frame has the tensors."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = list(frames[-1].f_locals.values()) if frames and frames[-1].f_code is not backward.ENGINE else []
    values += [each for value in values if isinstance(value, tuple) for each in value]
    named = re.search(r"\.(\w+_|apply)\(", origin.site("").source)
    return Call(named[1] if named else "a call", [value for value in values if isinstance(value, Tensor)])


def _source_of(tensor: Tensor | None, ledger: Ledger, origin: Origin) -> Site:
    if tensor is not None and (birth := ledger.history.birth_of(tensor)):
        return birth.site()
    name = tensor is not None and origin.name_of(private.unwrapped(tensor))
    return Site(f"a line that explain did not see{f', as {name}' if name else ''}")


def _latest_write(ledger: Ledger, shape: Sequence[int], version: int) -> Written | None:
    """The error may describe a view of what was written, so one of as many elements comes second."""
    writes = [each for each in reversed(ledger.history.writes) if each.version == version]
    alike = [each for each in writes if each.shape.numel() == torch.Size(shape).numel()]
    return next((each for each in alike if each.shape == tuple(shape)), alike[0] if alike else None)


def _report_written(kind: Kind, written: Written, ledger: Ledger, cause: str) -> None:
    source = written.birth.site() if written.birth else Site("a line that explain did not see")
    tensor = torch.empty(written.shape, dtype=written.dtype, device="meta")
    # Where the saving op is unknown, it may be on the writing line, and would then save a copy that was made before.
    fix = advice.out_of_place(written.write) if kind == "cached" else advice.only_out_of_place(written.write)
    ledger.add(kind, tensor, source, written.write, cause, fix, source.line)


def _report_version(found: re.Match[str], ledger: Ledger) -> bool:
    """For a tensor that was saved out of our hooks' sight, as in `torch.func.grad`."""
    written = _latest_write(ledger, [int(size) for size in re.findall(r"\d+", found[1])], int(found[2]))
    if written:
        _report_written(
            "transform" if written.write.origin.in_transform else "refused", written, ledger, OUTCOMES["version"]
        )
    return written is not None


def _report_cache(error: RuntimeError, ledger: Ledger, origin: Origin) -> bool:
    cause = "was cached by selective checkpointing, and then overwritten. Stock PyTorch raises in backward."
    tensor, version = private.mutated_cache_entry(error)
    birth = ledger.history.birth_of(tensor)
    writes = (each for each in ledger.history.writes if each.version == version + 1 and each.birth is birth)
    if written := next(writes, None) or _latest_write(ledger, tensor.shape, version + 1):
        _report_written("cached", written, ledger, cause)
    else:
        ledger.add("cached", tensor, _source_of(tensor, ledger, origin), None, cause, advice.GENERAL, origin.place)
    return True
