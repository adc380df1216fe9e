"""BatchNorm (+ residual) (+ activation), for `functional`, `nn` and `convert` alike. It can be scripted."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from . import _compat, _ops

# An activation as the native ops take it: its kind and two numbers, which are a slope or a pair of bounds.
Activation = tuple[str, float, float]


def parse_activation(name: str | None, negative_slope: float) -> Activation:
    if name is None or name == "none" or name == "identity":
        return "none", 0.0, 0.0
    if name == "relu6":
        return "hardtanh", 0.0, 6.0
    if name not in ["relu", "leaky_relu", "silu", "hardswish"]:
        raise ValueError(
            f"activation must be 'relu', 'leaky_relu', 'relu6', 'silu', 'hardswish' or None, but got '{name}'"
        )
    return name, negative_slope, 0.0


def _compiled_for_training() -> bool:
    """Whether `torch.compile` is tracing with autograd on, where a conflict would raise as it does in eager mode.

    Our ops then give stock's operators copies to save, which the compiler removes again. An exported graph is
    left without them, since its consumers match patterns of operators.
    """
    return is_compiling() and torch.is_grad_enabled() and not _compat.is_exporting()


def try_activate(input: Tensor, kind: str, a: float, b: float, inplace: bool) -> Tensor | None:
    """None where stock's function must do the work."""
    result = _ops.activate(input, kind, a, b, inplace)
    if result is not None or not (_compiled_for_training() and isinstance(input, Tensor) and input.requires_grad):
        return result
    if kind != "relu":
        result = _stock_activation(input.clone(), kind, a, b)
    else:  # it saves its output, where the others save their input
        result = F.relu(input) if inplace else F.relu(input).clone()
    return input.copy_(result) if inplace else result


def activate(input: Tensor, activation: Activation) -> Tensor:
    kind, a, b = activation
    if kind == "none":
        return input
    if not torch.jit.is_scripting():
        result = try_activate(input, kind, a, b, False)
        if result is not None:
            return result
    return _stock_activation(input, kind, a, b)


def _stock_activation(input: Tensor, kind: str, a: float, b: float) -> Tensor:
    if kind == "relu":
        return F.relu(input)
    if kind == "leaky_relu":
        return F.leaky_relu(input, a)
    if kind == "hardtanh":
        return F.hardtanh(input, a, b)
    return F.silu(input) if kind == "silu" else F.hardswish(input)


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
        output = _ops.batch_norm(*arguments, residual, *activation, inplace)
        if output is not None:
            return output
        if residual is not None:  # it may broadcast, or have another dtype: add it as a step of its own
            check_residual(input, residual)
            output = _ops.batch_norm(*arguments, None, "none", 0.0, 0.0, False)
        if _compiled_for_training():
            input = input.clone()
    if output is None:
        output = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return activate(output if residual is None else output + residual, activation)


def check_residual(input: Tensor, residual: Tensor) -> None:
    """Raises what the addition would, before the running statistics have moved."""
    if isinstance(input, torch.fx.Proxy) or isinstance(residual, torch.fx.Proxy):
        return
    if not isinstance(residual, Tensor):
        raise TypeError(f"residual must be a Tensor or None, not {type(residual).__name__}")
    if residual.dim() > 0 and residual.device != input.device:
        raise RuntimeError(f"residual is on {residual.device}, but input is on {input.device}")
    torch.broadcast_shapes(input.shape, residual.shape)
