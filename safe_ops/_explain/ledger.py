"""Matches writes to saved tensors, and decides what is a conflict."""

import contextlib
import re
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _activations, _torch
from .._native.loader import extension
from .._torch import explain as private
from . import advice
from .advice import Advice
from .fixes import Fixes
from .history import History
from .origin import Origin
from .report import Conflict, Kind, Report, Site
from .saved import STATISTICS, Saved, Write, first_part, is_readable, parts_of, same_bytes, storage_of
from .tracing import Tracer

# The only writes that the fallback lets through beside a backward hook.
_ROUTED_WRITES = {"add_", *(f"{row.operator}_" for row in _activations.TABLE)}


class _Holdings:
    """What has been saved from one storage."""

    def __init__(self) -> None:
        self.saved: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.latest: weakref.WeakValueDictionary[Hashable, Saved] = weakref.WeakValueDictionary()  # by geometry


class Ledger:
    def __init__(self) -> None:
        self.report, self.history = Report(), History()
        self.tracer = Tracer(first_part)
        self._fixes = Fixes(self.tracer)
        self._collections: list[list[Saved]] = []
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, _Holdings] = weakref.WeakKeyDictionary()
        self._storageless = _Holdings()  # told of every write to such a tensor; their versions sort out which
        self._lock = threading.RLock()  # backward has a thread for each GPU

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._lock, private.unobserved():
            yield

    def _holdings(self, tensor: Tensor) -> _Holdings:
        return self._by_storage.setdefault(tensor.untyped_storage(), _Holdings())

    def _all_holdings(self, tensor: Tensor) -> list[_Holdings]:
        own = [self._storageless] if storage_of(tensor) is None else []
        return own + [self._holdings(part) for part in parts_of(tensor).values()]

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Saved]]:
        """Lists what is saved meanwhile."""
        self._collections.append([])
        try:
            yield self._collections[-1]
        finally:
            self._collections.pop()

    def save(self, tensor: Tensor) -> Saved:
        with self.working():
            # Holding an output would make a cycle. A leaf is held itself, as on stock, so `.data =` shows through.
            live = tensor if tensor.is_leaf and tensor.requires_grad else tensor.detach()
            if not is_readable(live):
                copy = live.detach().clone() if storage_of(live) is None else live
                saved = Saved(tensor, live, copy, Origin())
            else:
                holdings, geometry = self._holdings(live), (live.storage_offset(), live.shape, live.stride())
                earlier = holdings.latest.get(geometry)  # an RNN saves its weights at every step
                copy = earlier.copy if earlier and same_bytes(earlier.copy, live) else live.detach().clone()
                saved = holdings.latest[geometry] = Saved(tensor, live, copy, Origin())
            if not saved.parameter:
                saved.reading = self.tracer.reading_of(live)
            for each in self._all_holdings(live):
                each.saved.add(saved)
            for collection in self._collections:
                collection.append(saved)
            return saved

    def before_write(self, tensor: Tensor, write: Write) -> list[Saved]:
        """Gives the saved tensors that `after_write` should look at."""
        with self.working():
            write.writer = self.tracer.writer_of(tensor, write.origin)
            exposed = {saved for each in self._all_holdings(tensor) for saved in each.saved if not saved.is_outdated()}
            for saved in exposed:
                saved.last_write = write
                saved.parameter |= isinstance(tensor, torch.nn.Parameter) and storage_of(tensor) is not None
            return [saved for saved in exposed if saved.first_change is None and not saved.is_altered()]

    def after_write(self, exposed: list[Saved], write: Write) -> None:
        with self.working():
            for saved in exposed:
                if saved.first_change is None and saved.is_altered():
                    saved.first_change = write

    def read(self, saved: Saved, returned: Tensor | None) -> Tensor:
        """What backward gets for a saved tensor. `returned` is what someone else's hooks made of it, if any."""
        node = private.current_node()
        with self.working():
            self.report.checked += 1
            outdated = saved.is_outdated()
            if returned is None:
                spoiled = outdated or saved.is_altered()
            else:  # PyTorch checks no version under hooks, and those that kept a copy have lost nothing
                spoiled = saved.is_altered() and is_readable(returned) and same_bytes(returned, saved.live)
            raises = outdated and returned is None
            spoiled = spoiled and (raises or not _is_scratch(saved, node))
            if spoiled and not saved.reported:
                saved.reported = True
                self._report_saved(saved, "version" if raises else "silent", _saver(saved, node), returned)
            saved.reads += 1
            if spoiled and outdated:
                return saved.copy.clone()  # a checkpoint's replay may write to it
            return saved.live if returned is None else returned

    def _report_saved(self, saved: Saved, kind: Kind, op: str, returned: Tensor | None) -> None:
        write = saved.last_write if saved.is_outdated() else saved.first_change
        protection = _protection(saved, write, op, returned)
        fix = protection or advice.for_saved(saved, write, kind, returned is not None, _is_guardable(saved))
        if saved.parameter:  # one step overwrites every layer's
            identity: Hashable = saved.origin.place, write and write.origin.place
        else:
            identity = op, saved.origin.identity(), write and (write.op, write.origin.identity())
        sites = saved.origin.site(op), write.origin.site(write.op) if write else None
        conflict = Conflict(kind, *_describe(saved.copy), saved.parameter, *sites, protection is not None, "")
        self._enter((kind, conflict.handled, identity), conflict, fix, write, saved)

    def _enter(self, identity: Hashable, conflict: Conflict, fix: Advice, write: object, saved: Saved | None) -> None:
        conflict.fix = fix.around(fix.words)
        entry = self.report._add(identity, conflict)
        if isinstance(write, Write):
            self._fixes.note(entry, fix, write, saved)

    def settle_fixes(self) -> None:
        with self._lock:
            self._fixes.settle()

    def report_compiled(self, saved: Saved, op: str, cause: str) -> None:
        write = saved.last_write
        with self.working():
            protection = _protection(saved, write, op, None)
            fix = protection or advice.for_saved(saved, write, "version", False, patchable=_is_guardable(saved))
            site, identity = saved.origin.site(op), saved.origin.place
            self.add("compiled", saved.copy, site, write, cause, fix, identity, handled=protection is not None)

    def add(
        self,
        kind: Kind,
        tensor: Tensor | None,
        source: Site,
        write: Write | Site | None,
        cause: str,
        fix: Advice,
        identity: Hashable,
        handled: bool = False,
    ) -> None:
        """Entries merge if they have the same kind, write and `identity`."""
        written = write.origin.site(write.op) if isinstance(write, Write) else write
        where = write.origin.identity() if isinstance(write, Write) else write
        with self.working():
            parameter = tensor is not None and isinstance(_torch.root(tensor), torch.nn.Parameter)
            conflict = Conflict(kind, *_describe(tensor), parameter, source, written, handled, "", cause=cause)
            self._enter((kind, handled, identity, where), conflict, fix, write, None)

    def report_hooked(self, tensor: Tensor, hook: Origin, write: Write, under_hooks: bool) -> None:
        """A write to what a full backward hook has wrapped, which stock forbids."""
        settings = write.origin.settings
        routed = settings is not None and settings.route and (extension is not None or not under_hooks)
        patchable = not write.out and (extension is not None or write.op in _ROUTED_WRITES)
        handled = patchable and (routed or write.origin.in_safe_op)
        allowed = Advice("safe_ops allows this write, and the hook still runs.")
        fix = allowed if handled else advice.out_of_place(write, patchable)
        sites = hook.site("a full backward hook"), write.origin.site(write.op)
        with self.working():
            conflict = Conflict("hook", *_describe(tensor), False, *sites, handled, "")
            identity = "hook", handled, hook.identity(), write.op, write.origin.identity()
            self._enter(identity, conflict, fix, write, None)


