"""`explain()`: the lines behind an in-place error.

`hooks` sees each tensor as it is saved and as backward asks for it, and `writes` sees each operator that writes.
Both tell the `ledger`, which decides what is a conflict and adds it to the `report` with some `advice`. `calls` keeps
the `history` of tensors, from which `refusals` explains the errors that PyTorch raises on the spot. `gradients` and
`compiled` look after backward's own writes and `torch.compile`.

For advice as code, `tracing` ties each save and write to the program's `syntax` and `namespaces`, and `fixes` chooses
among the `edits`.
"""

import contextlib
import sys
from collections.abc import Iterator

from .._torch import is_on
from . import compiled, gradients, hooks, refusals
from .calls import CallMode
from .ledger import Ledger
from .report import Report
from .writes import WriteMode


@contextlib.contextmanager
def explain(*, quiet: bool = False) -> Iterator[Report]:
    """Finds every in-place conflict in a block, which should hold both the forward and the backward pass.

    The block runs as on stock PyTorch, eagerly and slowly, but goes on past an overwritten saved tensor. An error
    that leaves no way on is reported, and raised. The result is a sequence of the conflicts, repeats merged. It is
    printed to stderr when the block ends, unless `quiet`.
    """
    if not is_on("explain"):
        yield Report()
        return
    ledger = Ledger()
    calls = CallMode(ledger)
    try:
        with (
            compiled.examined(),
            WriteMode(ledger),  # before the hooks, so that `patch` routes nothing under them
            hooks.installed(ledger),
            gradients.watched(ledger, calls),
            calls,
        ):
            yield ledger.report
    except BaseException as error:
        refusals.account_for(error, ledger)
        raise
    finally:
        ledger.settle_fixes()
        if not quiet:
            print(ledger.report, file=sys.stderr)
