"""From a measured step to what its user should do about it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ..._sizes import size

_WORTH_A_LINE = 0.95  # of the peak
_MOSTLY = 0.85
_MOST_TRIALS = 2
_CONVERT = {
    "recompute=True": "model = safe_ops.convert(model)",
    'recompute="more"': 'model = safe_ops.convert(model, recompute="more")',
}
_SMALLER_WEIGHTS = "Train fewer weights, as LoRA does, use a smaller optimizer or dtype, or shard the model."


@dataclasses.dataclass(frozen=True)
class Step:
    """The facts that advice rests on. Sizes are in bytes."""

    peak: int  # or what was held when it ran out
    ran_out: bool = False
    fixed: int = 0  # the most that weights, gradients and the optimizer took at once
    uncounted: int = 0  # weights in memory that a budget does not count, as a mapped file is
    budget: int | None = None  # the one that it ran under
    overshot: bool = False  # that could not be met
    is_compiled: bool = False
    levels: dict[str, int] = dataclasses.field(default_factory=dict)
    batch_that_fits: int | None = None


class Advice(NamedTuple):
    verdict: str
    line: str | None = None
    budget: str | None = None  # one that the line sets, and that is worth a trial


def advise(step: Step | None, room: int | None, is_given: bool, trials: Sequence[Step | None] = ()) -> Advice:
    """`room` is a size that the user gave, or else the device's. A run that left no report is None."""
    if step and not step.ran_out and (room is None or step.peak <= room):
        return _for_a_step_that_fits(step, room)
    if step is None:
        trouble = "The system killed the script, as it does when memory runs out."
    elif step.ran_out:
        trouble = f"The step ran out of memory while it held {size(step.peak)}."
    else:
        trouble = f"The step takes {size(step.peak)}, and does not fit in {size(room or 0)}."
    last = trials[-1] if trials else step
    if trials and not last:
        advice = Advice("Under a budget the script failed or was killed, so see its output above.")
    elif last and room is not None and last.fixed > room:
        fixed = f"the weights, their gradients and the optimizer alone take {size(last.fixed)}"
        advice = Advice(f"safe_ops cannot help, since {fixed}. {_SMALLER_WEIGHTS}")
    elif last and last.is_compiled:
        verdict = "No budget bounds compiled code, but this line before torch.compile makes it keep less:"
        advice = Advice(verdict, f'model = safe_ops.convert(model, budget="{_budget_for(last, room, is_given)}")')
    else:
        advice = _for_a_budget(last, len(trials), room, is_given)
    return advice._replace(verdict=f"{trouble} {advice.verdict}")


def _for_a_budget(last: Step | None, trials: int, room: int | None, is_given: bool) -> Advice:
    """`last` is the latest run, which was the last of the trials if there were any."""
    if last and trials:
        line = _patch(_as_argument(last.budget) if is_given and last.budget else "auto")
        if last.ran_out:
            return Advice(f"Under {line} it ran out too, at {size(last.peak)}. {_beyond_a_budget(last)}")
        if room is None or last.peak <= room:
            return Advice(f"With this line at the top of the script, it ran and took {size(last.peak)}:", line)
        if last.overshot or trials >= _MOST_TRIALS or not is_given:
            least = f"With the line below it took {size(last.peak)}, which is still too much."
            return Advice(f"{least} {_beyond_a_budget(last)}", line)
    elif last and last.budget and last.overshot:
        return Advice(f"That is the least that its budget could reach. {_beyond_a_budget(last)}")
    budget = _budget_for(last, room, is_given)
    verdict = "Add this line at the top of the script. It has not been tried, and it warns if it cannot be met:"
    return Advice(verdict, _patch(budget), budget)


def _budget_for(step: Step | None, room: int | None, is_given: bool) -> str:
    """It leaves room for what a budget does not count, such as shared memory. Only a run under one shows it all."""
    if not (is_given and room):
        return "auto"
    uncounted = step.uncounted if step else 0
    if step and step.budget and not step.ran_out:
        uncounted = max(uncounted, step.peak - step.budget + room // 100)
    return _as_argument(max(room - uncounted, 1024))


def _patch(budget: str) -> str:
    return f'safe_ops.patch(budget="{budget}")'


def _for_a_step_that_fits(step: Step, room: int | None) -> Advice:
    fits = f"The step takes {size(step.peak)}" + (f", and fits in {size(room)}." if room else ".")
    if step.budget:
        return Advice(fits)
    for level, line in _CONVERT.items():
        if (peak := step.levels.get(level, step.peak)) < _WORTH_A_LINE * step.peak:
            return Advice(f"{fits} With this line it would take about {size(peak)}:", line)
    if step.fixed > _MOSTLY * step.peak:
        fixed = f"the weights, their gradients and the optimizer take {size(step.fixed)}"
        return Advice(f"{fits} safe_ops cannot make it much smaller, since {fixed}.")
    line = 'model = safe_ops.convert(model, budget="auto")' if step.is_compiled else _patch("auto")
    return Advice(f"{fits} If a larger batch does not, add this line:", line)


def _beyond_a_budget(step: Step) -> str:
    if step.fixed > _MOSTLY * step.peak:
        return f"The weights, their gradients and the optimizer are most of that. {_SMALLER_WEIGHTS}"
    if step.uncounted > (1 - _WORTH_A_LINE) * step.peak:
        return (
            f"A budget cannot recompute from the {size(step.uncounted)} of weights that are mapped from a file. Copy "
            "them after loading, with `for p in model.parameters(): p.data = p.data.clone()`, and measure again."
        )
    batch = f"a batch of about {step.batch_that_fits}" if step.batch_that_fits else "a smaller batch or smaller inputs"
    return f"Use {batch} with the budget, and accumulate gradients."


def _as_argument(count: int) -> str:
    """Rounded down, by about 3% at most."""
    for unit, scale in {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}.items():
        if count >= 32 * scale or count % scale == 0:
            return f"{count // scale}{unit}"
    return str(count)
