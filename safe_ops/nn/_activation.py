"""The activations and the residual add, as modules."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .._ops import dispatch
from ._leaf import Leaf

__all__ = ["ELU", "GELU", "Add", "Hardswish", "LeakyReLU", "Mish", "ReLU", "ReLU6", "SiLU"]


class ReLU(torch.nn.ReLU, Leaf):
    """`torch.nn.ReLU` that keeps one bit an element, so its output may be overwritten."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input, self.inplace)


class LeakyReLU(torch.nn.LeakyReLU, Leaf):
    """`torch.nn.LeakyReLU` that keeps one bit an element, so its input and output may be overwritten."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


class ReLU6(torch.nn.ReLU6, Leaf):
    """`torch.nn.ReLU6` that keeps one bit an element, so its input and output may be overwritten."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            result = dispatch.activate(input, "hardtanh", self.min_val, self.max_val, self.inplace)
            if result is not None:
                return result
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class SiLU(torch.nn.SiLU, Leaf):
    """`torch.nn.SiLU` whose saved input survives a later write."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(input, self.inplace)


class Hardswish(torch.nn.Hardswish, Leaf):
    """`torch.nn.Hardswish` whose saved input survives a later write."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.hardswish(input, self.inplace)


class GELU(torch.nn.GELU, Leaf):
    """`torch.nn.GELU` whose saved input survives a later write."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, approximate=self.approximate)


class Mish(torch.nn.Mish, Leaf):
    """`torch.nn.Mish` whose saved input survives a later write."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.mish(input, self.inplace)


class ELU(torch.nn.ELU, Leaf):
    """`torch.nn.ELU` whose saved input, or in place its saved output, survives a later write."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


class Add(Leaf):
    """`input + alpha * other`. With `inplace`, it overwrites `input` and spares the ops that saved it."""

    __constants__ = ["inplace", "alpha"]  # noqa: RUF012

    def __init__(self, inplace: bool = False, alpha: float = 1) -> None:
        super().__init__()
        self.inplace = inplace
        self.alpha = alpha

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        if not self.inplace:
            return torch.add(input, other, alpha=self.alpha)
        if torch.jit.is_scripting():  # where an int would not pass for the function's float
            return input.add_(other, alpha=self.alpha)
        return functional.add_(input, other, self.alpha)

    def extra_repr(self) -> str:
        return f"inplace={self.inplace}, alpha={self.alpha}"
