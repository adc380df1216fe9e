"""One saved tensor, with a copy of its values and the writes that it has met."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from .. import _torch
from .._torch import explain as private
from .origin import Origin
from .tracing import Reading, Writer

STATISTICS = ("running_mean", "running_var")  # as BatchNorm's operators name them


@dataclasses.dataclass
class Write:
    op: str
    argument: str  # the name under which the operator took the tensor
    out: bool  # it was given as out=
    origin: Origin
    spared: bool = False  # a safe op made it, and backward has been through that op
    writer: Writer | None = None  # its operation in the source, if that is known
    spoiled: set[Hashable] = dataclasses.field(default_factory=set)  # the operands that backward missed because of it


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a tensor whose values are not simply an array in memory: sparse, nested, distributed and so on."""
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta or private.is_wrapper(tensor)
    return None if odd or tensor.layout != torch.strided else tensor.untyped_storage()


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    """The arrays that hold a tensor's values, by name: the tensor itself, unless it is sparse or a wrapper."""
    if storage_of(tensor) is not None:
        return {"": tensor}
    inner = private.inner_tensors(tensor).items()
    return {f"{name}.{below}": part for name, each in inner for below, part in parts_of(each).items()}


def first_part(tensor: Tensor) -> Tensor | None:
    return next(iter(parts_of(private.unwrapped(tensor)).values()), None)


def is_readable(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() > 0  # FSDP frees the storage of parameters not in use


def same_bytes(a: Tensor, b: Tensor) -> bool:
    """Unlike ==, it finds NaN equal to itself."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(a.element_size(), torch.int64)
    return torch.equal(*(t.resolve_conj().resolve_neg().unsqueeze(-1).view(bits) for t in (a, b)))


class Saved:
    """Autograd's node is its only owner, so it goes when the graph does."""

    def __init__(self, tensor: Tensor, live: Tensor, copy: Tensor, origin: Origin) -> None:
        self.live = live
        self.copy = copy
        self._copies = parts_of(copy)
        self.origin = origin
        self.version = _torch.version(live)
        self.parameter = isinstance(_torch.root(tensor), torch.nn.Parameter)
        self.reading: Reading | None = None
        self.reads = 0
        self.reported = False
        self.last_write: Write | None = None  # while the version stood: if that has moved, this write moved it
        self.first_change: Write | None = None  # the first write that altered the bytes

    def is_outdated(self) -> bool:
        return _torch.version(self.live) != self.version

    def is_altered(self) -> bool:
        pairs = ((part, self._copies[name]) for name, part in parts_of(self.live).items() if name in self._copies)
        return any(is_readable(now) and is_readable(then) and not same_bytes(now, then) for now, then in pairs)
