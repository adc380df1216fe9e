"""Hearing of each backward pass, for `explain` and `memory`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from . import never_compile, patches
from .features import lookup

Surround = Callable[[Sequence[Any], bool], contextlib.AbstractContextManager[None]]

_stock_run = getattr(*patches.RUN_BACKWARD)
ENGINE = lookup("torch.autograd:_engine_run_backward.__code__")
_surrounds: list[Surround] = []


def _run(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    creates_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
    with contextlib.ExitStack() as stack:
        for surround in list(_surrounds):
            stack.enter_context(surround(roots, creates_graph))
        return _stock_run(roots, *args, **kwargs)


never_compile(_run, nor_callees=True)
_shims = patches.Shims({patches.RUN_BACKWARD: _run})


@contextlib.contextmanager
def surrounded(surround: Surround) -> Iterator[None]:
    """Each backward pass of any thread runs inside `surround(its roots, its create_graph)` meanwhile."""
    _surrounds.append(surround)
    try:
        _shims.hold(surround)
        yield
    finally:
        _surrounds.remove(surround)
        _shims.drop(surround)


def nodes_behind(roots: Sequence[Any]) -> set[Any]:
    """A root is a tensor or a gradient edge."""
    pending, found = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found
