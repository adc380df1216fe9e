"""Finds or builds the extension for the running torch, and otherwise steps down: to the fallback, or to stock."""

import fnmatch
import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Any, cast

import torch

from .. import _fallback
from .._torch import features, versions
from . import assumptions, build
from .build import BuildError, cache
from .build import extension as build_extension
from .interface import Extension, Native


def do_without(what: str, reason: object, saves_memory: bool = False) -> None:
    """Warns that native code is missing, or raises if the user has asked for that."""
    if build.mode() == "required":
        raise RuntimeError(f"safe_ops cannot use {what}, and SAFE_OPS_NATIVE=required forbids the fallback: {reason}")
    memory = "" if saves_memory else ", and takes more memory than stock PyTorch, since it copies every saved tensor"
    warnings.warn(
        f"safe_ops cannot use {what}: {reason} Until then it runs on plain PyTorch, which is still free of conflicts "
        f"but is slower{memory}.",
        RuntimeWarning,
        stacklevel=2,
    )


def _open(path: Path) -> Extension:
    spec: Any = importlib.util.spec_from_file_location(build_extension.NAME, path)
    module = sys.modules[build_extension.NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast(Extension, module)


def _why_none_fits() -> str:
    others = sorted(path.name for path in build.PACKAGE.glob("_C.*"))
    if any(fnmatch.fnmatch(name, build_extension.file_name(f"{build_extension.source_key()}.*")) for name in others):
        return "the installed binary is for another instruction set"
    if any(fnmatch.fnmatch(name, build_extension.file_name("*")) for name in others):
        return "the sources have changed since the installed binary was built"
    return (
        f"the installed binary is for another torch or Python: {', '.join(others)}" if others else "none is installed"
    )


def _load_extension() -> Extension:
    name = build_extension.file_name()
    bundled = build.PACKAGE / name
    if not bundled.exists():
        bundled = build.PACKAGE / build_extension.file_name_for_this_machine()
    if bundled.exists():
        try:
            return _open(bundled)
        except ImportError as error:  # as when a wheel was made on a newer system
            why = f"the installed binary does not load: {error}"
    else:
        why = _why_none_fits()
    cached = cache.root() / build_extension.cache_key() / name
    if not cached.exists():
        build_extension.check_tools()
        message = f"compiling the C++ extension for torch {torch.__version__} ({why}). This is done once."
        cache.build_once(cached, build_extension.command, message, len(build_extension.first_import_units()))
    try:
        return _open(cached)
    except ImportError as error:
        raise BuildError(f"its binary does not load ({error}). Delete {cached.parent} to compile it again.") from error


def _broken(experiments: assumptions.Experiments, native: Native) -> str | None:
    return assumptions.first_broken(experiments, native) if versions.is_newer_than_tested() else None


def _checked(found: Extension) -> tuple[Extension | None, str | None]:
    """A failure leads to stock and not to the fallback, which does not protect what hooks keep."""
    if reason := _broken(assumptions.EXTENSION, found):
        features.turn_off("operators", reason)
        return None, reason
    if reason := _broken(assumptions.RECIPES, found):
        features.turn_off("recomputation", reason)
    return found, None


def _load() -> tuple[Extension | None, str | None]:
    if reason := features.why_off("operators"):
        return None, reason
    try:
        if build.mode() != "off":
            return _checked(_load_extension())
        reason = "SAFE_OPS_NATIVE is off."
    except BuildError as error:
        reason = str(error)
    unusable = features.why_off("fallback") or features.why_off("guard") or _broken(assumptions.GUARD, _fallback)
    if unusable:  # which has a warning of its own
        features.turn_off("operators", f"there is no extension, and {unusable}")
    if build.mode() == "required" or (build.mode() == "auto" and not unusable):
        do_without("its C++ extension", reason)
    return None, reason


extension, why_fallback = _load()
native: Native = _fallback
if extension is not None:
    native = extension
