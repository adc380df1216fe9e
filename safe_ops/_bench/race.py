"""What op and model benchmarks share: their results, the check before timing, and the allocator's state."""

import ctypes
import importlib.util
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _measure

OURS, STOCK = "safe_ops", "stock"
PEERS = ("out-of-place", "compile", "checkpoint", "inplace-abn")


@dataclass
class Result:
    """One contender in one race."""

    case: str
    contender: str
    seconds: float  # the median round
    spread: float  # the interquartile range, as a share of the median
    speedup: float  # the median over rounds of stock's time divided by this one's
    gb_per_second: float | None = None  # the bytes that the fused op must move, whoever runs it
    copies: float | None = None  # the time, in plain copies of the input
    peak_bytes: int | None = None
    allocator: str = "warm"


def installed(peers: Sequence[str]) -> list[str]:
    return [peer for peer in peers if peer != "inplace-abn" or importlib.util.find_spec("inplace_abn")]


def timed(case: str, steps: Mapping[str, _measure.Step], device: torch.device, rounds: int) -> list[Result]:
    times = _measure.race(steps, device, rounds)
    results = []
    for name, own in times.items():
        low, median, high = statistics.quantiles(own, n=4, method="inclusive")
        speedup = statistics.median(stock / mine for stock, mine in zip(times[STOCK], own, strict=True))
        results.append(Result(case, name, median, (high - low) / median, speedup))
    return results


def check(case: str, outputs: Mapping[str, Sequence[Tensor]], reference: Sequence[Tensor]) -> None:
    """Raises if a contender is much further from a higher-precision reference than stock is."""

    def errors(tensors: Sequence[Tensor]) -> list[float]:
        pairs = zip(tensors, reference, strict=True)
        return [float((got.detach() - want).norm() / want.norm().clamp_min(1e-30)) for got, want in pairs]

    reference = [tensor.detach() for tensor in reference]
    allowed = [4 * error + 2e-3 for error in errors(outputs[STOCK])]
    for name, tensors in outputs.items():
        for error, limit in zip(errors(tensors), allowed, strict=True):
            if not error <= limit:
                raise RuntimeError(
                    f"{name} is wrong on {case}: relative error {error:.2g}, at most {limit:.2g} allowed"
                )


def warm_allocator() -> bool:
    """Makes glibc reuse freed memory, for the rest of the process. Says whether it could.

    By default it maps fresh pages for each large tensor, and their faults cost several times the kernel. This is
    the same as MALLOC_MMAP_MAX_=0 with a high MALLOC_TRIM_THRESHOLD_.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    trim_threshold, mmap_max = -1, -4
    return bool(mallopt and mallopt(mmap_max, 0) and mallopt(trim_threshold, -1))
