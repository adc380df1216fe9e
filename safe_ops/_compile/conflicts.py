"""Finds the line of a traced graph that overwrites a saved tensor, by running the graph on fake tensors."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .. import _torch
from .._torch import compiler

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))


class _Search(fx.Interpreter):
    """It runs to the end whatever happens, since later nodes close what earlier ones opened, such as autocast."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.found: fx.Node | None = None
        self._seen: set[object] = {None}
        self._saved: list[tuple[Tensor, int]] = []

    def run_node(self, node: fx.Node) -> Any:
        try:
            result = super().run_node(node)
            if not self.found:
                self._check(node, result)
        except Exception:
            self.found, result = self.found or node, None
        return result

    def _check(self, node: fx.Node, result: Any) -> None:
        if any(_torch.version(tensor) != version for tensor, version in self._saved):
            self.found = node
            return
        results = result if isinstance(result, tuple | list) else [result]
        pending = [each.grad_fn for each in results if isinstance(each, Tensor)]
        while pending:
            if (step := pending.pop()) not in self._seen and step is not None:
                self._seen.add(step)
                self._saved += [(tensor, _torch.version(tensor)) for tensor in compiler.saved_by(step)]
                pending += [earlier for earlier, _ in step.next_functions]


def place_of(node: fx.Node) -> tuple[str, int] | None:
    """The innermost of the user's lines that led to a node."""
    frames = [(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")]
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return (own or frames)[-1] if frames else None


def find_write(graph: fx.GraphModule) -> tuple[str, int]:
    """Where the search fails, as it does for a write inside a checkpoint, this is the line at which it did."""
    search = _Search(graph)
    with contextlib.suppress(Exception), compiler.fake_inputs(graph) as inputs:
        search.run(*inputs)
    places = map(place_of, [*filter(None, [search.found]), *graph.graph.nodes])
    return next(filter(None, places), ("<unknown>", 0))
