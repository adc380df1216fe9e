"""Runs the profiler round a step, and notes what it cannot tell.

A mode or saved-tensor hooks would turn our ops and recomputation off, and so change what is measured. Instead, anomaly
mode tells of each node that autograd makes, by asking for a stack trace. It is off in backward, since our nodes
heed it there.
"""

import contextlib
import gc
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _torch
from ..._explain.origin import Origin
from ..._native.loader import extension
from ..._torch import backward, patches, profiling
from .. import spending
from ..steps import MOST_SEARCHES, Steps, instances
from . import census, events
from .calls import ModelCalls

_stock_format_stack = getattr(*patches.FORMAT_STACK)
_stock_set_anomaly = getattr(*patches.SET_ANOMALY)


def _checks_for_nan() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def _set_anomaly(mode: bool, check_nan: bool = True) -> None:
    """Trainers turn it off as they start."""
    _stock_set_anomaly(True, mode and check_nan)


def _is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError, and a trainer may raise its own error from any of them."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("DefaultCPUAllocator", "std::bad_alloc", "out of memory", "_ALLOC_FAILED")
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
        return True
    return error.__cause__ is not None and _is_out_of_memory(error.__cause__)


def check_options(device: torch.device | str | None, batch: int | None) -> None:
    """It opens no device, since the command's own process must leave all of a GPU's memory to the script."""
    if batch is not None and (not isinstance(batch, int) or batch < 1):
        raise ValueError(f"batch must be a positive integer, but got {batch!r}")
    try:
        where = torch.device(device or "cpu")
        count = torch.get_device_module(where).device_count()
    except RuntimeError as error:
        raise ValueError(f"cannot use the device {device}: {error}") from None
    if (where.index or 0) >= count:
        raise ValueError(f"cannot use the device {device}: there are {count} of its kind")


class Recorder:
    def __init__(
        self, device: torch.device | str | None, batch: int | None, predict: bool, last_step: int | None = None
    ) -> None:
        check_options(device, batch)
        self.device = None if device is None else torch.empty(0, device=device).device
        self.batch, self.predict = batch, predict
        self.events: list[profiling.Event] = []
        self.origins: dict[int, Origin] = {}  # by the sequence number of a node
        self.calls = ModelCalls(keeps_inputs=predict)
        self.roles: list[dict[census.Place, census.Owned]] = []
        self.older: list[tuple[census.Place, int]] = []  # the storages from before, with their sizes
        self.allocated_before: dict[torch.device, int] = {}  # as far as a device's allocator tells
        self.steps = 0  # that have been marked
        self.budget_totals = [spending.totals()]  # before each of those, and at the end
        self.failure: str | None = None  # the out-of-memory error that ended the recording
        self.has_result = False
        self.differentiates_backward = False
        self._steps = Steps(last_step, self._end_step)
        self._owners: list[weakref.ref[Any]] = []
        self._passes = self._depth = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """There is a result afterwards, unless the block raises some other error than running out of memory."""
        gc.collect()  # or garbage would count, until it went at some chance moment
        try:
            with profiling.allocator_profile() as profile, self._listening():
                try:
                    yield
                except Exception as error:
                    if _is_out_of_memory(error):
                        self._note_failure(error)
                    raise
                self._note_roles(search=True)
                self.has_result = True
        finally:
            if self.has_result:
                self.events = profiling.events(profile)
                self.budget_totals.append(spending.totals())

    def _note_failure(self, error: Exception) -> None:
        self._note_roles(search=True)
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors, and the report needs some room
        self.failure, self.has_result = f"{type(error).__name__}: {error}".strip().partition("\n")[0], True

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            self._count_older(undo)
            self._note_roles()
            undo.callback(_stock_set_anomaly, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
            _set_anomaly(_checks_for_nan())
            replacements: dict[Any, object] = {patches.FORMAT_STACK: self._on_node, patches.SET_ANOMALY: _set_anomaly}
            shims = patches.Shims({**replacements, patches.SET_AUTOCAST: self.calls.set_autocast})
            undo.callback(shims.drop, self)
            shims.hold(self)
            # In this order, the roles are noted before a step ends, whether an optimizer or backward ends it.
            undo.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
            undo.enter_context(self._steps.counted())
            undo.enter_context(backward.surrounded(self._round_backward))
            if extension:
                undo.callback(extension.set_marking, extension.set_marking(True))
            yield

    def _count_older(self, undo: contextlib.ExitStack) -> None:
        """The CPU's allocator does not tell the profiler when it frees what is older than the profile."""
        owned = [group for owner in self._search() for _, group in census.tensors_of(owner)]
        tensors = [*instances(Tensor), *(tensor for group in owned for tensor in group)]
        for place, storage in dict(census.storages(tensors)).items():
            if storage.nbytes() and storage.resizable():  # NumPy's memory and mapped files are not the allocator's
                undo.callback(weakref.finalize(storage, events.mark, events.FREED, len(self.older)).detach)
                self.older.append((place, storage.nbytes()))
        if torch.cuda.is_initialized():
            devices = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
            self.allocated_before = {device: torch.cuda.memory_allocated(device) for device in devices}

    def _search(self) -> list[Any]:
        owners: list[Any] = instances(torch.nn.Module, torch.optim.Optimizer)
        self._owners = [weakref.ref(owner) for owner in owners]
        return owners

    def _note_roles(self, search: bool = False) -> None:
        owners = self._search() if search else [owner for each in self._owners if (owner := each()) is not None]
        self.roles.append(census.owned(owners))
        events.mark(events.ROLES, len(self.roles) - 1)

    def _on_node(self) -> list[str]:
        sequence = profiling.latest_sequence()
        if sequence not in self.origins and not torch.compiler.is_compiling():  # a leaf's node takes no number
            self.origins[sequence] = Origin()
            self.calls.note_node(sequence)
            events.mark(events.NODE, sequence)
        is_wanted = torch.is_anomaly_check_nan_enabled() or torch.compiler.is_compiling()
        return _stock_format_stack() if is_wanted else []

    @contextlib.contextmanager
    def _round_backward(self, _roots: Sequence[Any], creates_graph: bool) -> Iterator[None]:
        if self._depth:  # as a reentrant checkpoint's is
            yield
            return
        self._note_roles(search=not self._passes or (self._passes < MOST_SEARCHES and not self._has_optimizer()))
        self.differentiates_backward = self.differentiates_backward or creates_graph
        self._passes += 1
        self._depth += 1
        _stock_set_anomaly(_checks_for_nan(), _checks_for_nan())
        events.mark(events.BACKWARD)
        try:
            yield
        finally:
            events.mark(events.BACKWARD_ENDS)
            _set_anomaly(_checks_for_nan())
            self._depth -= 1
        self._note_roles()

    def _has_optimizer(self) -> bool:
        return any(isinstance(owner(), torch.optim.Optimizer) for owner in self._owners)

    def _after_optimizer(self, *_: object) -> None:
        self._note_roles()

    def _end_step(self) -> None:
        events.mark(events.STEP)
        self.budget_totals.append(spending.totals())
        self.steps += 1


_torch.never_compile(Recorder._on_node, Recorder._after_optimizer, _set_anomaly, nor_callees=True)
_torch.never_compile(ModelCalls.set_autocast, nor_callees=True)
