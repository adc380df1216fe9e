"""BatchNorm, plain and fused, as modules."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _activations
from .._activations import Activation
from .._ops import fused
from .._torch import BatchNormBase
from . import _converters
from ._leaf import Leaf


class SafeBatchNorm(BatchNormBase, Leaf):
    """What our BatchNorm modules share. Their constructors and state are stock's."""

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, None, ("none", 0.0, 0.0), False)

    def _normalize(self, input: Tensor, residual: Tensor | None, activation: Activation, inplace: bool) -> Tensor:
        self._check_input_dim(input)
        mean, variance, training, momentum = self._statistics()
        return fused.batch_norm_act(
            input, mean, variance, self.weight, self.bias, training, momentum, self.eps, residual, activation, inplace
        )

    def _check_input_dim(self, input: Tensor) -> None:
        """Torch's classes for one rank come first, with a stricter check."""
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _statistics(self) -> tuple[Tensor | None, Tensor | None, bool, float]:
        """Counts a batch, and gives the running statistics, `training` and `momentum` of this call."""
        momentum = 0.0 if self.momentum is None else float(self.momentum)
        if not self.training:
            mean, variance = self.running_mean, self.running_var
            return mean, variance, mean is None and variance is None, momentum
        if not self.track_running_stats:
            return None, None, True, momentum
        batches = self.num_batches_tracked
        if batches is not None:
            batches.add_(1)
            if self.momentum is None:
                momentum = 1.0 / float(batches)
        return self.running_mean, self.running_var, True, momentum


class BatchNorm1d(torch.nn.BatchNorm1d, SafeBatchNorm):
    """`torch.nn.BatchNorm1d`, unharmed by a later write to its input, output, weight or buffers."""


class BatchNorm2d(torch.nn.BatchNorm2d, SafeBatchNorm):
    """`torch.nn.BatchNorm2d`, unharmed by a later write to its input, output, weight or buffers."""


class BatchNorm3d(torch.nn.BatchNorm3d, SafeBatchNorm):
    """`torch.nn.BatchNorm3d`, unharmed by a later write to its input, output, weight or buffers."""


class Activated(torch.nn.Module):
    """A BatchNorm with an activation inside, which other libraries' converters would lose without a word."""

    def named_children(self) -> Iterator[tuple[str, torch.nn.Module]]:
        # They swap every BatchNorm for a plain one, and this call is their only contact with the old one. The swap is
        # mended as its parent registers the new one, which takes a parent that is not being swapped itself.
        if is_compiling():
            return super().named_children()
        caller = sys._getframe(1)
        library = caller.f_globals.get("__name__", "").partition(".")[0]
        if library in ("torch", "timm") and _converters.is_converter(caller) and not _has_lasting_parent(caller.f_back):
            raise TypeError(
                f"{library}'s convert_sync_batchnorm would drop the activation of a {type(self).__name__}; "
                "pass it the whole model, or use safe_ops.nn.SyncBatchNorm.convert_sync_batchnorm"
            )
        return super().named_children()


def _has_lasting_parent(outer: Any) -> bool:
    parent = outer.f_locals.get("module") if _converters.is_converter(outer) else None
    return isinstance(parent, torch.nn.Module) and not isinstance(parent, BatchNormBase)


class BatchNormAct(SafeBatchNorm, Activated):
    """`activation(batch_norm(input) + residual)`, fused, for input of any rank from 2 up.

    It takes the arguments of `torch.nn.BatchNorm2d` and has its `state_dict`. The keywords `activation`,
    `negative_slope` and `inplace` are those of `safe_ops.functional.batch_norm_act`.
    """

    def __init__(
        self,
        *args: Any,
        activation: str | None = "relu",
        negative_slope: float = 0.01,
        inplace: bool = False,
        **kwargs: Any,
    ) -> None:
        _activations.parse(activation, negative_slope)
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.negative_slope = float(negative_slope)
        self.inplace = inplace

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        activation = _activations.parse(self.activation, self.negative_slope)
        return self._normalize(input, residual, activation, self.inplace)

    def extra_repr(self) -> str:
        row = _activations.BY_NAME.get(self.activation or "")
        slope = f", negative_slope={self.negative_slope}" if row and "negative_slope" in dict(row.parameters) else ""
        inplace = ", inplace=True" if self.inplace else ""
        return f"{super().extra_repr()}, activation={self.activation!r}{slope}{inplace}"
