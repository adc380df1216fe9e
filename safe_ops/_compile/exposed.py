"""Keeps a compiled backward pass from reading more of the user's memory than stock's would.

The user can reach a graph's inputs and outputs, and may write to them between the two passes, in ways that nothing
hears of. Stock's backward is harmed only if it reads what was written. Where ours would read more, it gets a copy.
"""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

# The views that show every element of their base.
_WHOLE_VIEWS = {"alias", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze", "view"}
_WHOLE_VIEWS = {f"aten::{name}" for name in (*_WHOLE_VIEWS, "reshape", "_unsafe_view")}


def name_of(node: fx.Node) -> str:
    """The operator's, without its overload."""
    return node.target.name().partition(".")[0] if hasattr(node.target, "name") else ""


def _base(node: fx.Node) -> fx.Node | None:
    """What a node is a view of."""
    if node.target is operator.getitem:
        views = node.all_input_nodes[0]
        return views if _base(views) else None
    is_view = getattr(node.target, "is_view", False) or name_of(node) in _WHOLE_VIEWS
    return node.all_input_nodes[0] if is_view else None


def lineage(node: fx.Node) -> list[fx.Node]:
    """The node, its base, and so on to the one that owns the memory."""
    found = [node]
    while base := _base(found[-1]):
        found.append(base)
    return found


def _operands_read(node: fx.Node) -> list[fx.Node]:
    """Those whose values matter, and not only their shapes."""
    name = name_of(node)
    if _base(node) or name.endswith("_like") or name.startswith(("aten::sym_", "aten::new_")):
        return []
    if name == "aten::convolution_backward":
        arguments: Any = node.args
        gradient, input, weight, *_, (for_input, for_weight, _) = arguments
        return [gradient, *[weight] * for_input, *[input] * for_weight]
    return node.all_input_nodes


class Backward:
    """The backward pass that follows from a choice of what to save."""

    def __init__(self, needed: Iterable[fx.Node], saved: list[fx.Node]) -> None:
        self.saved = saved
        self.nodes: set[fx.Node] = set()
        self._held: set[fx.Node] = set()
        pending, given = [node for node in needed if node.op != "output"], set(saved)
        while pending:
            if (node := pending.pop()) in given:
                self._held.add(lineage(node)[-1])
            elif node not in self.nodes:
                self.nodes.add(node)
                pending += node.all_input_nodes
        self.operands = {operand for node in self.nodes for operand in _operands_read(node)}
        self._read = {
            next(each for each in lineage(node) if name_of(each) not in _WHOLE_VIEWS) for node in self.operands
        }

    def holds(self, node: fx.Node) -> bool:
        """Whether an ordinary write to the node's memory makes this pass raise."""
        return lineage(node)[-1] in self._held

    def reads(self, node: fx.Node) -> bool:
        """Whether this pass is known to read all of the node's memory."""
        return not self._read.isdisjoint(lineage(node))


def with_copies(graph: fx.Graph, ours: Backward, stock: Backward) -> list[fx.Node]:
    """What `ours` saves, with copies in place of the exposed memory that `stock` leaves alone. It edits the graph."""
    results = graph.output_node().all_input_nodes
    exposed = {lineage(node)[-1] for node in results if node not in ours.nodes}
    exposed.update(graph.find_nodes(op="placeholder"))
    read_anew = {each for node in ours.operands if not stock.reads(node) for each in lineage(node)}
    saved = list(ours.saved)  # the partitioner drops those that are left with no reader
    for node in ours.saved:
        is_exposed = isinstance(node.meta.get("val"), Tensor) and lineage(node)[-1] in exposed
        if is_exposed and (node in read_anew or not stock.holds(node)):
            saved += _copy(node, ours.nodes)
    return saved


def _copy(node: fx.Node, backward: set[fx.Node]) -> Iterator[fx.Node]:
    """Has the node's readers in backward read a copy. Yields the copies that this takes."""
    place = node.next
    while place.op == "placeholder":
        place = place.next
    with node.graph.inserting_before(place):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    copy.meta["val"] = node.meta["val"].clone()
    yield copy
    yield from _redirect(node, copy, backward)


def _redirect(node: fx.Node, twin: fx.Node, backward: set[fx.Node]) -> Iterator[fx.Node]:
    for user in [user for user in node.users if user in backward]:
        if name_of(user) == "aten::as_strided":  # it depends on how its base lies in memory, which a copy does not keep
            yield from _copy(user, backward)
        elif _base(user) is node:  # the view itself stays, since forward may return it
            with node.graph.inserting_after(user):
                view = node.graph.node_copy(user, lambda operand: twin if operand is node else operand)
            yield from _redirect(user, view, backward)
        else:
            user.replace_input_with(node, twin)
