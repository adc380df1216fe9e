"""Measuring a converted model against stock PyTorch, on copies."""

import copy
import itertools
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from .._convert import revert
from .._guard import unpatched
from .._native.loader import extension, native
from . import measure


def compare(model: torch.nn.Module, inputs: tuple[Any, ...]) -> Iterator[str]:
    device = next(itertools.chain(measure.tensors_in(inputs), model.parameters()), torch.empty(0)).device
    steps = {}
    for name, variant in (("stock", revert(copy_of(model))), ("converted", copy_of(model))):
        steps[name] = measure.training_step(lambda variant=variant: variant(*_fresh(inputs)))
    peaks = {}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad(), unpatched():
        for name, step in list(steps.items()):
            try:
                step()  # allocates the gradients
            except RuntimeError as error:
                if name != "stock":
                    raise
                yield f"Stock PyTorch fails on this model: {str(error).splitlines()[0][:120]}"
                del steps[name]
            else:
                before = _recipe_counts()
                peaks[name] = measure.peak_memory(step, device)
                recipes = _recipe_counts() - before
        times = {name: statistics.median(times) for name, times in measure.race(steps, device, rounds=3).items()}
    yield f"One step on {device} (kernels: {native.backend_name(device) or 'none'}):"
    for name in steps:
        line = f"  {name:10} peak memory {peaks[name] / 2**20:9.1f} MiB   step time {times[name] * 1e3:9.1f} ms"
        if name != "stock" and peaks.get("stock"):
            line += f"   ({peaks[name] / peaks['stock']:.2f}x memory, {times[name] / times['stock']:.2f}x time)"
        yield line
    yield f"Recipes in that step: {recipes['made']} made, {recipes['used']} saved in place of a tensor."
    for event, count in recipes.most_common():
        if event.startswith("kept"):
            yield f"  {count:4} x {event}"


def _recipe_counts() -> Counter[str]:
    return Counter(extension.recipe_counts() if extension else {})


def copy_of(model: torch.nn.Module) -> torch.nn.Module:
    """`deepcopy` alone refuses lazy buffers, and the computed weights that `weight_norm` and pruning leave."""
    values = (value for module in model.modules() for value in vars(module).values())
    ready = {id(t): t.detach().clone() for t in values if isinstance(t, torch.Tensor) and not t.is_leaf}
    lazy: Any = torch.nn.UninitializedBuffer
    ready |= {id(t): lazy(device=t.device, dtype=t.dtype) for t in model.buffers() if isinstance(t, lazy)}
    return copy.deepcopy(model, ready)


def _fresh(value: Any) -> Any:
    """A copy of the example for one step, which may overwrite it."""
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_(value.requires_grad).clone()
    if type(value) in (list, tuple):
        return type(value)(map(_fresh, value))
    return {key: _fresh(item) for key, item in value.items()} if type(value) is dict else value
