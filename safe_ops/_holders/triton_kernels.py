"""Keeps Triton from setting off the barrier of a tensor that a kernel only reads.

Its launcher takes a mutable pointer to every argument. What the kernel does with each shows in its compiled form.
"""

import functools
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .._native.interface import Extension
from .._torch import patches

# The operations that make a pointer from pointers, and do nothing else with them.
_ADDRESSING = {
    *("tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.expand_dims", "tt.make_tensor_ptr", "tt.reshape"),
    *("tt.splat", "tt.trans", "arith.select"),
}
_VALUE = re.compile(r"%[\w.$-]+")
_OPERATION = re.compile(r'\s*(?:(%[^=]*)=)?\s*"?([\w.]*)(.*)')

_only_read: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def only_loaded_from(code: str) -> list[bool]:
    """For each argument of a kernel in Triton's IR, whether it is a pointer that leads to nothing but loads.

    Any other use counts as a write. That includes passing it to a function, or carrying it round a loop.
    """
    header, *body = code.partition("tt.func public")[2].splitlines() or [""]
    arguments = re.findall(r"(%[\w.$-]+): (!tt\.ptr)?", header)
    origins = {name: {name} for name, is_pointer in arguments if is_pointer}
    written: set[str] = set()
    for line in body:
        parts = _OPERATION.match(line)
        assert parts
        used = set().union(*(origins.get(value, ()) for value in _VALUE.findall(parts[3])))
        if parts[2] in _ADDRESSING:
            origins.setdefault(parts[1].strip(), set()).update(used)
        elif parts[2] != "tt.load":
            written |= used
    return [bool(is_pointer) and name not in written for name, is_pointer in arguments]


def _names_only_read(kernel: Any) -> frozenset[str]:
    if not hasattr(kernel, "asm"):  # it is being compiled elsewhere
        return frozenset()
    if kernel not in _only_read:
        passed = {name: kind for name, kind in kernel.src.signature.items() if kind != "constexpr"}
        verdicts = only_loaded_from(kernel.asm.get("ttir", ""))
        # A tuple or a descriptor stands for several arguments, and hides its tensors.
        is_plain = all(isinstance(kind, str) and not kind.startswith("tensordesc") for kind in passed.values())
        pairs = zip(passed, verdicts, strict=True) if is_plain and len(passed) == len(verdicts) else ()
        _only_read[kernel] = frozenset(name for name, is_only_read in pairs if is_only_read)
    return _only_read[kernel]


def _launch(extension: Extension, stock: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    values = [*args, *kwargs.values()]
    if function.pre_run_hooks or not extension.any_watched(values):
        return stock(function, *args, **kwargs)
    # Warming up finds or compiles the kernel for these arguments, and launches nothing.
    kernel = extension.while_reading(values, lambda: stock(function, *args, **{**kwargs, "warmup": True}))
    if kwargs["warmup"]:
        return kernel
    only_read = _names_only_read(kernel)
    if not only_read:
        return stock(function, *args, **kwargs)
    for name, value in [*zip(function.arg_names, args, strict=False), *kwargs.items()]:
        if name not in only_read and hasattr(value, "data_ptr"):
            value.data_ptr()
    return extension.while_reading(values, lambda: stock(function, *args, **kwargs))


@functools.cache
def _install(extension: Extension, owner: type) -> None:
    stock = getattr(owner, patches.TRITON_LAUNCH[2])

    @functools.wraps(stock)
    def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _launch(extension, stock, function, *args, **kwargs)

    setattr(owner, patches.TRITON_LAUNCH[2], run)


def install_if_imported(extension: Extension) -> None:
    if owner := getattr(sys.modules.get(patches.TRITON_LAUNCH[0]), patches.TRITON_LAUNCH[1], None):
        _install(extension, owner)
