"""From a measured step to what its user should do about it."""

import dataclasses
from typing import NamedTuple

from ..._sizes import size

_WORTH_A_LINE = 0.95  # of the peak
_MOSTLY = 0.85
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
    is_compiled: bool = False
    levels: dict[str, int] = dataclasses.field(default_factory=dict)
    batch_that_fits: int | None = None


class Advice(NamedTuple):
    verdict: str
    line: str | None = None
    budget: str | None = None  # one that the line sets, and that is worth a trial


def advise(step: Step | None, room: int | None, is_given: bool, trial: Step | None = None) -> Advice:
    """`room` is a size that the user gave, or else the device's. No step means that the system killed the script."""
    if step and not step.ran_out and (room is None or step.peak <= room):
        return _for_a_step_that_fits(step, room)
    if step is None:
        trouble = "The system killed the script, as it does when memory runs out."
    elif step.ran_out:
        trouble = f"The step ran out of memory while it held {size(step.peak)}."
    else:
        trouble = f"The step takes {size(step.peak)}, and does not fit in {size(room or 0)}."
    known = trial or step
    if known and room is not None and known.fixed > room:
        fixed = f"the weights, their gradients and the optimizer alone take {size(known.fixed)}"
        return Advice(f"{trouble} safe_ops cannot help, since {fixed}. {_SMALLER_WEIGHTS}")
    budget = _as_argument(room - (step.uncounted if step else 0)) if is_given and room else "auto"
    line = f'safe_ops.patch(budget="{budget}")'
    if step and step.is_compiled:
        verdict = "No budget bounds compiled code, but this line before torch.compile makes it keep less:"
        return Advice(f"{trouble} {verdict}", f'model = safe_ops.convert(model, budget="{budget}")')
    if step and step.budget and not step.ran_out and room and step.peak - step.uncounted > step.budget <= room:
        return Advice(f"{trouble} That is the least that its budget could reach. {_beyond_a_budget(step)}")
    if trial is None:
        verdict = "Add this line at the top of the script. It has not been tried, and it warns if it cannot be met:"
        return Advice(f"{trouble} {verdict}", line, budget)
    if trial.ran_out:
        return Advice(f"{trouble} Under {line} it ran out too, at {size(trial.peak)}. {_beyond_a_budget(trial)}")
    if room is not None and trial.peak > room:
        least = f"With the line below it took {size(trial.peak)}, which is still too much."
        return Advice(f"{trouble} {least} {_beyond_a_budget(trial)}", line)
    return Advice(f"{trouble} With this line at the top of the script, it ran and took {size(trial.peak)}:", line)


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
    line = 'model = safe_ops.convert(model, budget="auto")' if step.is_compiled else 'safe_ops.patch(budget="auto")'
    return Advice(f"{fits} If a larger batch does not, add this line:", line)


def _beyond_a_budget(step: Step) -> str:
    if step.fixed > _MOSTLY * step.peak:
        return f"The weights, their gradients and the optimizer are most of that. {_SMALLER_WEIGHTS}"
    batch = f"a batch of about {step.batch_that_fits}" if step.batch_that_fits else "a smaller batch or smaller inputs"
    return f"Use {batch} with the budget, and accumulate gradients."


def _as_argument(count: int) -> str:
    """Rounded down, by less than 1%."""
    for unit, scale in {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}.items():
        if count >= scale and count % scale < count / 100:
            return f"{count // scale}{unit}"
    return str(count)
