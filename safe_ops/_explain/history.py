"""Where each tensor came from, and which calls have lately written one."""

import collections
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import explain as private
from .origin import Origin
from .report import Site
from .saved import Write, first_part

_NOTE = "safe_ops: made by"  # in a node's metadata
_REMEMBERED_WRITES = 4096


class Birth(NamedTuple):
    op: str
    origin: Origin

    def site(self) -> Site:
        return self.origin.site(self.op)


class Written(NamedTuple):
    write: Write
    shape: torch.Size
    dtype: torch.dtype
    version: int  # after the write
    birth: Birth | None


def birth_of_node(node: Any) -> Birth | None:
    return node.metadata.get(_NOTE)


class History:
    """It holds no tensor, even weakly: `swap_tensors`, with which modules are moved, refuses one that is."""

    def __init__(self) -> None:
        self._births: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Birth]] = weakref.WeakKeyDictionary()
        self.writes: collections.deque[Written] = collections.deque(maxlen=_REMEMBERED_WRITES)

    def note_birth(self, tensor: Tensor, birth: Birth) -> None:
        if (storage := _memory_of(tensor)) is not None:
            self._births.setdefault(storage, {})[private.address(tensor)] = birth
        self.note_node(tensor, birth)

    @staticmethod
    def note_node(tensor: Tensor, birth: Birth) -> None:
        if (node := private.grad_fn(tensor)) is not None:
            node.metadata.setdefault(_NOTE, birth)

    def birth_of(self, tensor: Tensor) -> Birth | None:
        """For a tensor that no call returned, such as a Parameter, that of the first tensor on its memory."""
        storage = _memory_of(tensor)
        births = {} if storage is None else self._births.get(storage, {})
        return births.get(private.address(tensor)) or next(iter(births.values()), None)


def _memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    part = first_part(tensor)
    return None if part is None else part.untyped_storage()
