"""Gives each GPU the CUDA kernels on its first use, once they have passed a short check on it."""

import ctypes
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from . import _build, _loader
from ._build import BuildError, cache, cuda
from ._loader import native


class _Checker(threading.local):
    active = False


_checker = _Checker()
_lock = threading.Lock()
# For each device that has been prepared, why it has no kernels, or None.
_problems: dict[torch.device, str | None] = {}


def prepare_on_first_use() -> None:
    # The extension asks, since under patch() a call reaches it through the dispatcher without passing through Python.
    if _loader.binary:
        native.on_first_use("cuda", prepare)


def prepare(device: torch.device) -> bool:
    """Returns whether the matter is settled. Until it is, every call on the device comes here first."""
    if _checker.active or _is_capturing(device):
        return False
    with _lock:
        problem = _problems[device] if device in _problems else _install(device)
        is_news = problem not in _problems.values()
        _problems[device] = problem
    if problem and (is_news or _build.mode() == "required"):
        _loader.do_without("its CUDA kernels", problem)
    return True


def prepare_unchecked(device: torch.device) -> None:
    """For a caller that is about to make a fuller check of its own."""
    try:
        native.set_backend(device, _backend(device))
        _problems[device] = None
    except BuildError:
        prepare(device)  # which gives the warning


def libraries() -> list[Path]:
    """Every CUDA library that has been built: by the install, and since."""
    cached = cache.root().glob(f"cuda-{cuda.source_key()}-*/{cuda.PATTERN}")
    return [*sorted(_build.PACKAGE.glob(cuda.PATTERN)), *sorted(cached)]


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _library(capability: tuple[int, int]) -> Path:
    for library in libraries():
        if cuda.runs_on(library, capability):
            return library
    cuda.find_nvcc()
    name = "sm_{}{}".format(*capability)
    target = cache.root() / f"cuda-{cuda.source_key()}-{name}" / cuda.file_name([name])
    message = f"compiling the CUDA kernels for {name}. This takes up to a minute, once."
    cache.build_once(target, lambda product: (cuda.command([name], product), None), message)
    return target


def _backend(device: torch.device) -> int:
    if not torch.version.cuda:
        raise BuildError("they need an NVIDIA GPU, and this torch is built for another kind.")
    library = _library(torch.cuda.get_device_capability(device))
    try:
        entry = ctypes.CDLL(str(library)).safe_ops_backend
    except OSError as error:
        raise BuildError(f"the library does not load ({error}). Delete {library} to compile it again.") from error
    entry.restype = ctypes.c_void_p
    return entry()


def _install(device: torch.device) -> str | None:
    try:
        backend = _backend(device)
    except BuildError as error:
        return str(error)
    check = importlib.import_module("safe_ops._check")  # it is built on the ops, which are built on this module

    def first_failure() -> object:
        _checker.active = True
        # The first use may come on autograd's thread for this GPU, which then could not run the check's backward.
        with torch.autograd.set_multithreading_enabled(False):
            return next((result for result in check.quick(device) if not result.passed), None)

    failure: object = "interrupted"
    native.set_backend(device, backend)
    try:
        # A new thread is free of the caller's autocast, grad mode, saved-tensor hooks and place in the dispatcher.
        with ThreadPoolExecutor(1) as thread:
            failure = thread.submit(first_failure).result()
    finally:
        if failure:
            native.set_backend(device, 0)
    if not failure:
        return None
    return (
        f"they failed their self-check on {device} ({failure}). "
        f"Please report this, with the output of `python -m safe_ops check --device {device}`."
    )
