"""The uses of PyTorch's private Python interface. `explain`, the fallback and the compiler have a module each.

Any of it may be gone from a torch that we have not seen. `features` says what is then off.
"""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules import module as _module

from .features import is_on, lookup

if TYPE_CHECKING:
    BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
else:
    BatchNormBase = torch.nn.BatchNorm2d.__base__
NN_BUILTINS = lookup("torch:_C._nn")
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
Hooks = tuple[Callable[..., Any], Callable[..., Any]]

# The stack of saved-tensor hooks. These names keep PyTorch's own functions while a scope replaces them.
_autograd = lookup("torch:_C._autograd")
push_hooks = lookup("torch:_C._autograd._push_saved_tensors_default_hooks")
pop_hooks = lookup("torch:_C._autograd._pop_saved_tensors_default_hooks")
disable_hooks = lookup("torch:_C._autograd._saved_tensors_hooks_disable")
enable_hooks = lookup("torch:_C._autograd._saved_tensors_hooks_enable")
set_tracing = lookup("torch:_C._autograd._saved_tensors_hooks_set_tracing")
hooks_enabled = lookup("torch:_C._autograd._saved_tensors_hooks_is_enabled")

# If this torch cannot tell, the feature "compile" is off, and no caller counts as compiled.
_frame_callback = lookup("torch:_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)

# The method by which DataParallel makes a shallow copy of a module.
REPLICATE = "_replicate_for_data_parallel"

# The attribute of a checkpoint's pack hook that leads to the user's hooks round the checkpoint.
ENCLOSING_HOOKS = "_user_hooks"


def never_compile(*functions: Callable[..., Any], nor_callees: bool) -> None:
    """Where `torch.compile` would start a graph at one of these functions, it runs the function as it is.

    This is called at import, too early for `is_on("compile")`, which imports the compiler and warns of what is missing.
    """
    frames = lookup("torch:_C._dynamo.eval_frame")
    with contextlib.suppress(AttributeError):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy, assign = frames._FrameExecStrategy, frames.set_code_exec_strategy
        for function in functions:
            assign(function.__code__, strategy(skip, skip if nor_callees else default))


def run_while_tracing(function: Callable[..., Any]) -> None:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True


run_while_tracing(is_on)
never_compile(is_on, nor_callees=True)


def reconstruct(original: Any, reduced: Any) -> Any:
    """The shallow copy that `copy.copy` makes from what `__reduce_ex__` returned."""
    return copy._reconstruct(original, None, *reduced)  # type: ignore[attr-defined]


def is_exporting() -> bool:
    """In torch 2.11, `torch.compile` takes `torch.compiler.is_exporting()` to be true."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def is_under_compile() -> bool:
    """Whether the caller was reached from a compiled function, so that what it calls next will be compiled."""
    return _frame_callback() not in (None, False)


function_modes = lookup("torch:overrides._get_current_function_mode_stack")


def has_function_mode(kind: type) -> bool:
    return any(type(mode) is kind for mode in function_modes())


@functools.cache
def show_to_function_modes(functions: tuple[Callable[..., Any], ...]) -> None:
    """The compiler shows a mode only the functions on its list, which lacks some that a mode sees in eager code."""
    importlib.import_module("torch._dynamo.variables.torch").get_overridable_functions().update(functions)


def with_side_effects(function: Callable[[Any], None], argument: object) -> None:
    """The compiler forbids side effects inside a checkpoint, even those that are undone before it ends."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, argument)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def calls_are_intercepted() -> bool:
    """Whether `Module.__call__` has been replaced, as it is while fx traces. With fusion off, it may have been."""
    return not is_on("fusion") or torch.nn.Module.__call__ is not torch.nn.Module._wrapped_call_impl


def top_hooks() -> Hooks | None:
    return _autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")] if is_on("sparing") else []


def raw_saved_groups(node: object) -> Iterator[tuple[str, list[Any]]]:
    """What an autograd node has saved, still packed, by attribute."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            found = getattr(node, name)
        except RuntimeError:  # a list that backward has freed already
            continue
        yield name, [saved for saved in (found if isinstance(found, tuple) else [found]) if saved is not None]


def raw_saved_tensors(node: object) -> list[object]:
    """The extension calls this."""
    return [saved for _, group in raw_saved_groups(node) for saved in group]


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def root(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_observed(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than run its class's `forward`. With fusion off, it may."""
    return bool(
        not is_on("fusion")
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or module.__dict__.get("_compiled_call_impl") is not None
        or "forward" in module.__dict__
    )


class ForHookedModules:
    """An attribute of modules that reads as None, unless the module has forward hooks: then `choose` gives it.

    It is read at every call of every module in the process, so the common case calls no other function.
    """

    def __init__(self, choose: Callable[[torch.nn.Module], Any]) -> None:
        self._choose = choose

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is not None and (
            module._forward_hooks
            or module._forward_pre_hooks
            or _module._global_forward_hooks
            or _module._global_forward_pre_hooks
        ):
            return self._choose(module)
        return None


def has_hooks_after_forward(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or _module._global_forward_hooks)


def forward_hook_tables(module: torch.nn.Module) -> list[tuple[dict[int, Any], bool]]:
    """Each table of hooks that a call of the module runs, and whether it does so after `forward`."""
    before, after = (
        (_module._global_forward_pre_hooks, module._forward_pre_hooks),
        (_module._global_forward_hooks, module._forward_hooks),
    )
    return [*((hooks, False) for hooks in before), *((hooks, True) for hooks in after)]


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def has_forward(module: torch.nn.Module) -> bool:
    return type(module).forward is not torch.nn.Module.forward or "forward" in module.__dict__
