"""GroupNorm and InstanceNorm, as modules."""

from typing import Any

import torch
from torch import Tensor

from .._activations import Activation
from .._ops import fused
from ._leaf import Leaf

__all__ = ["GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class GroupNorm(torch.nn.GroupNorm, Leaf):
    """`torch.nn.GroupNorm`, unharmed by a later write to its input, output or weight."""

    def forward(self, input: Tensor) -> Tensor:
        return fused.group_norm_act(input, self.num_groups, self.weight, self.bias, self.eps, ("none", 0.0, 0.0))


class SafeInstanceNorm(Leaf):
    """What our InstanceNorm modules share. Stock's `forward` checks the input, and gives it a batch dimension."""

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        return self._normalize(input, ("none", 0.0, 0.0))

    def _normalize(self: Any, input: Tensor, activation: Activation) -> Tensor:
        measures = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else float(self.momentum)
        return fused.instance_norm_act(
            input, self.running_mean, self.running_var, self.weight, self.bias, measures, momentum, self.eps, activation
        )


class InstanceNorm1d(SafeInstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, unharmed by a later write to its input, output, weight or buffers."""


class InstanceNorm2d(SafeInstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, unharmed by a later write to its input, output, weight or buffers."""


class InstanceNorm3d(SafeInstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, unharmed by a later write to its input, output, weight or buffers."""
