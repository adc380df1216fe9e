"""`memory()`: what a training step holds, where, and why.

The `recorder` runs the profiler round the step, and writes what else it learns into the same record as `events`. The
`timeline` follows each allocation through them. The `forecast` runs the model again at each level of `recompute`. All
of it ends in a `report`, in words from `blame` and `verdict`, which `display` shows. The command runs each `trial` of a
script in a new process.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from ..._sizes import size_in_bytes
from ..._torch import is_on
from .recorder import Recorder
from .report import MemoryReport


@contextlib.contextmanager
def memory(
    *,
    device: torch.device | str | None = None,
    batch: int | None = None,
    capacity: float | str | None = None,
    predict: bool = True,
    quiet: bool = False,
) -> Iterator[MemoryReport]:
    """Measures the training step in a block, on stock PyTorch or with safe_ops, and changes nothing in it.

    The report is filled in when the block ends or runs out of memory, and then printed to stderr unless `quiet`. Its
    advice is on fitting in `capacity`, such as "24GiB", by default the device's memory. `device` is by default the
    accelerator that is used most, or else the CPU. `batch` is by default the first size of the model's first input.
    With `predict`, copies of the model run again afterwards, to tell what each level of `recompute` would give.
    """
    report, recorder = MemoryReport(), Recorder(device, batch, predict)
    report.capacity = None if capacity is None else size_in_bytes(capacity)
    if not is_on("memory"):
        yield report
        return
    try:
        with recorder.running():
            yield report
    finally:
        if recorder.has_result:
            report._fill(recorder)
            if not quiet:
                print(report, file=sys.stderr)
