"""Gives each GPU the CUDA kernels on its first use, once they have passed a short check on it."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from . import build, loader
from .build import BuildError, cuda

# Runs the ops on a device, and describes the first wrong result, if there is one.
SelfCheck = Callable[[torch.device], str | None]


class _Checker(threading.local):
    active = False


_checker = _Checker()
_lock = threading.Lock()
# For each device that has been prepared, why it has no kernels, or None.
_problems: dict[torch.device, str | None] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def prepare_on_first_use(self_check: SelfCheck) -> None:
    # The extension asks, since under patch() a call reaches it through the dispatcher without passing through Python.
    if loader.extension:
        cuda.source()
        loader.extension.on_first_use("cuda", lambda device: prepare(device, self_check))


def prepare(device: torch.device, self_check: SelfCheck) -> bool:
    """Returns whether the matter is settled. Until it is, every call on the device comes here first."""
    if _checker.active or _is_capturing(device):
        return False
    with _lock:
        problem = _problems[device] if device in _problems else _install(device, self_check)
        is_news = problem not in _problems.values()
        _problems[device] = problem
    if problem and (is_news or build.mode() == "required"):
        loader.do_without("its CUDA kernels", problem, saves_memory=True)
    return True


def prepare_unchecked(device: torch.device) -> None:
    """For a caller that is about to make a fuller check of its own."""
    try:
        _set_backend(device, _backend(device))
        _problems[device] = None
    except BuildError:
        prepare(device, lambda device: None)  # which fails in the same way, and gives the warning


def _set_backend(device: torch.device, address: int) -> None:
    assert loader.extension
    loader.extension.set_backend(device, address)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _backend(device: torch.device) -> int:
    assert loader.extension
    architecture = cuda.architecture_for(torch.cuda.get_device_capability(device))
    try:
        return loader.extension.cuda_backend("libcuda.so.1", device.index, lambda name: _kernel(name, architecture))
    except RuntimeError as error:
        raise BuildError(f"{error}.") from error


def _kernel(name: str, architecture: str) -> bytes:
    try:
        return cuda.kernel(name, architecture)
    except BuildError as error:
        raise RuntimeError(f"safe_ops: could not compile the CUDA kernel '{name}': {error}") from error


def _install(device: torch.device, self_check: SelfCheck) -> str | None:
    try:
        backend = _backend(device)
    except BuildError as error:
        return str(error)

    def first_failure() -> object:
        _checker.active = True
        # The first use may come on autograd's thread for this GPU, which then could not run the check's backward.
        with torch.autograd.set_multithreading_enabled(False):
            return self_check(device)

    failure: object = "interrupted"
    _set_backend(device, backend)
    try:
        # A new thread is free of the caller's autocast, grad mode, saved-tensor hooks and place in the dispatcher.
        with ThreadPoolExecutor(1) as thread:
            failure = thread.submit(first_failure).result()
    finally:
        if failure:
            _set_backend(device, 0)
    if not failure:
        return None
    return (
        f"they failed their self-check on {device} ({failure}). "
        f"Please report this, with the output of `python -m safe_ops check --device {device}`."
    )
