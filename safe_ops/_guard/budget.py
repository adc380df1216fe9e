"""A memory budget as the user gives it. csrc/recompute/room.cpp keeps it, and calls the last three functions here."""

import contextlib
import numbers
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

from .._native.loader import extension
from .._sizes import size, size_in_bytes
from .._torch import is_on

Size = int | float | str

# "auto" leaves this share free, for the pieces into which an allocator's memory falls and for other libraries.
_MARGIN = {"cuda": 0.06, "cpu": 0.15}

# Each version of control groups has a limit, a usage, and a count of the cached files in that which can be given up.
_CGROUPS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def bytes_of(budget: object) -> int | None:
    """None stands for "auto"."""
    problem = f'budget must be a size such as "22GiB", a number of bytes, or "auto", but got {budget!r}'
    if isinstance(budget, bool) or not isinstance(budget, str | numbers.Real):
        raise TypeError(problem)
    if budget == "auto":
        return None
    with contextlib.suppress(ValueError):
        count = size_in_bytes(str(budget))
        if count >= 1024 or str(budget).isdigit():  # 0.5 and 22.0 were not meant as bytes
            return min(count, 2**62)
    raise ValueError(problem)


class Budget:
    """That of one call of `convert` or `patch`. Pickles of converted models call this: its argument must stay."""

    def __init__(self, count: int | None) -> None:
        self.bytes = count
        self._native = extension.Budget(count) if extension else None
        if extension and not is_on("deferral"):
            extension.set_deferring(False)
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def include(self, model: torch.nn.Module) -> None:
        """On the CPU, a converted model's tensors count even if they are older than the budget."""
        if self._native and model not in self._models:
            self._models.add(model)
            weights = [weight for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight)]
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            self._native.include([*weights, *gradients, *model.buffers()])

    def impose(self) -> None:
        if self._native:
            self._native.impose()

    def __str__(self) -> str:
        return '"auto"' if self.bytes is None else size(self.bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self.bytes,)


Budget.__module__ = "safe_ops._forward"


def _numbers_in(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def _free_on_cpu(root: Path = Path("/")) -> int:
    """The least that is left of the machine's memory, of `ulimit -v`, and in each control group of this process."""
    import resource  # Windows has none, and the package must still load there

    free = [_numbers_in(root / "proc/meminfo")["MemAvailable:"] * 1024]
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(addresses - int((root / "proc/self/statm").read_text().split()[0]) * resource.getpagesize())
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        limit, usage, cached = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (own, *own.parents)):
            if (folder / limit).exists() and (most := (folder / limit).read_text().strip()) != "max":
                used = int((folder / usage).read_text()) - _numbers_in(folder / "memory.stat").get(cached, 0)
                free.append(int(most) - used)
    return max(min(free), 0)


def allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device)


def available(device: torch.device, used: int) -> int:
    if device.type == "cpu":
        return used + int(_free_on_cpu() * (1 - _MARGIN["cpu"]))
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed) * (1 - _MARGIN["cuda"]))


def warn_of_overshoot(device: torch.device, limit: int, peak: int, saved: int, requested: int) -> None:
    warnings.warn(
        f"safe_ops: the budget of {size(limit)} on {device} cannot be met. The least that this step reached is "
        f"{size(peak)}, and training goes on at that. Of it, {size(saved)} is kept for backward, {size(requested)} is "
        f"the tensor that was being made, and {size(max(peak - saved - requested, 0))} is weights, gradients, the "
        "optimizer's state and other tensors in use. safe_ops.memory() tells more.",
        RuntimeWarning,
        stacklevel=2,
    )
