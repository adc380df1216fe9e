"""Gives each GPU the CUDA kernels, and checks each family of them on it just before an op first needs that family."""

import functools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from . import build, loader
from .build import BuildError, cache, cuda, units


class Use(NamedTuple):
    """The kernels that one check vouches for. See csrc/launch/families.h."""

    device: torch.device
    dtype: torch.dtype
    family: str
    general: bool


# Runs the ops of a use, and describes the first wrong result, if there is one. With too little memory it raises
# torch.OutOfMemoryError.
SelfCheck = Callable[[Use], str | None]


class _Thread(threading.local):
    is_checking = False
    wanted: set[tuple[str, str]] | None = None  # in a dry run, the name and architecture of each kernel left out


_log = logging.getLogger("safe_ops")
_thread = _Thread()
_lock = threading.Lock()
# For each device that has been prepared, why it has no kernels, or None.
_problems: dict[torch.device, str | None] = {}
_passed: set[Use] = set()
_put_off: set[Use] = set()
_unchecked: set[torch.device] = set()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def prepare_on_first_use(self_check: SelfCheck, device_type: str = "cuda") -> None:
    # The extension asks, since under patch() a call reaches it through the dispatcher without passing through Python.
    if loader.extension:
        cuda.source()
        loader.extension.on_first_use(device_type, _prepare)
        loader.extension.before_each_family(device_type, lambda *use: _may_run(Use(*use), self_check))


def prepare_unchecked(device: torch.device) -> None:
    """For a caller that is about to make a fuller check of its own."""
    _unchecked.add(device)
    _problems.pop(device, None)
    _prepare(device)


def has_put_off_a_check(device: torch.device) -> bool:
    """Then some ops on it have no kernels for now."""
    return any(use.device == device for use in tuple(_put_off))


def compile_for(work: Callable[[], object]) -> None:
    """Compiles on all cores the kernels that `work` needs. It is run without them, so its results mean nothing."""
    wanted: set[tuple[str, str]] = set()
    _thread.wanted = wanted
    try:
        with torch.autograd.set_multithreading_enabled(False):  # backward must run on this thread too
            work()
    finally:
        _thread.wanted = None
    with ThreadPoolExecutor(units.jobs()) as pool:
        for kernel in sorted(wanted, key=lambda each: "General" not in each[0]):  # those take longest
            pool.submit(_image, *kernel)  # one that does not compile raises again when it is launched


def _prepare(device: torch.device) -> bool:
    """Until this has returned, every call on the device comes here first."""
    if _thread.is_checking:
        return True
    with _lock:
        if device not in _problems:
            try:
                _set_backend(device, _backend(device))
                _problems[device] = None
            except BuildError as error:
                _do_without(device, str(error))
        elif problem := _problems[device]:
            _do_without(device, problem)
    return True


def _may_run(use: Use, self_check: SelfCheck) -> bool | None:
    """None lets the check's own calls through, and vouches for nothing."""
    if _thread.is_checking:
        return None
    if use.device in _unchecked:
        return True
    with _lock:
        if use not in _passed and (problem := _problems[use.device] or _check(use, self_check)):
            _do_without(use.device, problem)
    return use in _passed


def _check(use: Use, self_check: SelfCheck) -> str | None:
    """Passes the use, puts it off, or says what is wrong."""
    if _is_capturing(use.device):
        _put_off.add(use)
        return None

    def first_failure() -> str | None:
        _thread.is_checking = True
        compile_for(lambda: self_check(use))
        # The first use may come on autograd's thread for this GPU, which then could not run the check's backward.
        with torch.autograd.set_multithreading_enabled(False):
            return self_check(use)

    _log.info("safe_ops: checking the CUDA kernels for %s in %s on %s.", use.family, use.dtype, use.device)
    try:
        # A new thread is free of the caller's autocast, grad mode, saved-tensor hooks and place in the dispatcher.
        with ThreadPoolExecutor(1) as thread:
            failure = thread.submit(first_failure).result()
    except torch.OutOfMemoryError:
        _put_off.add(use)
        _say_once(f"{use.device} has no memory free to check a kernel, so PyTorch's own runs until there is some.")
        return None
    _put_off.discard(use)
    if not failure:
        _passed.add(use)
        return None
    return (
        f"they failed their self-check on {use.device} ({failure}). "
        f"Please report this, with the output of `python -m safe_ops check --device {use.device}`."
    )


def _do_without(device: torch.device, problem: str) -> None:
    is_news, is_error = problem not in _problems.values(), build.mode() == "required"
    _problems[device] = problem
    if not is_error:  # otherwise the next op must come back here, to raise too
        _set_backend(device, 0)
    if is_news or is_error:
        loader.do_without("its CUDA kernels", problem, saves_memory=True)


@functools.cache
def _say_once(message: str) -> None:
    _log.warning("safe_ops: %s", message)


def _set_backend(device: torch.device, address: int) -> None:
    assert loader.extension
    loader.extension.set_backend(device, address)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def _backend(device: torch.device) -> int:
    assert loader.extension
    architecture = cuda.architecture_for(torch.cuda.get_device_capability(device))
    try:
        return loader.extension.cuda_backend("libcuda.so.1", device.index, lambda name: _kernel(name, architecture))
    except RuntimeError as error:
        raise BuildError(f"{error}.") from error


def _kernel(name: str, architecture: str) -> bytes | None:
    if not cuda.kept(name, architecture):
        _say_once(
            f"compiling each CUDA kernel for {architecture} as it is first needed, which slows the first step. "
            f"This is done once, and the results are kept in {cache.root()}."
        )
    if _thread.wanted is None:
        return _image(name, architecture)
    _thread.wanted.add((name, architecture))
    return None


@functools.cache  # for when the cache on disk cannot be written
def _image(name: str, architecture: str) -> bytes:
    try:
        return cuda.kernel(name, architecture)
    except BuildError as error:
        raise RuntimeError(f"safe_ops: could not compile the CUDA kernel '{name}': {error}") from error
