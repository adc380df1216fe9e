"""Who made a block of memory, and why it is still there, in words."""

import dataclasses

from ..._explain.ledger import op_of_node
from ..._explain.report import Site
from .recorder import Recorder
from .timeline import Block, Timeline

_REASONS = {
    "it has no recipe": "the output of {op} is not rebuilt at this level",
    "its ingredients are no smaller": "rebuilding it would need as many bytes kept",
    "an ingredient is gone": "what it was made from has been freed or overwritten",
    "an ingredient may change unseen": "it was made from memory that another library may write",
}

_UNNAMED = {
    "input": "the model's inputs",
    "optimizer": "the optimizer's temporaries",
    "unseen": "workspaces, the allocator's rounding, and what other threads made",
    "earlier": "tensors from before the step, such as a dataset",
}
_TEMPORARIES = {
    "earlier": "held since before the step, from",
    "between": "made outside both passes, by",
    "forward": "temporaries of",
    "backward": "made by",
}


@dataclasses.dataclass(frozen=True)
class Kept:
    """The memory of one tensor that the forward pass left behind."""

    bytes: int
    made_by: str
    op: str  # the one for whose gradient it stayed longest, or if backward did not free it, its maker
    module: str | None  # in which that ran
    file: str | None
    line: int | None
    source: str
    why: str


def _maker(block: Block) -> str:
    assert block.maker
    name = block.maker.name
    return f"the gradient of {op_of_node(name)}" if block.made_in == "backward" else name.rpartition("::")[2]


def _site(recorder: Recorder, sequence: int, op: str) -> Site:
    origin = recorder.origins.get(sequence)
    return origin.site(op) if origin else Site(op, None, None, "", None)


def kept(block: Block, recorder: Recorder) -> Kept:
    assert block.maker
    made_by = _maker(block)
    op = op_of_node(block.needed_by.name) if block.needed_by else made_by
    if block.needed_by or block.reason:
        reason = _REASONS.get(block.reason, block.reason).format(op=made_by)
        why = f"the gradient of {op} needs it" if block.needed_by else "backward needs it"
        why += f", and {reason}" if reason else ""
    elif recorder.failure:
        why = "the forward pass left it"
    else:
        why = "backward did not free it: the program holds it, or a later backward pass needs it"
    # The nodes that a backward pass records have no line of their own.
    node = block.maker if block.made_in == "backward" else block.needed_by or block.maker
    site = _site(recorder, node.sequence, op)
    return Kept(block.size, made_by, op, site.module, site.file, site.line, site.source, why)


def other(block: Block, recorder: Recorder, timeline: Timeline) -> str:
    """For a block that is no weight, gradient, optimizer's state or saved tensor."""
    if block.maker is None or block.made_in not in _TEMPORARIES:
        return _UNNAMED.get(block.made_in, "temporaries of no operator")
    words = f"{_TEMPORARIES[block.made_in]} {_maker(block)}"
    if block.made_in != "backward" and block.maker not in timeline.recorded:  # its number is that of a later node
        return words
    site = _site(recorder, block.maker.sequence, "")
    return f"{words}, at {site.file}:{site.line}" if site.file else words
