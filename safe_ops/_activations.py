"""The table of activations. Fusion, `convert`, `check`, `explain` and the tests' parameters follow from it.

csrc/math/activations.h is its twin, with one row for each `kind`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# An activation as the ops take it: its row's `kind`, and two scalar parameters.
Activation = tuple[str, float, float]


class Row(NamedTuple):
    function: str  # in `torch.nn.functional`, and in ours
    module: str  # in `torch.nn`, and in ours
    kind: str  # the ATen operator, unless there is a `form`
    parameters: tuple[tuple[str, float], ...] = ()  # the operator's scalars: the module's attribute, and its default
    kinks: tuple[float, ...] = ()  # the inputs at which the gradient jumps, with the default parameters
    masked: bool = False  # backward keeps one bit an element, and not the input
    stock_saves_output: bool = False  # where the others save their input
    saves_output_in_place: bool = False  # stock does so only when it works in place
    form: tuple[tuple[str, str], ...] = ()  # where rows share a function and a module: the keyword that picks this one
    has_inplace: bool = True  # the function and the module have that argument

    @property
    def name(self) -> str:
        """As `batch_norm_act` takes it."""
        return self.kind if self.form else self.function

    @property
    def operator(self) -> str:
        return self.function if self.form else self.kind

    def describes(self, module: torch.nn.Module) -> bool:
        """Given a module of this row's class."""
        return not self.form or all(getattr(module, name) == value for name, value in self.form)

    def activation(self, **given: float) -> Activation:
        """With the default for each parameter that is not given. Names that it lacks are ignored."""
        a, b, *_ = *(given.get(name, default) for name, default in self.parameters), 0.0, 0.0
        return self.kind, a, b

    def call_stock(self, input: Tensor, a: float, b: float) -> Tensor:
        return getattr(F, self.operator)(input, *(a, b)[: len(self.parameters)], **dict(self.form))

    def of_module(self, module: torch.nn.Module) -> Activation:
        if not self.parameters:
            return self.kind, 0.0, 0.0
        return self.activation(**{name: getattr(module, name) for name, _ in self.parameters})


TABLE = (
    Row("relu", "ReLU", "relu", kinks=(0,), masked=True, stock_saves_output=True),
    Row("leaky_relu", "LeakyReLU", "leaky_relu", (("negative_slope", 0.01),), (0,), True, saves_output_in_place=True),
    Row("relu6", "ReLU6", "hardtanh", (("min_val", 0.0), ("max_val", 6.0)), kinks=(0, 6), masked=True),
    Row("silu", "SiLU", "silu"),
    Row("hardswish", "Hardswish", "hardswish", kinks=(-3, 3)),
    Row("gelu", "GELU", "gelu", form=(("approximate", "none"),), has_inplace=False),
    Row("gelu", "GELU", "gelu_tanh", form=(("approximate", "tanh"),), has_inplace=False),
    Row("mish", "Mish", "mish"),
    Row("elu", "ELU", "elu", (("alpha", 1.0),), saves_output_in_place=True),
)
BY_NAME = {row.name: row for row in TABLE}
BY_KIND = {row.kind: row for row in TABLE}


def parse(function: str | None, negative_slope: float) -> Activation:
    """From the `activation` argument of `batch_norm_act`. In TorchScript, only `stock` can take the result."""
    if function is None or function == "none" or function == "identity":
        return "none", 0.0, 0.0
    if not torch.jit.is_scripting():
        if function not in BY_NAME:
            names = ", ".join([repr(name) for name in BY_NAME])
            raise ValueError(f"activation must be {names} or None, but got '{function}'")
        return BY_NAME[function].activation(negative_slope=negative_slope)
    return function, negative_slope, 0.0


def stock(input: Tensor, kind: str, a: float, b: float) -> Tensor:
    """The activation on PyTorch's own operator."""
    if not torch.jit.is_scripting():
        return BY_KIND[kind].call_stock(input, a, b)
    # TorchScript cannot read the table, so each function is spelt out.
    if kind == "relu":
        return F.relu(input)
    if kind == "leaky_relu":
        return F.leaky_relu(input, a)
    if kind == "relu6":
        return F.hardtanh(input, 0.0, 6.0)
    if kind == "silu":
        return F.silu(input)
    if kind == "hardswish":
        return F.hardswish(input)
    if kind == "gelu":
        return F.gelu(input)
    if kind == "gelu_tanh":
        return F.gelu(input, approximate="tanh")
    if kind == "mish":
        return F.mish(input)
    if kind == "elu":
        return F.elu(input)
    raise ValueError(f"unknown activation '{kind}'")


def shielded(input: Tensor, kind: str, a: float, b: float) -> Tensor:
    """As `stock`, but the operator saves a copy, which no later write can reach."""
    if BY_KIND[kind].stock_saves_output:
        return stock(input, kind, a, b).clone()
    return stock(input.clone(), kind, a, b)
