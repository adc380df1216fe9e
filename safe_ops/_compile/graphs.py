"""Stands between the compiler's tracer and its back end, for graphs of converted models and those under a scope.

It tells PyTorch's partitioner what backward may compute again, and runs a graph uncompiled if it has a conflict.
"""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch.fx import GraphModule

from .._torch import compiler, is_on, patches
from .conflicts import find_write
from .partition import recomputing

CONFLICT = "modified by an inplace operation"
_NOTE = "_safe_ops_wishes"


class Wishes(NamedTuple):
    recompute: object  # a level, or None to leave the partitioner alone
    run_guarded: Callable[..., Any]  # takes a function, and then its arguments


# `explain` sets this. It gets each graph with the function that would compile it, and gives what is to run instead.
Examiner = Callable[[GraphModule, Callable[[], Any], Wishes | None], Callable[..., Any]]
examiner: ContextVar[Examiner | None] = ContextVar("examiner", default=None)


def note(wishes: Wishes) -> None:
    """For the graph that is being traced. If several models are in it, the first one counts."""
    if is_on("compile"):
        vars(compiler.graph_being_traced()).setdefault(_NOTE, wishes)


@functools.cache
def install(in_force: Callable[[], Wishes | None]) -> None:
    """For good. Call it only once the compiler is at work, since it would be imported otherwise."""
    if not is_on("compile"):
        return
    owner, name = compiler.resolve(patches.CALL_BACKEND)
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def call_backend(traced: Any, graph: GraphModule, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        compile_graph = functools.partial(stock, traced, graph, inputs, *args, **kwargs)
        wishes = vars(traced).get(_NOTE) or in_force()
        if wishes:
            compile_graph = functools.partial(_compile, compile_graph, graph, wishes)
        examine = examiner.get()
        return examine(graph, compile_graph, wishes) if examine else compile_graph()

    setattr(owner, name, call_backend)


def _compile(compile_graph: Callable[[], Any], graph: GraphModule, wishes: Wishes) -> Any:
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught, recomputing(wishes.recompute):
            warnings.filterwarnings("always", "Error detected in ")  # autograd's own account of a conflict
            return compile_graph()
    except Exception as error:
        if CONFLICT not in str(error):
            raise
        caught.clear()
    finally:
        for each in caught:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    file, line = find_write(graph)
    message = (
        f"safe_ops: the write at {file}:{line} overwrites a tensor that backward needs, which torch.compile cannot "
        "allow. The graph that holds it runs uncompiled, and its gradients are right. To have it compiled, write that "
        "line out of place."
    )
    warnings.warn_explicit(message, UserWarning, file, line)

    def run_uncompiled(*inputs: Any) -> Any:
        return wishes.run_guarded(graph.forward, *inputs)

    return run_uncompiled
