"""NVRTC, the compiler that every CUDA build of torch brings along."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from . import BuildError


class Output(NamedTuple):
    image: bytes  # machine code for an "sm_" architecture, and PTX for a "compute_" one
    log: str


def _places() -> list[Path]:
    """Where pip, torch's self-contained wheels and conda put it."""
    beside_torch = Path(torch.__file__).parent
    sites = dict.fromkeys([beside_torch.parent, *map(Path, sys.path)])
    from_pip = [folder for site in sites for folder in sorted(site.glob("nvidia/*/lib"))]
    return [*from_pip, beside_torch / "lib", Path(sys.prefix, "lib")]


@functools.cache
def _library() -> ctypes.CDLL:
    if not torch.version.cuda:
        raise BuildError("they need an NVIDIA GPU and a CUDA build of torch.")
    major = torch.version.cuda.partition(".")[0]
    name = f"libnvrtc.so.{major}"
    try:
        for folder in _places():
            if (folder / name).exists():
                # It opens these by name, and does not always look beside itself.
                for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
                    ctypes.CDLL(str(builtins))
                return ctypes.CDLL(str(folder / name))
        return ctypes.CDLL(name)
    except OSError as error:
        raise BuildError(f"NVRTC, which comes with torch, does not load ({error}). Reinstall torch.") from error


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def architectures() -> list[int]:
    """Those that it can compile for, in ascending order: 90 stands for sm_90."""
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(numbers)
    return list(numbers)


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_source(source: str, architecture: str, options: Sequence[str]) -> Output:
    library, program = _library(), ctypes.c_void_p()
    words = [word.encode() for word in (f"--gpu-architecture={architecture}", *options)]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"safe_ops.cu", 0, None, None)
    try:
        status = library.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildError(f"NVRTC {version()} failed with status {status} for {architecture}: {log}")
        return Output(_fetch(program, "CUBIN" if architecture.startswith("sm_") else "PTX"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
