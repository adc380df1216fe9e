"""Finds or builds the extension for the running torch, and otherwise falls back to plain PyTorch."""

import importlib.util
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import _build, _plain
from ._build import BuildError, cache, extension


def do_without(what: str, reason: object) -> None:
    """Warns that native code is missing, or raises if the user has asked for that."""
    if _build.mode() == "required":
        raise RuntimeError(f"safe_ops cannot use {what}, and SAFE_OPS_NATIVE=required forbids the fallback: {reason}")
    warnings.warn(
        f"safe_ops cannot use {what}: {reason} Until then it runs on plain PyTorch, which is still free of conflicts "
        "but is slower and saves no memory.",
        RuntimeWarning,
        stacklevel=2,
    )


def _open(path: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(extension.NAME, path)
    module = sys.modules[extension.NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_extension() -> ModuleType:
    bundled = _build.PACKAGE / extension.file_name()
    if bundled.exists():
        try:
            return _open(bundled)
        except ImportError as error:  # as when a wheel was made on a newer system
            why = f"the installed binary does not load: {error}"
    else:
        others = ", ".join(sorted(path.name for path in _build.PACKAGE.glob("_C.*")))
        why = f"the installed binary is for another torch or Python: {others}" if others else "none is installed"
    cached = cache.root() / extension.cache_key() / extension.file_name()
    if not cached.exists():
        extension.check_tools()
        message = f"compiling the C++ extension for torch {torch.__version__} ({why}). This takes a few minutes, once."
        cache.build_once(cached, extension.command, message)
    try:
        return _open(cached)
    except ImportError as error:
        raise BuildError(f"its binary does not load ({error}). Delete {cached.parent} to compile it again.") from error


def _load() -> tuple[Any, str | None]:
    if _build.mode() == "off":
        return _plain, "SAFE_OPS_NATIVE is off."
    try:
        return _load_extension(), None
    except BuildError as error:
        reason = str(error)
    do_without("its C++ extension", reason)
    return _plain, reason


# The extension, or else its stand-in and the reason.
native, why_plain = _load()
binary: Path | None = None if why_plain else Path(native.__file__)
