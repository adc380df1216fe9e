"""Follows each allocation on one device through a recording."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._torch import profiling
from ..._torch.profiling import Event, Span
from . import census, events
from .calls import Call
from .recorder import Recorder


@dataclasses.dataclass(eq=False)
class Block:
    size: int
    role: str = census.OTHER
    maker: Span | None = None  # the outermost operator that was running
    needed_by: Span | None = None  # the node after which backward freed it
    reason: str = ""  # the policy's
    in_step: bool = False  # it is an input or comes from one, and so grows with the batch
    in_forward: bool = False  # it was made after the step's first node. Frozen layers may come before that


class Moment(NamedTuple):
    """Just after an allocation or a release."""

    changes: list[tuple[Block, int]]
    phase: str  # "forward", "backward" or "between"
    running: Call | None  # the call whose forward or backward pass this is part of
    pending: frozenset[Call]  # those that have returned, and that backward has not reached


def _busiest(recorder: Recorder) -> torch.device:
    traffic: Counter[torch.device] = Counter()
    for event in recorder.events:
        if event.device is not None and event.device.type != "cpu":
            traffic[event.device] += abs(event.size)
    return traffic.most_common(1)[0][0] if traffic else torch.device("cpu")


def _node_running(event: Event) -> Span | None:
    step = next((span for span in event.within if span.name.startswith(profiling.BACKWARD_STEP)), None)
    return step and Span(step.name.removeprefix(profiling.BACKWARD_STEP), step.sequence)


def _operator_running(event: Event) -> Span | None:
    return next((span for span in event.within if span.sequence >= 0 or "::" in span.name), None)


class Timeline:
    def __init__(self, recorder: Recorder, from_step: int = 0) -> None:
        """The moments begin once `from_step` steps have ended."""
        self.device = recorder.device or _busiest(recorder)
        self._recorder, self._steps_to_skip = recorder, from_step
        self._older = {
            index: (address, Block(size))
            for index, ((device, address), size) in enumerate(recorder.older)
            if device == self.device
        }
        self._live = dict(self._older.values())
        self._total = recorder.allocated_before.get(self.device, sum(block.size for block in self._live.values()))
        self._unseen = Block(0, in_step=True)  # it makes up the difference from what a GPU's allocator says
        self.passes: list[list[Block]] = []  # for each backward pass, what forward had left when it began
        self._last_node = {call: sequence for sequence, call in sorted(recorder.calls.of_node.items())}
        self._phase = "between"
        self._running: Call | None = None
        self._ending: Call | None = None  # it has recorded its last node
        self._pending: frozenset[Call] = frozenset()
        self._restart()
        for event in recorder.events:
            self._take(event)
        self.passes = [[block for block in left if block.in_forward or block.needed_by] for left in self.passes]
        for block in itertools.chain(*self.passes):
            block.role = census.SAVED if block.role == census.OTHER else block.role

    def _restart(self) -> None:
        for block in self._live.values():
            block.in_step = False
        # The allocator may hold more than tensors show: workspaces, and what it rounds up.
        rest = Block(self._total - sum(block.size for block in self._live.values()))
        self._at_start = [(block, block.size) for block in (rest, *self._live.values())]
        self.moments: list[Moment] = []
        self.passes = []
        self.calls: dict[Call, None] = {}  # those that backward has reached, last first

    def _take(self, event: Event) -> None:
        self._end_call(event)
        if event.device == self.device:
            self._allocate(event) if event.size > 0 else self._release(event.address, event)
        elif mark := events.read(event):
            self._take_mark(event, *mark)
        elif event.device is None and event.within[-1].name.startswith(profiling.BACKWARD_STEP):
            self._reach(self._recorder.calls.of_node.get(event.within[-1].sequence))

    def _reach(self, call: Call | None) -> None:
        if call:
            self._running, self._pending, self.calls[call] = call, self._pending - {call}, None

    def _take_mark(self, event: Event, what: str, number: int, words: str) -> None:
        if what == events.NODE and self._phase != "backward":
            self._enter_node(number)
        elif what == events.ROLES:
            for (device, address), role in self._recorder.roles[number].items():
                if device == self.device and (block := self._live.get(address)):
                    block.role, block.in_step = role, False
        elif what == events.FREED and number in self._older:
            address, block = self._older[number]
            if self._live.get(address) is block and self.device not in self._recorder.allocated_before:
                self._release(address, event)
        elif what == events.WHY and (block := self._live.get(number)):
            block.reason = block.reason or words.removeprefix("kept: ")
        elif what == events.BACKWARD:
            self._begin_backward()
        elif what == events.BACKWARD_ENDS:
            self._phase, self._running = "between", None
        elif what == events.STEP:
            self._pending, self._steps_to_skip = frozenset(), self._steps_to_skip - 1
            if self._steps_to_skip >= 0:
                self._restart()

    def _enter_node(self, sequence: int) -> None:
        before = self._running
        self._phase, self._running = "forward", self._recorder.calls.of_node.get(sequence)
        if call := self._running:
            if call is not before:
                self._note_inputs(call)
            if sequence == self._last_node[call]:
                self._ending = call

    def _end_call(self, event: Event) -> None:
        """A call lasts through its last operator, and through the releases that follow, such as autocast's."""
        if not self._ending or (event.device is not None and event.size < 0):
            return
        in_last = any(span.sequence == self._last_node[self._ending] for span in event.within)
        if not in_last and (event.device is not None or events.read(event)):
            self._running, self._pending, self._ending = None, self._pending | {self._ending}, None

    def _note_inputs(self, call: Call) -> None:
        for (device, address), size in call.inputs.items():
            block = self._live.get(address) if device == self.device else None
            if block and block.role == census.OTHER and 2 * size > block.size:  # it is no slice of a dataset
                block.in_step = True

    def _begin_backward(self) -> None:
        self._phase, self._running = "backward", None
        self.passes.append([block for block in self._live.values() if block.maker and block.in_step])

    def _allocate(self, event: Event) -> None:
        stale = self._live.pop(event.address, None)  # its release went unseen, as another thread's does
        # With a closure, as in Lightning, both passes run inside the optimizer's step.
        in_optimizer = self._phase == "between" and any(span.name.startswith("Optimizer.") for span in event.within)
        maker = None if self._phase == "backward" else _operator_running(event)
        block = Block(event.size, maker=maker, in_step=not in_optimizer, in_forward=self._phase == "forward")
        self._live[event.address] = block
        self._note(event, [(block, block.size), *([(stale, -stale.size)] if stale else [])])

    def _release(self, address: int, event: Event) -> None:
        if block := self._live.pop(address, None):
            block.needed_by = _node_running(event)
        self._note(event, [(block, -block.size)] if block else [])

    def _note(self, event: Event, changes: list[tuple[Block, int]]) -> None:
        self._total += sum(change for _, change in changes)
        if event.total is not None and event.total != self._total:
            changes.append((self._unseen, event.total - self._total))
            self._total = event.total
        if changes:
            self.moments.append(Moment(changes, self._phase, self._running, self._pending))

    def _sums(self, counts: Callable[[Block], bool]) -> list[int]:
        steps = (self._at_start, *(moment.changes for moment in self.moments))
        return list(itertools.accumulate(sum(size for block, size in step if counts(block)) for step in steps))

    def totals(self) -> list[int]:
        """At the start, and at each moment."""
        return self._sums(lambda block: True)

    def of_role(self, role: str) -> list[int]:
        return self._sums(lambda block: block.role == role)

    def growing(self) -> list[int]:
        """Likewise, the bytes that grow with the batch."""
        return self._sums(lambda block: block.in_step)
