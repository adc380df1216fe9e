"""Hooks on a view. A write to the view gives it a new history, in which they have no part."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._torch import explain as private
from . import advice
from .ledger import Ledger
from .origin import Origin
from .saved import Write

_NOTE = "safe_ops: hooked by"  # in a node's metadata
_CAUSE = "is a view, and was overwritten after {}. Stock PyTorch drops the hook, {}."


def note_hook(tensor: Tensor, hook: Callable[..., Any]) -> None:
    if _torch.root(tensor) is not tensor and (node := private.grad_fn(tensor)) is not None:
        sharded = str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
        node.metadata.setdefault(_NOTE, (Origin(), sharded, private.hooks_of(tensor)))


def check_write(tensor: Tensor, write: Write, ledger: Ledger) -> Callable[[], None] | None:
    """Call before a write in grad mode. If it drops a hook, this gives what to call when backward passes through it."""
    base = _torch.root(tensor)
    node, end = private.grad_fn(tensor), private.grad_fn(base)
    while base is not tensor and node is not None and node is not end:
        origin, sharded, hooks = node.metadata.get(_NOTE, (None, False, None))
        if hooks:
            if sharded:
                cause = _CAUSE.format("FSDP hooked it", "so the layer's weights are not gathered for backward")
            else:
                cause = _CAUSE.format("a hook was put on it", "which then misses this gradient")
            site, fix = origin.site("FSDP" if sharded else "register_hook"), advice.out_of_place(write)
            likeness = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return functools.partial(ledger.add, "dropped_hook", likeness, site, write, cause, fix, origin.identity())
        node = node.next_functions[0][0] if node.next_functions else None
    return None
