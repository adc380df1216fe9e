"""`explain()`: which line saved a tensor for backward, and which line overwrote it.

`hooks` sees each tensor as it is saved and as backward asks for it, and `writes` sees each operator that writes.
Both tell the `ledger`, which decides what is a conflict and adds it to the `report` with some `advice`.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from . import hooks
from .ledger import Ledger
from .report import Report
from .writes import WriteMode


@contextlib.contextmanager
def explain(*, quiet: bool = False) -> Iterator[Report]:
    """Finds every in-place conflict in a block, which should hold both the forward and the backward pass.

    The block runs as on stock PyTorch, eagerly and slowly, but goes on where stock would raise. The result is a
    sequence of the conflicts, repeats merged. It is printed to stderr when the block ends, unless `quiet`.
    """
    ledger = Ledger()
    try:
        with torch.compiler.set_stance("force_eager"), hooks.installed(ledger), WriteMode(ledger):
            yield ledger.report
    finally:
        if not quiet:
            print(ledger.report, file=sys.stderr)
