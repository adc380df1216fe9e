"""SyncBatchNorm, plain and fused, as modules."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._activations import Activation
from .._ops import fused
from .._torch import BatchNormBase
from . import _converters, _distributed, _foreign, _leaf
from ._batchnorm import Activated, BatchNormAct, SafeBatchNorm

Model = TypeVar("Model", bound=torch.nn.Module)


class SyncBatchNorm(SafeBatchNorm):
    """`torch.nn.SyncBatchNorm` on the CPU and on GPUs, unharmed by a later write to its input, output or state.

    It is no subclass of torch's, which DistributedDataParallel refuses on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **kwargs)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if input.size(1) == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    def _normalize(self, input: Tensor, residual: Tensor | None, activation: Activation, inplace: bool) -> Tensor:
        self._check_input_dim(input)
        if torch.jit.is_scripting():  # noqa: SIM102  (TorchScript decides this test as it compiles)
            if self.training:
                raise RuntimeError("a scripted SyncBatchNorm cannot synchronize; call eval(), or train the original")
        mean, variance, training, momentum = self._statistics()
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.training and _is_shared(self.process_group):
                state = (mean, variance, self.weight, self.bias, momentum, self.eps)
                return _distributed.batch_norm_act(input, *state, residual, activation, inplace, self.process_group)
        return fused.batch_norm_act(
            input, mean, variance, self.weight, self.bias, training, momentum, self.eps, residual, activation, inplace
        )

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any = None) -> Model:
        """Makes every BatchNorm in `module` synchronize over `process_group`, in place, and returns `module`.

        The layers keep their parameters, hooks and any activation of their own. If one of them cannot, this
        raises TypeError and changes nothing.
        """
        _converters.install()
        norms = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, BatchNormBase)]
        for layer, synchronized in [(layer, _synchronized_class(name, layer)) for name, layer in norms]:
            if synchronized is not type(layer):
                layer.__class__ = synchronized
                _leaf.mark_as_leaf(layer)
            layer.process_group = process_group
        return module


class SyncBatchNormAct(SyncBatchNorm, BatchNormAct):
    """What `convert_sync_batchnorm` makes of a `BatchNormAct`."""


class TimmSyncBatchNormAct(SyncBatchNorm, Activated):
    """What `convert_sync_batchnorm` makes of timm's `BatchNormAct2d`, and `convert` of its `SyncBatchNormAct`."""

    drop: torch.nn.Module
    act: torch.nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(self._normalize(x, None, ("none", 0.0, 0.0), False)))


def _is_shared(group: Any) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


# By the class that defines a layer's `forward`.
_SYNCHRONIZED: dict[type | str, type] = {
    BatchNormBase: SyncBatchNorm,
    SafeBatchNorm: SyncBatchNorm,
    torch.nn.SyncBatchNorm: SyncBatchNorm,
    BatchNormAct: SyncBatchNormAct,
    _foreign.TIMM_BATCH_NORM_ACT: TimmSyncBatchNormAct,
    _foreign.TIMM_SYNC_BATCH_NORM_ACT: TimmSyncBatchNormAct,
}


def _synchronized_class(name: str, layer: torch.nn.Module) -> type:
    if isinstance(layer, SyncBatchNorm):
        return type(layer)
    owner = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    known = _SYNCHRONIZED.get(owner) or _SYNCHRONIZED.get(_foreign.name_of(owner))
    if isinstance(layer, LazyModuleMixin):
        problem = "it is lazy. Run one batch through the model first"
    elif known and not is_parametrized(layer):
        return known
    elif isinstance(layer, torch.nn.SyncBatchNorm):
        return type(layer)
    else:
        problem = (
            "its own forward or parametrization would be lost. Derive it from safe_ops.nn.SyncBatchNorm, "
            "or convert only the other parts of the model"
        )
    raise TypeError(f"cannot synchronize {name or 'the model'} ({type(layer).__name__}): {problem}")


def take_over(layer: torch.nn.Module) -> None:
    """Gives torch's or timm's SyncBatchNorm our class, since theirs call no operator that could be routed to ours."""
    is_timms = _foreign.name_of(type(layer)) == _foreign.TIMM_SYNC_BATCH_NORM_ACT
    if is_timms or type(layer) is torch.nn.SyncBatchNorm:
        layer.__class__ = TimmSyncBatchNormAct if is_timms else SyncBatchNorm
        _leaf.mark_as_leaf(layer)


def _adopt(parent: torch.nn.Module, old: torch.nn.Module, new: torch.nn.Module) -> torch.nn.Module:
    """A norm of ours stays ours when another library synchronizes it, and keeps its activation."""
    if isinstance(old, Activated) and isinstance(new, torch.nn.SyncBatchNorm):
        return SyncBatchNorm.convert_sync_batchnorm(old, new.process_group)
    if isinstance(old, SafeBatchNorm):
        take_over(new)
    return new


_converters.adopters.append(_adopt)
