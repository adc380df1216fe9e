"""The harness of every benchmark: the check before timing, the rounds, their results and the allocator's state."""

import contextlib
import ctypes
import importlib.util
import itertools
import math
import statistics
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import measure

OURS, BUDGETED, STOCK, CHECKPOINT = "safe_ops", "safe_ops with a budget", "stock", "checkpoint"
PEERS = ("out-of-place", "compile", "budget", CHECKPOINT, "inplace-abn")
MARGIN = 0.015  # either way, so that a ratio is good to 3%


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
    compile_seconds: float | None = None  # the first step of a compiled model, less an ordinary one
    margin: float | None = None  # of the speedup: see `margin_of`
    rounds: int = 0
    farthest: float = 0  # how far the time's ratio to stock's was from its median, in the round where that was most
    resting_bytes: int | None = None  # the part of the peak that is held between steps, where the peak includes that
    budget_bytes: int | None = None  # what the peak was meant to stay within

    @property
    def library(self) -> str:
        """The contender, less its settings."""
        return library_of(self.contender)

    @property
    def is_over_budget(self) -> bool:
        return self.budget_bytes is not None and (self.peak_bytes or 0) > self.budget_bytes


def library_of(contender: str) -> str:
    return contender.partition(",")[0]


def installed(peers: Sequence[str]) -> list[str]:
    return [peer for peer in peers if peer != "inplace-abn" or importlib.util.find_spec("inplace_abn")]


def suits_inplace_abn(dtype: torch.dtype, layout: str) -> bool:
    return dtype == torch.float32 and layout == "contiguous"


def margin_of(ratios: Sequence[float]) -> float | None:
    """How far a 95% interval reaches from their median, as a share of that. Fewer than six give none.

    It assumes nothing of their distribution: each lies below the true median as a coin falls heads.
    """
    count, ordered = len(ratios), sorted(ratios)
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = sum(chance <= 0.025 for chance in chances)
    median = statistics.median(ratios)
    return max(ordered[-rank] - median, median - ordered[rank - 1]) / median if rank else None


def timed(
    case: str,
    steps: Mapping[str, measure.Step],
    device: torch.device,
    rounds: int,
    most_rounds: int = 0,
    min_seconds: float = 0.02,
) -> list[Result]:
    """A contender goes on beside stock until its ratio is within MARGIN, or it has had `most_rounds`.

    Within a round, a step is repeated for about `min_seconds`.
    """

    def speedups(times: measure.Times, name: str) -> list[float]:
        return [stock / mine for stock, mine in zip(times[STOCK], times[name], strict=False)]

    def is_decided(times: measure.Times, name: str) -> bool:
        margin = margin_of(speedups(times, name))
        return len(times[name]) >= most_rounds or (margin is not None and margin <= MARGIN)

    def undecided(times: measure.Times) -> list[str]:
        names = [name for name in times if name == STOCK or not is_decided(times, name)]
        return names if len(names) > 1 else []

    times = measure.race(steps, device, rounds, undecided, min_seconds)
    results = []
    for name, own in times.items():
        low, median, high = statistics.quantiles(own, n=4, method="inclusive")
        ratios = speedups(times, name)
        result = Result(case, name, median, (high - low) / median, statistics.median(ratios), rounds=len(own))
        result.margin = None if name == STOCK else margin_of(ratios)
        result.farthest = max(abs(1 / ratio - 1 / result.speedup) for ratio in ratios)
        results.append(result)
    return results


class Referee:
    """Admits the contenders to one race, given stock's results and a reference of higher precision."""

    def __init__(self, case: str, stock: Sequence[Tensor], reference: Sequence[Tensor]) -> None:
        self._case = case
        self._reference = [tensor.detach() for tensor in reference]
        self._limits = [4 * error + 2e-3 for error in self._errors(stock)]

    def _errors(self, tensors: Sequence[Tensor]) -> list[float]:
        pairs = zip(tensors, self._reference, strict=True)
        return [float((got.detach() - want).norm() / want.norm().clamp_min(1e-30)) for got, want in pairs]

    def check(self, name: str, tensors: Sequence[Tensor]) -> None:
        """Raises if a contender is much further from the reference than stock is."""
        if name == "inplace-abn":  # it computes another function
            return
        for error, limit in zip(self._errors(tensors), self._limits, strict=True):
            if not error <= limit:
                raise RuntimeError(
                    f"{name} is wrong on {self._case}: relative error {error:.2g}, at most {limit:.2g} allowed"
                )

    @contextlib.contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """A peer that fails in this block is left out with a warning. Any other failure ends the race."""
        try:
            yield
        except Exception as error:
            if library_of(name) not in PEERS:
                raise
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"{name} is left out of {self._case}: {type(error).__name__}: {reason}", stacklevel=1)


def warm_allocator() -> bool:
    """Makes glibc reuse freed memory, for the rest of the process. Says whether it could.

    By default it maps fresh pages for each large tensor, and their faults cost several times the kernel. This is
    the same as MALLOC_MMAP_MAX_=0 with a high MALLOC_TRIM_THRESHOLD_.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    trim_threshold, mmap_max = -1, -4
    return bool(mallopt and mallopt(mmap_max, 0) and mallopt(trim_threshold, -1))
