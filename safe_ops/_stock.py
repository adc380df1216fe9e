"""The activations as stock operators, for TorchScript and `torch.compile`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from . import _compat


def activate(input: Tensor, kind: str, a: float, b: float) -> Tensor:
    if kind == "relu":
        return F.relu(input)
    if kind == "leaky_relu":
        return F.leaky_relu(input, a)
    if kind == "hardtanh":
        return F.hardtanh(input, a, b)
    return F.silu(input) if kind == "silu" else F.hardswish(input)


def compiled_for_training() -> bool:
    """Whether `torch.compile` is tracing with autograd on, where a conflict would raise as it does in eager mode.

    Our ops then give stock's operators copies to save, which the compiler removes again. An exported graph is
    left without them, since its consumers match patterns of operators.
    """
    return is_compiling() and torch.is_grad_enabled() and not _compat.is_exporting()


def activate_compiled(input: Tensor, kind: str, a: float, b: float, inplace: bool) -> Tensor | None:
    """None where stock's own function will do."""
    if not (compiled_for_training() and isinstance(input, Tensor) and input.requires_grad):
        return None
    if kind != "relu":
        result = activate(input.clone(), kind, a, b)
    else:  # it saves its output, where the others save their input
        result = F.relu(input) if inplace else F.relu(input).clone()
    return input.copy_(result) if inplace else result
