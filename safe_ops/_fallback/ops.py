"""The ops, made of stock operators that save only what no other code can reach: a mask or a copy.

Like the extension's, each returns None where stock PyTorch must do the work. That includes calls which record no graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _activations
from .._torch import fallback as internals
from .interception import is_intercepted
from .sparing import sparing


def _accepts(input: Any) -> bool:
    return internals.is_ordinary(input) and input.is_floating_point() and not is_intercepted()


def _records(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)


def _check_writable(target: Tensor) -> None:
    """Stock raises this only after the write."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. You can make a clone to get a "
            "normal tensor before doing inplace update."
        )


def _activated(x: Tensor, kind: str, a: float, b: float) -> Tensor:
    """Three activations keep a mask of their own. Any row of the table can keep a copy."""
    if kind == "none":
        return x
    if kind == "relu":
        return torch.where(x <= 0, x.detach().relu(), x)
    if kind == "hardtanh":
        return torch.where((x > a) & (x < b), x, F.hardtanh(x.detach(), a, b))
    if kind == "leaky_relu":
        return torch.where(x > 0, x, x * a)
    return _activations.shielded(x, kind, a, b)


def activate(input: Tensor, kind: str, a: float, b: float, inplace: bool) -> Tensor | None:
    if not _accepts(input) or not isinstance(a, int | float) or not isinstance(b, int | float):
        return None
    if inplace:
        _check_writable(input)
    if not _records(input):
        return None
    if not inplace:
        return _activated(input, kind, a, b)
    with sparing(input):
        return input.copy_(_activated(input, kind, a, b))


def add(input: Tensor, other: Tensor, alpha: float, kind: str, inplace: bool) -> Tensor | None:
    if not _accepts(input) or not (isinstance(other, int | float) or internals.is_ordinary(other)):
        return None
    if inplace:
        _check_writable(input)
    if not _records(input, other):
        return None
    if not inplace:
        return _activated(torch.add(input, other, alpha=alpha), kind, 0, 0)
    with sparing(input):
        input.add_(other, alpha=alpha)
        return input if kind == "none" else input.copy_(_activated(input, kind, 0, 0))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
    kind: str,
    a: float,
    b: float,
    inplace: bool,
    exchange: object,
) -> Tensor | None:
    """`inplace` is a permission, of which this makes no use."""
    tensors = (running_mean, running_var, weight, bias, residual)
    if exchange is not None or not _accepts(input) or not all(t is None or _accepts(t) for t in tensors):
        return None
    if not _records(input, weight, bias, residual):
        return None
    if residual is not None and (residual.shape, residual.device) != (input.shape, input.device):
        return None
    mean, variance, scale = (t if t is None else t.clone() for t in (running_mean, running_var, weight))
    output = F.batch_norm(input.clone(), mean, variance, scale, bias, training, momentum, eps)
    for running, updated in ((running_mean, mean), (running_var, variance)):
        if training and running is not None and updated is not None:
            running.data.copy_(updated)  # as in stock, the update bumps no version
    return _activated(output if residual is None else output + residual, kind, a, b)
