"""What to say when backward needs a parameter that has been overwritten, or has been copied for nothing."""

import linecache
import os
import warnings
from typing import Literal, get_args

from .._native.loader import native
from .._torch import frames

Policy = Literal["warn", "raise", "allow"]

_FSDP = os.path.join(frames.TORCH, "distributed", "fsdp", "")
_UNREAD = (
    "safe_ops copied parameters before they were overwritten{where}, because a graph that had saved them was still "
    "alive, but no backward pass read the copies. To save that memory and time, run any forward pass whose output "
    "needs no gradient, such as a target network's, under torch.no_grad(), or detach or delete its output before "
    "the write. parameters='allow' silences this warning."
)
_reported: set[str] = set()
_reported_unread: set[str] = set()


class OverwrittenParameterWarning(UserWarning):
    """A parameter was changed in place between a forward pass and the backward pass that needs it."""


def check_policy(policy: Policy | None) -> None:
    if policy is not None and policy not in get_args(Policy):
        raise ValueError(f"parameters must be 'warn', 'raise' or 'allow', but got {policy!r}")


def report(policy: Policy, place: str, was_read: bool) -> None:
    if policy == "allow" or (policy == "warn" and place in _reported):
        return
    file, _, number = place.rpartition(":")
    line = int(number or 0)
    source = linecache.getline(file, line).strip()
    where = f" at {place}" + (f" (`{source}`)" if source else "") if place else ""
    if not was_read:
        if place not in _reported_unread:
            _reported_unread.add(place)
            warnings.warn_explicit(_UNREAD.format(where=where), UserWarning, file or "<unknown>", line)
        return
    cause = f"A parameter needed for gradient computation has been modified by an inplace operation{where}"
    fix = (
        "This often hides a bug. Usually, either backward() should come before optimizer.step(), or a tensor "
        "carried over from an earlier step (a hidden state, a generator's output) needs detach()."
    )
    if policy == "raise":
        raise RuntimeError(f"{cause}. {fix}")
    message = (
        f"{cause}, so the gradient is that of the weights as they were in the forward pass. {fix} "
        "If it is intended, pass parameters='allow'."
    )
    warnings.warn_explicit(message, OverwrittenParameterWarning, file or "<unknown>", line)
    _reported.add(place)


def _locate_write() -> str | None:
    # FSDP frees and refills its parameters to save memory, which a copy would undo.
    if any(frame.f_code.co_filename.startswith(_FSDP) for frame in frames.stack()):
        return None
    frame = frames.user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


native.set_write_locator(_locate_write)
