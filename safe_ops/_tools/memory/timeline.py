"""Follows each allocation on one device through a recording."""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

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
    maker: Span | None = None  # the outermost operator that was running, or in backward the node
    needed_by: Span | None = None  # the node after which backward freed it
    reason: str = ""  # the policy's
    in_step: bool = False  # it is an input or comes from one, and so grows with the batch
    # "forward" begins at the step's first node, and frozen layers may come before that.
    made_in: Literal["forward", "backward", "between", "optimizer", "input", "earlier", "unseen"] = "earlier"


Changes = list[tuple[Block, int]]
Phase = Literal["forward", "backward", "between"]


class Moment(NamedTuple):
    """Just after an allocation or a release."""

    changes: Changes
    phase: Phase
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


def _until_failure(record: list[Event]) -> list[Event]:
    """Leaves out what was freed while the error made its way out. The last list of roles still applies."""
    marks = [(index, mark[0]) for index, event in enumerate(record) if (mark := events.read(event))]
    roles = max(index for index, what in marks if what == events.ROLES)
    step = max((index for index, what in marks if what == events.STEP), default=0)
    names = ((index, record[index].within[-1].name) for index in range(step, roles) if record[index].device is None)
    return [*record[: max((i for i, name in names if name == profiling.OUT_OF_MEMORY), default=roles)], record[roles]]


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
        self._unseen = Block(0, in_step=True, made_in="unseen")  # the difference from what a GPU's allocator says
        self.highest = 0  # the total in any forward or backward pass, those of skipped steps too
        self._adopted: dict[int, Block] = {}
        self.recorded: set[Span] = set()  # the operators that made a node
        self.passes: list[list[Block]] = []  # for each backward pass, what forward had left when it began
        self._last_node = {call: sequence for sequence, call in sorted(recorder.calls.of_node.items())}
        self._phase: Phase = "between"
        self._running: Call | None = None
        self._ending: Call | None = None  # it has recorded its last node
        self._pending: frozenset[Call] = frozenset()
        self._restart()
        for event in _until_failure(recorder.events) if recorder.failure else recorder.events:
            self._take(event)
        if recorder.failure and self._phase != "backward":
            self._begin_backward()
        self.passes = [[each for each in left if each.made_in == "forward" or each.needed_by] for left in self.passes]
        for block in itertools.chain(*self.passes):
            block.role = census.SAVED if block.role == census.OTHER else block.role

    def _restart(self) -> None:
        for block in self._live.values():
            block.in_step, block.made_in = False, "earlier"
        # The allocator may hold more than tensors show: workspaces, and what it rounds up.
        rest = Block(self._total - sum(block.size for block in self._live.values()), made_in="unseen")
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
            self.recorded.update(filter(None, [_operator_running(event)]))
        elif what == events.ROLES:
            roles = self._recorder.roles[number].items()
            self._assign_roles({address: each for (device, address), each in roles if device == self.device}, event)
        elif what == events.FREED and number in self._older:
            address, block = self._older[number]
            if self._live.get(address) is block and self.device not in self._recorder.allocated_before:
                self._release(address, event)
        elif what == events.WHY and (kept := self._live.get(number)):
            kept.reason = kept.reason or words.removeprefix("kept: ")
        elif what == events.BACKWARD:
            self._begin_backward()
        elif what == events.BACKWARD_ENDS:
            self._phase, self._running = "between", None
        elif what == events.STEP:
            self._pending, self._steps_to_skip = frozenset(), self._steps_to_skip - 1
            if self._steps_to_skip >= 0:
                self._restart()

    def _assign_roles(self, owned: dict[int, census.Owned], event: Event) -> None:
        for address in self._adopted.keys() - owned.keys():
            if self._adopted.pop(address) is self._live.get(address) and self.device.type == "cpu":
                self._release(address, event)
        self._adopt({address: Block(each.size) for address, each in owned.items() if address not in self._live})
        for address in owned.keys() & self._live.keys():
            self._live[address].role, self._live[address].in_step = owned[address].role, False

    def _adopt(self, blocks: dict[int, Block]) -> None:
        """The profiler does not see other threads, in which loaders make weights, nor mapped files."""
        starts = sorted(self._live) if blocks else []
        for address in list(blocks):
            # A mapped file may have been seen as one block, of which each weight is a part.
            below = bisect.bisect(starts, address) - 1
            if below >= 0 and address < starts[below] + (whole := self._live[starts[below]]).size:
                whole.role, whole.in_step = census.WEIGHTS, False
                del blocks[address]
        self._adopted |= blocks
        self._live |= blocks
        added, total = [(block, block.size) for block in blocks.values()], sum(each.size for each in blocks.values())
        if self.device.type == "cpu":
            self._at_start += added
            self._total += total
        elif blocks:  # a GPU's total has counted them since it last jumped
            jumps = ((n, each, step) for step in self._all_changes() for each, n in step if each.made_in == "unseen")
            _, unseen, step = max(jumps, key=lambda jump: jump[0])
            step += [*added, (unseen, -total)]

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
                block.made_in = block.made_in if block.made_in == "forward" else "input"

    def _begin_backward(self) -> None:
        self._phase, self._running = "backward", None
        self.passes.append([block for block in self._live.values() if block.maker and block.in_step])

    def _allocate(self, event: Event) -> None:
        stale = self._live.pop(event.address, None)  # its release went unseen, as another thread's does
        # With a closure, as in Lightning, both passes run inside the optimizer's step.
        in_optimizer = self._phase == "between" and any(span.name.startswith("Optimizer.") for span in event.within)
        maker = _node_running(event) if self._phase == "backward" else _operator_running(event)
        block = Block(event.size, maker=maker, in_step=not in_optimizer)
        block.made_in = "optimizer" if in_optimizer else self._phase
        self._live[event.address] = block
        self._note(event, [(block, block.size), *([(stale, -stale.size)] if stale else [])])

    def _release(self, address: int, event: Event) -> None:
        if block := self._live.pop(address, None):
            block.needed_by = _node_running(event)
        self._note(event, [(block, -block.size)] if block else [])

    def _note(self, event: Event, changes: Changes) -> None:
        self._total += sum(change for _, change in changes)
        if event.total is not None and event.total != self._total:
            changes.append((self._unseen, event.total - self._total))
            self._total = event.total
        if self._phase != "between":
            self.highest = max(self.highest, self._total)
        if changes:
            self.moments.append(Moment(changes, self._phase, self._running, self._pending))

    def _all_changes(self) -> list[Changes]:
        return [self._at_start, *(moment.changes for moment in self.moments)]

    def _sums(self, counts: Callable[[Block], bool]) -> list[int]:
        return list(
            itertools.accumulate(sum(size for block, size in step if counts(block)) for step in self._all_changes())
        )

    def held_at(self, index: int) -> Counter[Block]:
        """The bytes of each block, at this index of the totals."""
        held: Counter[Block] = Counter()
        for block, size in itertools.chain(*self._all_changes()[: index + 1]):
            held[block] += size
        return +held

    def totals(self) -> list[int]:
        """At the start, and at each moment."""
        return self._sums(lambda block: True)

    def of_role(self, role: str) -> list[int]:
        return self._sums(lambda block: block.role == role)

    def growing(self) -> list[int]:
        """Likewise, the bytes that grow with the batch."""
        return self._sums(lambda block: block.in_step)

    def fixed(self) -> list[int]:
        """Likewise, the weights, their gradients, and the optimizer's state and temporaries."""
        return self._sums(lambda block: block.role not in (census.SAVED, census.OTHER) or block.made_in == "optimizer")
