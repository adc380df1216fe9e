"""What `memory` found, as data."""

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ..._sizes import size_in_bytes
from .. import spending
from . import blame, display, forecast
from .census import OTHER, ROLES
from .recorder import Recorder
from .timeline import Timeline
from .verdict import Advice, Step, advise


def _capacity(device: torch.device) -> int | None:
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


class MemoryReport:
    """All sizes are in bytes. docs/memory.md describes the attributes."""

    def __init__(self) -> None:
        self.device: str | None = None
        self.peak = self.before = 0
        self.peak_phase = ""
        self.split: dict[str, int] = {}
        self.other: dict[str, int] = {}
        self.out_of_memory: str | None = None
        self.tensors: list[blame.Kept] = []
        self.levels: dict[str, int] = {}
        self.unpredicted: dict[str, str] = {}
        self.batch: int | None = None
        self.capacity: int | None = None
        self.budget: spending.Spent | None = None
        self._history: display.History = []
        self._demands: dict[str | None, set[tuple[int, int]]] = {}  # by level: fixed bytes, and those that grow
        self._devices_capacity: int | None = None
        self._step: Step | None = None
        self._trials: list[MemoryReport | None] = []  # of the same script, under the budgets that were advised
        self._was_killed = False  # with no budget, so that this is the report of a trial

    def _fill(self, recorder: Recorder, from_step: int = 0) -> None:
        timeline = Timeline(recorder, from_step)
        totals = timeline.totals()
        splits = zip(*map(timeline.of_role, ROLES), strict=True)
        phases = ["between", *(moment.phase for moment in timeline.moments)]
        self._history = [
            (phase, dict(zip(ROLES, split, strict=True))) for phase, split in zip(phases, splits, strict=True)
        ]
        self.device, self.out_of_memory = str(timeline.device), recorder.failure
        self._devices_capacity = _capacity(timeline.device)
        self.capacity = self.capacity or self._devices_capacity
        index = len(totals) - 1 if recorder.failure else totals.index(max(totals))
        self.before, self.peak = totals[0], totals[index]
        self.peak_phase, self.split = self._history[index]
        other: Counter[str] = Counter()
        for block, count in timeline.held_at(index).items():
            if block.role == OTHER:
                other[blame.other(block, recorder, timeline)] += count
        self.other = dict(other.most_common())
        largest = max(timeline.passes, key=lambda blocks: sum(block.size for block in blocks), default=[])
        self.tensors = sorted((blame.kept(block, recorder) for block in largest), key=lambda kept: -kept.bytes)
        calls = timeline.calls or recorder.calls.of_node.values()
        self.batch = recorder.batch or next((call.batch for call in reversed(calls) if call.batch), None)
        self.budget = spending.between(recorder.budget_totals[from_step], recorder.budget_totals[-1])
        self._predict(recorder, timeline, totals)
        owned = [each for (device, _), each in recorder.roles[-1].items() if device == timeline.device]
        self._step = Step(
            max(self.peak, timeline.highest) if self.budget else self.peak,  # a budget's first step knows least
            ran_out=bool(recorder.failure),
            fixed=max(timeline.fixed()),
            uncounted=sum(each.size for each in owned if each.is_foreign),
            budget=self.budget["limit"] if self.budget else None,
            overshot=recorder.budget_totals[-1].get("overshoots") != recorder.budget_totals[0].get("overshoots"),
            is_compiled=recorder.calls.any_compiled,
            levels=self.levels,
        )

    def _predict(self, recorder: Recorder, timeline: Timeline, totals: list[int]) -> None:
        growing = timeline.growing()
        if not recorder.failure:
            self._demands[None] = {(total - grows, grows) for total, grows in zip(totals, growing, strict=True)}
        if not (recorder.predict and timeline.passes):
            return
        obstacles = {
            "the step did not finish": recorder.failure,
            "the step ran under a budget": self.budget,
            "the step differentiates a backward pass, as a gradient penalty does": recorder.differentiates_backward,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            self.unpredicted = dict.fromkeys(forecast.LEVELS, reason)
            return
        for level, shifts in forecast.shifts_by_level(timeline):
            if isinstance(shifts, Exception):
                self.unpredicted[level] = str(shifts)
                continue
            moments = list(zip(totals, growing, shifts, strict=True))
            self.levels[level] = max(total + shift for total, _, shift in moments)
            self._demands[level] = {(total - grows, grows + shift) for total, grows, shift in moments}

    def _facts(self, room: int | None) -> Step | None:
        return self._step and dataclasses.replace(self._step, batch_that_fits=self._batch_within(room, None))

    def _advice(self) -> Advice:
        if not (self.tensors or self.out_of_memory):
            return Advice("No backward pass found a tensor that had been kept for it.")
        steps = [each._facts(self.capacity) if each else None for each in (self, *self._trials)]
        first, trials = (None, steps) if self._was_killed else (steps[0], steps[1:])
        return advise(first, self.capacity, self.capacity != self._devices_capacity, trials)

    @property
    def verdict(self) -> str:
        return self._advice().verdict

    @property
    def line(self) -> str | None:
        return self._advice().line

    def _grouped(self, name_of: Any) -> dict[str, int]:
        sums: Counter[str] = Counter()
        for kept in self.tensors:
            sums[name_of(kept)] += kept.bytes
        return dict(sums.most_common())

    @property
    def by_module(self) -> dict[str, int]:
        return self._grouped(lambda kept: kept.module or "(no module)")

    @property
    def by_op(self) -> dict[str, int]:
        return self._grouped(lambda kept: kept.op)

    @property
    def by_line(self) -> dict[str, int]:
        return self._grouped(lambda kept: f"{kept.file}:{kept.line}" if kept.file else "(no line)")

    def largest_batch(self, memory: float | str | None = None, level: str | None = None) -> int | None:
        """The batch that would just fit in `memory`, by default the device's: as run, or at one of `levels`.

        It is None if the batch is not known, or nothing grows with it.
        """
        if level is not None and level not in self.levels:
            raise ValueError(f"level must be one of {list(self.levels)}, but got {level!r}")
        room = self.capacity if memory is None else size_in_bytes(memory)
        return None if self.budget else self._batch_within(room, level)  # a budget holds what fits, whatever the batch

    def _batch_within(self, room: int | None, level: str | None) -> int | None:
        demands = self._demands.get(level, set())
        if room is None or self.batch is None or not any(grows > 0 for _, grows in demands):
            return None
        if any(fixed > room for fixed, _ in demands):
            return 0
        return min((room - fixed) * self.batch // grows for fixed, grows in demands if grows > 0)

    def to_dict(self) -> dict[str, Any]:
        names = "verdict line out_of_memory device peak before peak_phase split other levels unpredicted batch capacity"
        names += " budget by_module by_op by_line"
        levels = () if self.budget else self._demands
        return {
            **{name: getattr(self, name) for name in names.split()},
            "largest_batch": {level or forecast.AS_RUN: self.largest_batch(level=level) for level in levels},
            "tensors": [dataclasses.asdict(kept) for kept in self.tensors],
        }

    def plot(self, path: str | Path | None = None) -> Any:
        """Draws memory over the step, saves it if there is a path, and returns matplotlib's figure."""
        figure = display.plot(self._history, self.device)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def __repr__(self) -> str:
        return display.as_text(self.to_dict()) if self.device else "safe_ops has measured no memory yet."

    def _repr_html_(self) -> str | None:
        return display.as_html(self.to_dict(), self._history) if self.device else None
