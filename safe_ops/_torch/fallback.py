"""The fallback's uses of PyTorch's private interface."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from . import raw_saved_groups, root, version
from .features import is_on, lookup

_C: Any = torch._C

# Before torch 2.9, Python cannot look at a saved tensor that fails its version check.
SHOWS_SAVED_TENSORS = lookup("torch:_C._autograd.SavedTensor.data") is not None


def is_ordinary(tensor: object) -> bool:
    """An ordinary strided tensor with memory behind it. The fallback takes no other, and none while it is off."""
    return (
        isinstance(tensor, Tensor)
        and is_on("fallback")
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and _C._has_storage(tensor)
        and not _C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_transformed() -> bool:
    return bool(torch.jit.is_tracing() or _C._are_functorch_transforms_active())


def count_modes() -> int:
    return _C._len_torch_dispatch_stack()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keeps operators out of a TorchScript trace."""
    state = _C._get_tracing_state()
    if state:
        _C._set_tracing_state(None)
    try:
        yield
    finally:
        if state:
            _C._set_tracing_state(state)


def identity(tensor: Tensor) -> int:
    return tensor._cdata


def may_be_saved(tensor: Tensor) -> bool:
    """Whether anything but Python objects, and a view's link to its base, holds this tensor's memory."""
    base, storage = root(tensor), tensor.untyped_storage()
    views = int(base is not tensor)
    uses = _C.TensorBase._use_count
    return uses(tensor) > 1 or uses(base) > 1 + views or _C._storage_Use_Count(storage._cdata) > 2 + views


def is_custom_function_view(tensor: Tensor) -> bool:
    meta = _C._autograd.CreationMeta.IN_CUSTOM_FUNCTION
    return tensor._base is not None and _C._autograd._get_creation_meta(tensor) == meta


def allow_writes(view: Tensor) -> None:
    _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)


def backward_id() -> int:
    return _C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    return _C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _backward_roots() -> list[Any]:
    """Autograd does not tell Python what it is differentiating, so this reads the arguments of the call."""
    code = torch.autograd.graph._engine_run_backward.__code__

    def roots_below(frame: FrameType | None) -> list[Any]:
        while frame is not None and frame.f_code is not code:
            frame = frame.f_back
        return list(frame.f_locals[code.co_varnames[0]]) if frame else []

    # A GPU's nodes run on a thread of autograd's own.
    return roots_below(sys._getframe()) or [r for frame in sys._current_frames().values() for r in roots_below(frame)]


def _backward_nodes() -> Iterator[Any]:
    pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in _backward_roots()]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(child for child, _ in node.next_functions)
            yield node


def stale_saved_tensors() -> Iterator[tuple[Any, int]]:
    """The running backward pass's saved tensors that fail their version check, and the version that each expects."""
    for node in _backward_nodes():
        for name, group in raw_saved_groups(node):
            if any(saved.unpack_hook is not None for saved in group):
                continue
            try:
                getattr(node, name.removeprefix("_raw" if hasattr(type(node), name.removeprefix("_raw")) else "_raw_"))
            except RuntimeError as error:
                yield from _blamed(group, str(error))


def _blamed(group: list[Any], error: str) -> list[tuple[Any, int]]:
    """Python learns a saved version from the error alone. Where that leaves any doubt, the error must stand."""
    found = re.search(r"(\[[\d, ]*\])\].* is at version (\d+); expected version (\d+) instead", error)
    if not found:
        return []
    written = [saved for saved in group if is_ordinary(saved.data) and version(saved.data) == int(found[2])]
    suspects = {saved.data.untyped_storage() for saved in written if str(list(saved.data.shape)) == found[1]}
    return [(saved, int(found[3])) for saved in written if {saved.data.untyped_storage()} == suspects]


def to_stock(keys: Any) -> Any:
    """The dispatch keys that lead past our autograd kernel to stock's, which serves "other" back ends too."""
    return (keys & _C._dispatch_keyset_full_after(_C.DispatchKey.AutogradOther)).add(_C.DispatchKey.AutogradOther)
