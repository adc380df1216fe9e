"""Finding the memory that tensors hold, and what each piece is for."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._explain.saved import parts_of
from ..._torch import explain as private
from ..._torch import profiling
from ..measure import tensors_in

WEIGHTS, GRADIENTS, OPTIMIZER, SAVED, OTHER = ROLES = ("weights", "gradients", "optimizer", "saved", "other")

Place = tuple[torch.device, int]


class Held(NamedTuple):
    place: Place
    storage: torch.UntypedStorage


class Owned(NamedTuple):
    role: str
    size: int
    is_foreign: bool  # no allocator of PyTorch's made it, as with NumPy's memory or a mapped file


def storages(tensors: Iterable[Tensor | None]) -> list[Held]:
    with private.unobserved():
        real = (each for each in tensors if each is not None and not torch.nn.parameter.is_lazy(each))
        parts = [part for tensor in real for part in parts_of(tensor).values()]
        return [Held((part.device, profiling.address_of(part)), part.untyped_storage()) for part in parts]


def owned(owners: Iterable[Any]) -> dict[Place, Owned]:
    """What these modules and optimizers hold. Buffers count as weights."""
    return {
        place: Owned(role, storage.nbytes(), not storage.resizable())
        for owner in owners
        for role, group in tensors_of(owner)
        for place, storage in storages(group)
    }


def tensors_of(owner: Any) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(owner, torch.optim.Optimizer):
        weights = [weight for group in getattr(owner, "param_groups", ()) for weight in group["params"]]
        yield OPTIMIZER, list(tensors_in(getattr(owner, "state", {})))
    else:
        weights = profiling.own_tensors(owner)
    yield GRADIENTS, [weight.grad for weight in weights if not torch.nn.parameter.is_lazy(weight) and weight.is_leaf]
    yield WEIGHTS, weights