def _is_guardable(saved: Saved) -> bool:
    """The guard needs a tensor to have memory of its own."""
    return storage_of(saved.live) is not None


def _describe(tensor: Tensor | None) -> tuple[tuple[int, ...], str]:
    if tensor is None:
        return (), ""
    shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
    return shape, str(tensor.dtype).removeprefix("torch.")


def _saver(saved: Saved, node: Any) -> str:
    """The forward operator's name, from its node's."""
    if saved.origin.in_checkpoint:  # its inputs are read by whichever node first needs the replay
        return "checkpoint"
    if node is None:
        return "an operator"
    return op_of_node(node.name(), is_custom=isinstance(node, torch.autograd.function.BackwardCFunction))


def op_of_node(name: str, is_custom: bool = False) -> str:
    if name.endswith("CopySlices"):
        return "an in-place operator on a view"
    name = re.sub(r"^.*::|(Backward\d*)?>*$", "", name)
    return name if is_custom else re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", re.sub(r"(?<=\d)D", "d", name)).lower()


def _is_scratch(saved: Saved, node: Any) -> bool:
    """Whether a change that bumped no version is part of the saving operator's own workings."""
    change = saved.first_change
    if change and change.argument == "noise":  # RReLU fills it after saving it
        return True
    if change and change.argument in STATISTICS:  # in training, they are saved but play no part in the gradient
        return private.uses_batch_statistics(node)
    return saved.live.dtype == torch.uint8 and node is not None and "Rnn" in node.name()  # backward's workspace


def _protection(saved: Saved, write: Write | None, op: str, returned: Tensor | None) -> Advice | None:
    """Why the conflict does no harm when the program runs with the parts of safe_ops that it uses, if so."""
    settings = saved.origin.settings
    if returned is not None and storage_of(returned) is storage_of(saved.live):
        return None  # a replay reads the overwritten tensor itself
    routed = settings is not None and settings.route and returned is None
    if saved.origin.in_safe_op or (routed and "batch_norm" in op):
        return Advice("the safe op keeps what its gradient needs.") if write or saved.is_outdated() else None
    if not saved.is_outdated() or not _is_guardable(saved):
        return None
    if settings is not None:
        allowed = not saved.parameter or settings.parameters == "allow"
        return Advice("it was saved under guard(), patch() or convert(), which keep its values.") if allowed else None
    if write and write.spared and returned is None:
        return Advice("the safe in-place op keeps the old values for the op that saved them.")
    return None
