"""The edit that would end a conflict."""

import re

import torch
from torch import Tensor

from .. import _torch
from .report import Kind
from .saved import STATISTICS, Saved, Write

_PATCH = "Or leave the code as it is, and call safe_ops.patch() first."
GENERAL = "Write that line out of place, or give it a clone() of the tensor."
NO_INFERENCE = (
    "Run the code that made it under torch.no_grad() in place of inference_mode() (in Lightning, "
    "Trainer(inference_mode=False)), or use a clone() of it that is made outside that mode."
)
OWN_GRADIENT = (
    "A backward function or a hook must not write to the gradient that it is given. Compute the result out of place, "
    "or clone() the gradient first. A fused layer may have an option for this, such as in_place=False."
)
_AUGMENTED = re.compile(r"([\w.]+)\s*(\*\*|//|[-+*/%&|^])=\s*([^#;]+?)\s*(#.*)?")
_INDEXED = re.compile(r"([\w.]+)\[.*\]\s*(\*\*|//|[-+*/%&|^])?=[^=].*")
_ASSIGNMENTS = ("copy_", "fill_", "zero_", "index_put_", "__setitem__")
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "pow": "**",
    "floor_divide": "//",
    "remainder": "%",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}


def for_saved(saved: Saved, write: Write | None, kind: Kind, under_hooks: bool, patchable: bool) -> str:
    if write is None:
        return (
            "Something else wrote to its memory: NumPy, an extension, a collective, another thread, or an assignment "
            "to `.data`. Give the saving op a clone(), or make that write after backward()."
        )
    if saved.parameter or write.origin.in_optimizer or (saved.live.requires_grad and saved.live.is_leaf):
        return _for_parameter(saved, write)
    if write.argument in STATISTICS:
        return (
            "A BatchNorm call in training mode updated these running statistics. Call backward() before it, or use "
            "safe_ops.nn's BatchNorm or safe_ops.patch(), which keep the statistics of the forward pass."
        )
    if kind == "version":
        return out_of_place(write, patchable)
    if under_hooks and saved.is_outdated():
        return f"Checkpointing and other saved-tensor hooks turn PyTorch's check off. {_edit(write)}"
    return (
        "The write bumps no version, as one through `.data` does not. Unless backward is meant to see the new "
        "values, write to a clone(), or after backward()."
    )


def out_of_place(write: Write, or_patch: bool = False) -> str:
    return f"{_edit(write)} {_PATCH}" if or_patch else _edit(write)


def for_leaf(write: Write, tensor: Tensor | None) -> str:
    update = "the write under `with torch.no_grad():`."
    if tensor is not None and isinstance(_torch.root(tensor), torch.nn.Parameter):
        return f"If it sets or updates the parameter, put {update} If it is part of the forward pass: {_edit(write)}"
    return f"{_edit(write)} But if the leaf itself is to be updated, put {update}"


def for_expanded(write: Write, tensor: Tensor | None) -> str:
    if write.origin.in_backward:
        return OWN_GRADIENT
    return "Put .clone() after the call that made it, so that each element has memory of its own."


def for_transform(write: Write, tensor: Tensor | None) -> str:
    if getattr(write.origin.innermost_module(), "track_running_stats", False):
        return (
            "The norm updates its running statistics. Make it with track_running_stats=False, or call "
            "torch.func.replace_all_batch_norm_modules_(model) or model.eval() first."
        )
    return (
        f"{_edit(write)} Under vmap, make a tensor that is to be filled with new_zeros() or zeros_like() of an input. "
        "State that must change goes in as an argument, as with torch.func.functional_call."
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


def _edit(write: Write) -> str:
    site = write.origin.site(write.op)
    if write.origin.in_inplace_module:
        return f"Set inplace=False on {site.module}."
    if re.search(r"inplace\s*=\s*True", site.source):
        return "Pass inplace=False."
    if write.out:
        return "Drop out=, and use the tensor that the call returns."
    functional = write.op.removesuffix("_")
    if f"{write.op}(" in site.source:
        if write.op not in _ASSIGNMENTS and hasattr(torch.Tensor, functional):
            return f"Call {functional}() in place of {write.op}(), and use its result."
    elif (match := _AUGMENTED.fullmatch(site.source)) and match[2] == _OPERATORS.get(functional):
        name, operator, operand = match.group(1, 2, 3)
        operand = operand if re.fullmatch(r"[\w.]+(\([^()]*\))?", operand) else f"({operand})"
        whole = operand.count("(") == operand.count(")")  # otherwise the statement goes on to another line
        return f"Write `{name} = {name} {operator} {operand if whole else '(...)'}`."
    elif (match := _INDEXED.fullmatch(site.source)) and (write.op in _ASSIGNMENTS or functional in _OPERATORS):
        return f"Put `{match[1]} = {match[1]}.clone()` before the assignment."
    return "Bind the new values to a new tensor in place of overwriting this one, or give the saving op a clone()."
