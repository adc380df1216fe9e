"""The program's outermost calls of modules, with what it takes to make them again."""

import copy
import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ..._explain.saved import is_readable, storage_of
from ..._guard import scope
from ..._torch import explain as private
from ..._torch import frames, patches, profiling
from ..copies import fresh
from . import census

_TOKEN = "safe_ops: call"  # among a frame's locals, since its address may be used again
_stock_set_autocast = getattr(*patches.SET_AUTOCAST)


class Stored:
    """A copy of an input, in memory that none of PyTorch's allocators counts."""

    def __init__(self, tensor: Tensor) -> None:
        self._device, self._requires_grad = tensor.device, tensor.requires_grad
        strides = torch.empty_like(tensor, device="meta").stride()
        room = bytearray(max(math.prod(tensor.shape), 1) * tensor.element_size())
        self._values = torch.frombuffer(room, dtype=tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    def restored(self) -> Tensor:
        """It has a history if it needs a gradient, so that the model may overwrite it."""
        tensor = self._values.to(self._device, copy=True)
        return tensor.requires_grad_().clone() if self._requires_grad else tensor


def _copied(value: Any) -> Any:
    return fresh(value) if isinstance(value, Tensor) else copy.deepcopy(value)


class Setting(NamedTuple):
    autocast: dict[str, torch.dtype]  # by type of device
    scope: scope.Settings | None
    had_gradients: bool
    training: tuple[bool, ...]  # of each module


@dataclasses.dataclass(eq=False)
class Example:
    """It stands for all calls of a module on inputs of the same shapes."""

    module: torch.nn.Module
    leaves: list[Any]  # of (args, kwargs), with a `Stored` for each ordinary tensor
    structure: Any
    setting: Setting
    is_compiled: bool

    def inputs(self) -> Any:
        """A new copy, which the model may change."""
        leaves = [each.restored() if isinstance(each, Stored) else _copied(each) for each in self.leaves]
        return profiling.pytree.tree_unflatten(leaves, self.structure)


@dataclasses.dataclass(eq=False)
class Call:
    example: Example | None
    batch: int | None
    inputs: dict[census.Place, int]  # the bytes of each


class ModelCalls:
    def __init__(self, keeps_inputs: bool) -> None:
        self.of_node: dict[int, Call] = {}  # by sequence number
        self.any_compiled = False
        self._examples: dict[object, Example] | None = {} if keeps_inputs else None
        self._autocast = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda", "xpu", "mps")}

    def set_autocast(self, *arguments: Any) -> None:
        """Stands in for torch's, since autocast reads as off inside the operators that it has taken."""
        _stock_set_autocast(*arguments)
        self._autocast[arguments[0] if len(arguments) > 1 else "cuda"] = arguments[-1]

    def note_node(self, sequence: int) -> None:
        # A list of the whole stack would hold this frame, and that cycle would keep the program's tensors alive.
        calls = [frame for frame in frames.stack() if frame.f_code is private.MODULE_CALL]
        if not calls or _torch.is_in_backward():
            return
        names = calls[-1].f_locals
        if _TOKEN not in names:
            is_compiled = any(profiling.runs_compiled_code(frame) for frame in frames.stack())
            self.any_compiled = self.any_compiled or is_compiled
            with private.unobserved():
                names[_TOKEN] = self._call(names["self"], (names["args"], names["kwargs"]), is_compiled)
        if names[_TOKEN]:
            self.of_node[sequence] = names[_TOKEN]

    def _call(self, module: torch.nn.Module, inputs: Any, is_compiled: bool) -> Call | None:
        """None for a module with no weights, such as a loss."""
        weights = list(module.parameters())
        if not weights:
            return None
        leaves, structure = profiling.pytree.tree_flatten(inputs)
        tensors = [each for each in leaves if isinstance(each, Tensor) and not each.is_nested]
        batch = next((len(each) for each in tensors if each.dim()), None)
        first = next(iter([*inputs[0], *inputs[1].values()]), None)
        if isinstance(first, list) and first and all(isinstance(each, Tensor) for each in first):
            batch = len(first)  # as a detector takes its images
        sizes = {
            held.place: each.nbytes
            for each in tensors
            if storage_of(each) is not None
            for held in census.storages([each])
        }
        if self._examples is None:
            return Call(None, batch, sizes)
        setting = Setting(
            {kind: torch.get_autocast_dtype(kind) for kind, enabled in self._autocast.items() if enabled},
            scope.current(),
            any(weight.is_leaf and weight.grad is not None for weight in weights),
            tuple(each.training for each in module.modules()),
        )
        key = id(module), str(setting), tuple((each.shape, each.dtype, each.requires_grad) for each in tensors)
        if key not in self._examples:
            stored = [Stored(each) if isinstance(each, Tensor) and is_readable(each) else each for each in leaves]
            self._examples[key] = Example(module, stored, structure, setting, is_compiled)
        return Call(self._examples[key], batch, sizes)
