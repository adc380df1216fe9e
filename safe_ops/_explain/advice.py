"""What would end a conflict, in words. Where an edit is sure to be right, `fixes` puts it in their place."""

import enum
import re
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .report import Kind
from .saved import STATISTICS, Saved, Write

_PATCH = "Or leave the code as it is, and call safe_ops.patch() first."
_ASSIGNMENTS = ("copy_", "fill_", "zero_", "index_put_", "__setitem__")


class Cure(enum.Flag):
    """The kinds of edit that would help."""

    TWIN = enum.auto()  # Make the write out of place.
    OTHER_TYPE = enum.auto()  # Its result is meant to have another dtype or shape than the tensor that was written.
    COPY_FIRST = enum.auto()  # Replace the tensor with a copy before the write.
    COPY_SAVED = enum.auto()  # Let the saving op have a tensor of its own.
    COPY_OPERAND = enum.auto()  # Copy what the write reads.


class Advice(NamedTuple):
    words: str
    cure: Cure = Cure(0)
    before: str = ""
    after: str = ""

    def around(self, edit: str) -> str:
        return f"{self.before} {edit} {self.after}".strip()


GENERAL = Advice("Write that line out of place, or give it a clone() of the tensor.")
NO_INFERENCE = Advice(
    "Run the code that made it under torch.no_grad() in place of inference_mode() (in Lightning, "
    "Trainer(inference_mode=False)), or use a clone() of it that is made outside that mode."
)
OWN_GRADIENT = Advice(
    "A backward function or a hook must not write to the gradient that it is given. Compute the result out of place, "
    "or clone() the gradient first. A fused layer may have an option for this, such as in_place=False."
)
GATHER_BY_INDEXING = (
    "gather saves the whole tensor at each step, so copies for it would take quadratic memory. Pick the same elements "
    "by indexing with a tensor, which saves only the indices."
)
STALE_VIEW = Advice("Take the view after the write. If it is to keep the old values, clone() it before the write.")
STALE_SPLIT = STALE_VIEW._replace(after=_PATCH)
OVERLAPPING_OPERAND = Advice("Put .clone() after the operand that is read.", Cure.COPY_OPERAND)


def for_saved(saved: Saved, write: Write | None, kind: Kind, under_hooks: bool, patchable: bool) -> Advice:
    if write is None:
        return Advice(
            "Something else wrote to its memory: NumPy, an extension, a collective, another thread, or an assignment "
            "to `.data`. Give the saving op a clone(), or make that write after backward()."
        )
    if saved.parameter or write.origin.in_optimizer or (saved.live.requires_grad and saved.live.is_leaf):
        return Advice(_for_parameter(saved, write))
    if write.argument in STATISTICS:
        return Advice(
            "A BatchNorm call in training mode updated these running statistics. Call backward() before it, or use "
            "safe_ops.nn's BatchNorm or safe_ops.patch(), which keep the statistics of the forward pass."
        )
    words = (
        "Let the saving op have a tensor of its own: give it a clone() of just the part that it reads, or, if it saved "
        "its result, go on with a clone() of that."
    )
    if _twin(write):
        words = f"{words} Or else: {_edit(write)}"
    found = Advice(words, _new_tensor(write) | Cure.COPY_SAVED)
    if kind == "version":
        return found._replace(after=_PATCH if patchable else "")
    if under_hooks and saved.is_outdated():
        return found._replace(before="Checkpointing and other saved-tensor hooks turn PyTorch's check off.")
    return found._replace(
        before="The write bumps no version, as one through `.data` does not. Unless backward is meant to see the new "
        "values, make the write after backward(), or else:"
    )


def out_of_place(write: Write, or_patch: bool = False) -> Advice:
    return Advice(_edit(write), _new_tensor(write), after=_PATCH if or_patch else "")


