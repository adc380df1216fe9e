"""`memory()`: what a training step holds, where, and why.

The `recorder` runs the profiler round the step, and writes what else it learns into the same record as `events`. The
`timeline` follows each allocation through them. The `forecast` runs the model again at each level of `recompute`. All
of it ends in a `report`, which `display` shows.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from ..._torch import is_on
from .recorder import Recorder
from .report import MemoryReport


@contextlib.contextmanager
def memory(
    *, device: torch.device | str | None = None, batch: int | None = None, predict: bool = True, quiet: bool = False
) -> Iterator[MemoryReport]:
    """Measures the training step in a block, on stock PyTorch or with safe_ops, and changes nothing in it.

    The report is filled in when the block ends, and then printed to stderr unless `quiet`. `device` is by default the
    accelerator that is used most, or else the CPU. `batch` is by default the first size of the model's first input.
    With `predict`, copies of the model run again afterwards, to tell what each level of `recompute` would give.
    """
    report, recorder = MemoryReport(), Recorder(device, batch, predict)
    if not is_on("memory"):
        yield report
        return
    with recorder.running():
        yield report
    report._fill(recorder)
    if not quiet:
        print(report, file=sys.stderr)
