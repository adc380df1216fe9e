"""A norm (+ residual) (+ activation), for `functional`, `nn` and `convert` alike. It can be scripted."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _activations, _compile
from .._activations import Activation
from . import dispatch


def activate(input: Tensor, activation: Activation) -> Tensor:
    kind, a, b = activation
    if kind == "none":
        return input
    if not torch.jit.is_scripting():
        result = dispatch.activate(input, kind, a, b, False)
        if result is not None:
            return result
    return _activations.stock(input, kind, a, b)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
    activation: Activation,
    inplace: bool,
) -> Tensor:
    output: Tensor | None = None
    if not torch.jit.is_scripting():
        arguments = (input, running_mean, running_var, weight, bias, training, momentum, eps)
        output = dispatch.batch_norm(*arguments, residual, *activation, inplace)
        if output is not None:
            return output
        if residual is not None:  # it may broadcast, or have another dtype: add it as a step of its own
            check_residual(input, residual)
            output = dispatch.batch_norm(*arguments, None, "none", 0.0, 0.0, False)
        if _compile.is_compiling_for_training():
            input = input.clone()
    if output is None:
        output = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return activate(output if residual is None else output + residual, activation)


def group_norm_act(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, activation: Activation
) -> Tensor:
    if not torch.jit.is_scripting():
        output = dispatch.group_norm(input, groups, weight, bias, eps, None, *activation)
        if output is not None:
            return output
        if dispatch.stock_needs_copies(input):
            input, weight = input.clone(), None if weight is None else weight.clone()
    return activate(F.group_norm(input, groups, weight, bias, eps), activation)


def instance_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    activation: Activation,
) -> Tensor:
    if not torch.jit.is_scripting():
        arguments = (input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
        output = dispatch.instance_norm(*arguments, None, *activation)
        if output is not None:
            return output
        if dispatch.stock_needs_copies(input):  # stock makes its own of the others
            input = input.clone()
    normalized = F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return activate(normalized, activation)


def check_residual(input: Tensor, residual: Tensor) -> None:
    """Raises what the addition would, before the running statistics have moved."""
    if isinstance(input, torch.fx.Proxy) or isinstance(residual, torch.fx.Proxy):
        return
    if not isinstance(residual, Tensor):
        raise TypeError(f"residual must be a Tensor or None, not {type(residual).__name__}")
    if residual.dim() > 0 and residual.device != input.device:
        raise RuntimeError(f"residual is on {residual.device}, but input is on {input.device}")
    torch.broadcast_shapes(input.shape, residual.shape)
