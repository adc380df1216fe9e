"""What `patch()` and `convert` change in stock operators, beyond guarding what they save."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _activations, _torch
from .._torch import fallback as internals
from .._torch import patches
from .hooked_view import unlock_hooked_view


def _before_write(target: Tensor, *others: Any) -> tuple[Any, ...]:
    unlock_hooked_view(target)
    return target, *others


def _before_batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *others: Any
) -> tuple[Any, ...]:
    """In eval, backward reads the running statistics, which a training call updates without bumping a version."""
    if not training and mean is not None and variance is not None:
        mean, variance = mean.clone(), variance.clone()
    return input, weight, bias, mean, variance, training, *others


def _kernel(operator: Any, prepare: Callable[..., Any], is_routing: Callable[[], bool]) -> Callable[..., Any]:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and is_routing() and internals.is_ordinary(args[0]):
            args = prepare(*args)
        # Python is handed a wrapped number as a plain one, which only the overload for scalars takes back.
        is_number = operator is torch.ops.aten.add_.Tensor and not isinstance(args[1], Tensor)
        overload = torch.ops.aten.add_.Scalar if is_number else operator
        return overload.redispatch(internals.to_stock(keys), *args, **kwargs)

    _torch.never_compile(kernel, nor_callees=True)
    return kernel


@functools.cache  # which also keeps the library, and with it the kernels, alive
def _intercept(
    operators: tuple[Any, ...], prepare: Callable[..., Any], is_routing: Callable[[], bool]
) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for operator in operators:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(operator, _kernel(operator, prepare, is_routing), key, with_keyset=True)
    return library


@functools.cache
def install(is_routing: Callable[[], bool]) -> None:
    aten, construct = torch.ops.aten, getattr(*patches.BACKWARD_HOOK_INIT)
    writers = (aten.add_.Tensor, *{getattr(aten, f"{row.operator}_").default for row in _activations.TABLE})
    _intercept((aten.batch_norm.default,), _before_batch_norm, is_routing)

    # Python in front of `add_` slows every optimizer step, and `torch.func` cannot pass it a number. So the writers
    # are left alone until a module with a backward hook runs.
    def on_backward_hook(*args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and is_routing():
            _intercept(writers, _before_write, is_routing)
        construct(*args, **kwargs)

    setattr(*patches.BACKWARD_HOOK_INIT, on_backward_hook)
