"""What a step would take with `convert` at each level.

The policy decides from what is alive as the model runs, so only a run can tell. A copy of each model that the step
called runs forward and backward as it is and at each level. The differences are added to the
measured step: while the model runs forward, until backward reaches it, and while backward is in it. So the loss, the
optimizer and all else count as they were measured.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._convert import convert, revert
from ..._guard import scope, unpatched
from ..._torch import profiling
from .. import measure
from ..copies import copy_of, gradients_kept, random_state_kept, shielded
from . import events
from .calls import Call, Example
from .timeline import Timeline

LEVELS = {"stock": None, "recompute=False": False, "recompute=True": True, 'recompute="more"': "more"}
AS_RUN = "as run"


class Demand(NamedTuple):
    """Bytes beyond those that were held before the call."""

    forward: int
    left: int
    backward: int


class Unpredictable(Exception):
    pass


def _model_at(example: Example, level: str) -> tuple[torch.nn.Module, scope.Settings | None]:
    module = example.module
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        module = module.module
    training = dict(zip(example.module.modules(), example.setting.training, strict=False))
    twin = copy_of(module)
    for original, copied in zip(module.modules(), twin.modules(), strict=False):
        copied.training = training.get(original, original.training)
    if level == AS_RUN:
        return twin, example.setting.scope
    recompute: Any = LEVELS[level]
    return (revert(twin) if recompute is None else convert(twin, recompute=recompute)), None


def _forward(model: torch.nn.Module, example: Example, inputs: Any) -> list[Tensor]:
    with contextlib.ExitStack() as stack:
        for kind, dtype in example.setting.autocast.items():
            stack.enter_context(torch.autocast(kind, dtype))
        return measure.differentiable(model(*inputs[0], **inputs[1]))


def _demand(example: Example, level: str, device: torch.device) -> Demand:
    model, settings = _model_at(example, level)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if example.setting.had_gradients and weight.requires_grad else None
    inputs = example.inputs()
    run = functools.partial(scope.Scope(settings).run, _forward) if settings else _forward
    with shielded(example.module), gradients_kept(model), profiling.allocator_profile() as profile:
        outputs = run(model, example, inputs)
        events.mark(events.BACKWARD)
        # One number stands for each gradient, since the measured step has the real ones.
        torch.autograd.backward(outputs, [output.new_ones(()).expand(output.shape) for output in outputs])
    record = profiling.events(profile)
    turn = next(index for index, event in enumerate(record) if events.read(event))
    held = measure.held_through(record, device)
    return Demand(max(held[: turn + 1]), held[turn], max(held[turn:]))


def _check(calls: list[Call]) -> list[Example]:
    examples = list(dict.fromkeys(call.example for call in calls if call.example))
    if not examples:
        raise Unpredictable("no module with weights was called")
    for example in examples:
        modules = list(example.module.modules())
        if example.is_compiled or any(map(profiling.is_compiled, modules)):
            raise Unpredictable("the model is compiled")
        if any(map(profiling.is_sharded, modules)):
            raise Unpredictable("the model is sharded, or exchanges statistics with other processes")
    return examples


def _demands(examples: list[Example], level: str, device: torch.device) -> dict[Example, Demand]:
    with random_state_kept(device), unpatched(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return {example: _demand(example, level, device) for example in examples}
        except Exception as error:
            raise Unpredictable(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}") from None


def _shifts(timeline: Timeline, now: dict[Example, Demand], then: dict[Example, Demand]) -> Iterator[int]:
    def gain(call: Call | None, stage: str) -> int:
        if call is None or call.example is None or call not in timeline.calls:
            return 0
        return getattr(then[call.example], stage) - getattr(now[call.example], stage)

    left = functools.cache(lambda pending: sum(gain(call, "left") for call in pending))
    yield 0
    for moment in timeline.moments:
        yield left(moment.pending) + gain(moment.running, moment.phase)


def shifts_by_level(timeline: Timeline) -> Iterator[tuple[str, list[int] | Unpredictable]]:
    """What each level adds to the timeline's totals. Only their greatest sum in each stage of a call is meant."""
    try:
        examples = _check(list(timeline.calls))
        now = _demands(examples, AS_RUN, timeline.device)
    except Unpredictable as error:
        yield from ((level, error) for level in LEVELS)
        return
    for level in LEVELS:
        try:
            yield level, list(_shifts(timeline, now, _demands(examples, level, timeline.device)))
        except Unpredictable as error:
            yield level, error