def only_out_of_place(write: Write, tensor: Tensor | None = None) -> Advice:
    """For a write that would fare no better on a copy."""
    words = _edit(write) if _twin(write) else "Build the new tensor out of place, as with torch.where or torch.cat."
    return Advice(words, Cure.TWIN)


def for_too_small(write: Write, tensor: Tensor | None) -> Advice:
    return only_out_of_place(write)._replace(cure=Cure.TWIN | Cure.OTHER_TYPE)


def for_leaf(write: Write, tensor: Tensor | None) -> Advice:
    update = "the write under `with torch.no_grad():`."
    if tensor is not None and isinstance(_torch.root(tensor), torch.nn.Parameter):
        return Advice(
            f"If it sets or updates the parameter, put {update} If it is part of the forward pass, leave the parameter "
            "as it is: write to a clone() of it under another name, and use that."
        )
    words = f"{_edit(write)} The leaf must keep its own name, if its gradient is wanted."
    return Advice(words, _new_tensor(write), after=f"But if the leaf itself is to be updated, put {update}")


def for_expanded(write: Write, tensor: Tensor | None) -> Advice:
    if write.origin.in_backward:
        return OWN_GRADIENT
    return Advice("Put .clone() after the call that made it, so that each element has memory of its own.")


def for_transform(write: Write, tensor: Tensor | None) -> Advice:
    if getattr(write.origin.innermost_module(), "track_running_stats", False):
        return Advice(
            "The norm updates its running statistics. Make it with track_running_stats=False, or call "
            "torch.func.replace_all_batch_norm_modules_(model) or model.eval() first."
        )
    return for_too_small(write, tensor)._replace(
        after="Under vmap, make a tensor that is to be filled with new_zeros() or zeros_like() of an input. "
        "State that must change goes in as an argument, as with torch.func.functional_call."
    )


def for_sharer(sharer: str | None) -> str:
    """Why there is no line of code."""
    return f"Take care: {sharer} shares this memory, and would not see a write to a new tensor." if sharer else ""


def for_growth(growth: float) -> str:
    return (
        f"The steps read overlapping parts of one tensor, so these copies add up to {growth:.0f} times its size. If "
        "a step needs only a few elements, pick them by indexing, which saves no values, and clone() those."
    )


def _for_parameter(saved: Saved, write: Write) -> str:
    update = "optimizer.step()" if write.origin.in_optimizer else "the update"
    if saved.reads:
        return (
            f"An earlier backward() went through this graph before {update}. If a tensor is carried from step to "
            "step (a hidden state, a running loss), detach() it and drop retain_graph=True. If two losses share the "
            f"graph, call backward() on both before {update}."
        )
    return (
        f"Call this backward() before {update}, or run the forward pass again after it. If this loss should not "
        "reach these weights, detach() the tensor that leads to them."
    )


def _new_tensor(write: Write) -> Cure:
    """A module's backward hook would wrap a copy as it did the original."""
    return Cure.TWIN if write.origin.calls_observed_module() else Cure.TWIN | Cure.COPY_FIRST


def _twin(write: Write) -> str | None:
    site, functional = write.origin.site(write.op), write.op.removesuffix("_")
    if write.origin.in_inplace_module:
        return f"Set inplace=False on {site.module}"
    if re.search(r"inplace\s*=\s*True", site.source):
        return "Pass inplace=False"
    if write.out:
        return "Drop out="
    is_to_a_slice = re.match(r"[\w.]+\[.*\]\s*[-+*/%&|^]+=", site.source)
    if write.op in _ASSIGNMENTS or not hasattr(Tensor, functional) or is_to_a_slice:
        return None
    return (
        f"Call {functional}() in place of {write.op}()" if f"{write.op}(" in site.source else "Compute it out of place"
    )


def _edit(write: Write) -> str:
    if twin := _twin(write):
        return f"{twin}, and use the result wherever the new values are needed."
    return "Write to a clone() of the tensor, made once, and use that wherever the new values are needed."
