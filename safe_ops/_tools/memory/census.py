"""Finding the memory that tensors hold, and what each piece is for."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._explain.saved import parts_of
from ..._torch import explain as private
from ..._torch import profiling
from ..measure import tensors_in

WEIGHTS, GRADIENTS, OPTIMIZER, SAVED, OTHER = ROLES = ("weights", "gradients", "optimizer", "saved", "other")

Place = tuple[torch.device, int]
T = TypeVar("T")


class Held(NamedTuple):
    place: Place
    storage: torch.UntypedStorage


def instances(*kinds: type[T]) -> list[T]:
    """All in the process. `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def storages(tensors: Iterable[Tensor | None]) -> list[Held]:
    with private.unobserved():
        real = (each for each in tensors if each is not None and not torch.nn.parameter.is_lazy(each))
        parts = [part for tensor in real for part in parts_of(tensor).values()]
        return [Held((part.device, profiling.address_of(part)), part.untyped_storage()) for part in parts]


def roles(owners: Iterable[Any]) -> dict[Place, str]:
    """Of what these modules and optimizers hold. Buffers count as weights."""
    return {held.place: role for owner in owners for role, group in tensors_of(owner) for held in storages(group)}


def tensors_of(owner: Any) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(owner, torch.optim.Optimizer):
        weights = [weight for group in getattr(owner, "param_groups", ()) for weight in group["params"]]
        yield OPTIMIZER, list(tensors_in(getattr(owner, "state", {})))
    else:
        weights = profiling.own_tensors(owner)
    yield GRADIENTS, [weight.grad for weight in weights if not torch.nn.parameter.is_lazy(weight) and weight.is_leaf]
    yield WEIGHTS, weights
