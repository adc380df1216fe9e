"""What explain uses of PyTorch's private Python interface."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .features import lookup

_python_dispatch = lookup("torch.utils._python_dispatch:")
TorchDispatchMode: Any = lookup("torch.utils._python_dispatch:TorchDispatchMode", object)

# Whether torch.compile can be told to work under a dispatch mode.
COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")

# What a compiled graph calls as it enters `torch.func.grad`, what it calls for a checkpoint, and its node.
DISABLES_HOOKS = "_saved_tensors_hooks_disable"
CHECKPOINTS = "tag_activation_checkpoint"
COMPILED_NODE = "CompiledFunctionBackward"

# The code of the frame in which a module is being called. Its `self` is the module.
MODULE_CALL = lookup("torch.nn:Module._call_impl.__code__")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides operators from autograd and from every mode, some of which count or replay what they see."""
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes(), torch.no_grad():
        yield


def wraps_others(tensor: Tensor) -> bool:
    """Whether a tensor is of a subclass that holds its values in some other way."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wrapper(tensor: Tensor) -> bool:
    """Likewise, or one of torch.func's."""
    functorch: Any = torch._C._functorch
    is_batched = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    return is_batched or wraps_others(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """Those that hold the values of a sparse tensor, or of a wrapper such as DTensor."""
    if _python_dispatch.is_traceable_wrapper_subclass(tensor):
        found = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        return {name: inner for name, inner in found.items() if isinstance(inner, Tensor)}
    if wraps_others(tensor) or tensor.layout in (torch.strided, torch._mkldnn):  # type: ignore[attr-defined]
        return {}
    return {"values": tensor._values() if tensor.layout == torch.sparse_coo else tensor.detach().values()}


def address(tensor: Tensor) -> int:
    """Of the tensor itself, not of its values."""
    return tensor._cdata


def versions(tensors: Sequence[Tensor]) -> list[int]:
    with torch._C.DisableTorchFunction():
        return [_version_or_zero(tensor) for tensor in tensors]


def _version_or_zero(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made under inference_mode
        return 0


def grad_fn(tensor: Tensor) -> Any:
    """None also for a view whose history can no longer be worked out."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_locked_view(tensor: Tensor) -> bool:
    autograd: Any = torch._C._autograd
    return tensor._is_view() and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT


def is_from_split(view: Tensor) -> bool:
    autograd: Any = torch._C._autograd
    return autograd._get_creation_meta(view) == autograd.CreationMeta.MULTI_OUTPUT_NODE


def hooks_of(tensor: Tensor) -> Any:
    """The table of a tensor's hooks, which is empty again once they have been removed."""
    return tensor._backward_hooks


def is_in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def mutated_cache_entry(error: BaseException) -> tuple[Tensor, int]:
    """The tensor of which selective checkpointing complains, and the version at which it was cached."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_locals["self"].val, frame.f_locals["self"].version


def function_of(node: object) -> Any:
    """The custom Function whose node this is, or None."""
    return getattr(node, "_forward_cls", None)


def arrives_unchanged(gradient: Tensor, node: Any, index: int) -> bool:
    """The engine sums a gradient over what was broadcast, and casts it."""
    expected = node._input_metadata[index]
    return not expected.is_nested_tensor and (gradient.shape, gradient.dtype) == (tuple(expected.shape), expected.dtype)


def will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf whose gradient `autograd.grad` returns
        return True


def current_node() -> Any:
    """The autograd node now running, or None. For an in-place op on a view, the op's own if PyTorch shows it."""
    node = torch._C._current_autograd_node()
    return getattr(node, "_wrapped_node", node)


def uses_batch_statistics(node: object) -> bool:
    return getattr(node, "_saved_training", False) or "BatchNormWithUpdate" in type(node).__name__


def schema_arguments(operator: object) -> list[torch.Argument]:
    """None are known for a higher-order operator."""
    return operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else []


def stock_versioning(operator: Any) -> contextlib.AbstractContextManager[object]:
    """A foreach operator leaves the version bumps to the ops that it calls, which skip them under a dispatch mode."""
    if not operator.__name__.startswith("_foreach_"):
        return contextlib.nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
