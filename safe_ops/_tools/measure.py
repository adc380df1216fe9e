"""Peak memory and time, measured the same way for `summary`, the demo and the benchmarks."""

import dataclasses
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import profiling

Step = Callable[[], object]
Times = dict[str, list[float]]


def peak_memory(step: Step, device: torch.device) -> int:
    """The most bytes that PyTorch's allocator holds during `step`, beyond those it held before."""
    gc.collect()
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        step()
        return backend.max_memory_allocated(device) - before
    return max(held_through(_record(step), torch.device("cpu")))


def _record(step: Step) -> list[profiling.Event]:
    with profiling.allocator_profile() as profile:
        _result = step()
    return profiling.events(profile)


def held_through(record: list[profiling.Event], device: torch.device) -> list[int]:
    """The bytes that the device holds beyond those at the start: before each event, and after the last."""
    start = next((e.total - e.size for e in record if e.device == device and e.total is not None), 0)
    held = [0]
    for event in record:
        size, total = (event.size, event.total) if event.device == device else (0, None)
        held.append(held[-1] + size if total is None else total - start)
    return held


def held_by(model: torch.nn.Module) -> int:
    """The bytes that a budget counts before the model's step begins."""
    weights = list(model.parameters())
    if weights[0].is_cuda:
        return torch.cuda.memory_allocated(weights[0].device)
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return sum(tensor.nbytes for tensor in (*weights, *gradients, *model.buffers()))


def allocations(step: Step) -> list[int]:
    """The signed size of each CPU allocation and release during `step`, whose result is still alive at the end."""
    return [event.size for event in _record(step) if event.device is not None]


def seconds(step: Step, device: torch.device, calls: int = 1) -> float:
    """The mean time of `calls` calls in a row."""
    backend = torch.get_device_module(device)
    backend.synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    backend.synchronize(device)
    return (time.perf_counter() - start) / calls


def race(
    steps: Mapping[str, Step],
    device: torch.device,
    rounds: int,
    undecided: Callable[[Times], Sequence[str]] = lambda times: (),
    min_seconds: float = 0.02,
) -> Times:
    """Each step's time in each round. The steps take turns, so that a change in the machine's load hits all.

    After that many rounds, those that `undecided` names go on.
    """
    trial = {name: seconds(step, device) for name, step in steps.items()}
    calls = {name: max(1, round(min_seconds / trial[name])) for name in steps}
    done = int(min(trial.values()) > 1)  # a trial of over a second is as good as a round
    times = {name: [trial[name]] * done for name in steps}
    for index in itertools.count(done):
        if not (names := list(steps) if index < rounds else undecided(times)):
            break
        for name in names[:: 1 if index % 2 else -1]:
            times[name].append(seconds(steps[name], device, calls[name]))
    return times


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def differentiable(output: Any) -> list[Tensor]:
    """What a training step would start backward from: the "loss" that a model returns, or else every output."""
    has_loss = isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor)
    return [tensor for tensor in tensors_in(output["loss"] if has_loss else output) if tensor.requires_grad]


def training_step(model: Callable[..., Any], *inputs: Any) -> Step:
    """Forward and backward, with the mean square of every output as the loss. Gradients accumulate."""

    def step() -> None:
        losses = [out.square().mean() for out in differentiable(model(*inputs))]
        if losses:
            sum(losses[1:], losses[0]).backward()

    return step
