"""Forward passes that `convert` runs fused, where a module's structure proves that nothing can tell.

The proof is made at each call, so that hooks and layers may be added or replaced at any time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _activations, _torch, nn
from .._activations import Activation
from .._ops import dispatch, fused
from .._torch import is_observed
from ..nn import _foreign
from ..nn._batchnorm import SafeBatchNorm
from ..nn._groupnorm import SafeInstanceNorm

_LIBRARIES = (torch.nn, nn)
_BATCH_NORMS = {nn.SyncBatchNorm, *(getattr(library, f"BatchNorm{rank}d") for library in _LIBRARIES for rank in "123")}
_INSTANCE_NORMS = {getattr(library, f"InstanceNorm{rank}d"): rank for library in _LIBRARIES for rank in (1, 2, 3)}
NORMS = frozenset({*_BATCH_NORMS, *_INSTANCE_NORMS, *(library.GroupNorm for library in _LIBRARIES)})
ACTIVATIONS = {
    getattr(library, name): [row for row in _activations.TABLE if row.module == name]
    for library in _LIBRARIES
    for name in {row.module for row in _activations.TABLE}
}


def activation_of(module: torch.nn.Module) -> Activation | None:
    """The activation that can run in place of calling `module`."""
    for row in ACTIVATIONS.get(type(module), ()):
        # A fused op counts as having saved what stock's in-place one does, which decides who sees a later write.
        saves_the_same = not row.saves_output_in_place or module.inplace
        if row.describes(module) and saves_the_same and not is_observed(module):
            return row.of_module(module)
    return None


def fused_pair(norm: torch.nn.Module, following: torch.nn.Module) -> Activation | None:
    return activation_of(following) if type(norm) in NORMS and not is_observed(norm) else None


def timm_activation(module: Any) -> Activation | None:
    drops_nothing = type(module.drop) is torch.nn.Identity and not is_observed(module.drop)
    return activation_of(module.act) if drops_nothing else None


def _normalize(norm: Any, input: Tensor, activation: Activation) -> Tensor:
    if isinstance(norm, SafeBatchNorm):
        return norm._normalize(input, None, activation, False)
    if type(norm) in _BATCH_NORMS:
        norm._check_input_dim(input)
        return _batch_norm_act(norm, input, activation)
    if type(norm) not in _INSTANCE_NORMS:
        return _group_norm_act(norm, input, activation)
    if input.dim() == _INSTANCE_NORMS[type(norm)] + 2 and input.shape[1] == norm.num_features:
        return SafeInstanceNorm._normalize(norm, input, activation)
    return fused.activate(norm(input), activation)  # it has no batch dimension, or earns a warning or an error


def _group_norm_act(norm: Any, input: Tensor, activation: Activation) -> Tensor:
    return fused.group_norm_act(input, norm.num_groups, norm.weight, norm.bias, norm.eps, activation)


def _batch_norm_act(norm: Any, input: Tensor, activation: Activation) -> Tensor:
    mean, variance, training, momentum = SafeBatchNorm._statistics(norm)
    return fused.batch_norm_act(
        input, mean, variance, norm.weight, norm.bias, training, momentum, norm.eps, None, activation, False
    )


def _sequential(module: Any, input: Any) -> Any:
    layers = list(module)
    index = 0
    while index < len(layers):
        layer = layers[index]
        index += 1
        if type(input) is Tensor and index < len(layers) and (activation := fused_pair(layer, layers[index])):
            input = _normalize(layer, input, activation)
            index += 1
        else:
            input = layer(input)
    return input


# A Sequential with a graph break in it is run as it is, and its layers are compiled one by one.
_torch.never_compile(_sequential, nor_callees=False)
_torch.never_compile(fused_pair, _normalize, nor_callees=True)


def _timm_batch_norm_act(module: Any, x: Any) -> Any:
    if type(x) is not Tensor or x.dim() != 4 or not (activation := timm_activation(module)):
        return type(module).forward(module, x)
    return _batch_norm_act(module, x, activation)


def _timm_group_norm_act(module: Any, x: Any) -> Any:
    if type(x) is not Tensor or getattr(module, "_fast_norm", True) or not (activation := timm_activation(module)):
        return type(module).forward(module, x)
    return _group_norm_act(module, x, activation)


def _timm_sync_batch_norm_act(module: Any, x: Any) -> Any:
    if type(x) is not Tensor or not (activation := timm_activation(module)):
        return type(module).forward(module, x)
    return module._normalize(x, None, activation, False)


def _frozen_batch_norm(module: Any, x: Any) -> Any:
    # Its own arithmetic promotes dtypes and broadcasts over other ranks, which BatchNorm's does not.
    if type(x) is Tensor and x.dim() == 4 and x.dtype == module.weight.dtype:
        state = (module.running_mean, module.running_var, module.weight, module.bias)
        output = dispatch.batch_norm(x, *state, False, 0.0, module.eps, None, "none", 0.0, 0.0, False)
        if output is not None:
            return output
    return type(module).forward(module, x)


_BY_NAME = {
    _foreign.TIMM_BATCH_NORM_ACT: _timm_batch_norm_act,
    _foreign.TIMM_GROUP_NORM_ACT: _timm_group_norm_act,
    _foreign.FROZEN_BATCH_NORM: _frozen_batch_norm,
    "safe_ops.nn.TimmSyncBatchNormAct": _timm_sync_batch_norm_act,
}


def is_sequential(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Sequential.forward


def fused_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
    return _sequential if is_sequential(module) else _BY_NAME.get(_foreign.name_of(type(module)))
