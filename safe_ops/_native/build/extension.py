"""The C++ extension: its sources, its flags, and the name that ties a binary to them and to one build of torch."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

from . import CSRC, PACKAGE, BuildError, digest, units

NAME = "safe_ops._C"
FLAGS = [
    "-O2",
    "-g0",
    "-DNDEBUG",  # as torch is built: some of its classes have more members without it, and CFLAGS may drop it
    "-ffp-contract=off",  # a rebuilt tensor must have the bits of the first one
    "-fno-math-errno",
    "-fno-trapping-math",  # changes no value, and lets loops over channels be vectorised
    "-funswitch-loops",  # takes the test for streaming out of the inner loops
    "-fvisibility=hidden",
    "-Werror=switch",  # a switch over the activations must name every row of their table
    "-DAT_PER_OPERATOR_HEADERS",
    *(["-fopenmp"] if sys.platform == "linux" else []),
    # GCC 12 raises these two falsely, in its own intrinsics and in torch's SmallVector. Clang does not know them.
    "-Wno-maybe-uninitialized",
    "-Wno-stringop-overflow",
    "-Wno-unknown-warning-option",
    "-Wno-ignored-optimization-argument",
]


def sources(pattern: str = "*.cpp") -> list[Path]:
    return sorted(path for path in CSRC.rglob(pattern) if path.parent.name != "kernels")


def stamp() -> str:
    """Names the running torch. Two builds with one version number, such as pip's and conda's, get two names."""
    build = digest([], torch.version.git_version, str(torch.version.cuda), str(torch.compiled_with_cxx11_abi()))
    return f"torch-{torch.__version__}-{build[:6]}"


def source_key() -> str:
    """Names the sources and the flags, so that a binary which was made from others is never loaded."""
    return digest([*sources(), *sources("*.h")], *FLAGS)


def file_name(key: str | None = None) -> str:
    """It holds the stamp and the key, which so cannot part from the binary. `import` alone never finds one."""
    return f"_C.{stamp()}.{key or source_key()}{EXTENSION_SUFFIXES[0]}"


def file_name_for_this_machine() -> str:
    """A binary with one instruction set says so in its name, so that it is never taken for one with them all."""
    return file_name(f"{source_key()}.{units.instruction_set()}")


def cache_key() -> str:
    # One home directory may serve machines with different C libraries and processors.
    return digest([], *platform.libc_ver(), units.instruction_set(), file_name())


def first_import_units() -> list[units.Unit]:
    return units.for_this_machine(max(units.jobs() - 1, 1))  # the CPU's kernels keep one core busy


def check_tools() -> None:
    if sys.platform == "win32":
        raise BuildError("Windows is not supported. Use WSL.")
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        raise BuildError(
            f"no C++ compiler was found (looked for `{compiler}`). Install one, as with `apt install g++`, or set CXX."
        )
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        raise BuildError("Python.h was not found. Install Python's headers, as with `apt install python3-dev`.")
    if not sources():
        raise BuildError(f"the C++ sources are missing from {CSRC}. Reinstall safe_ops.")


def command(target: Path) -> tuple[list[str], dict[str, str]]:
    """The command line and environment that compile the extension to `target`, in a process of its own."""
    environment = {
        **os.environ,
        "SAFE_OPS_NATIVE": "off",
        "MAX_JOBS": str(units.jobs()),
        # The child must find this torch and this package, and ninja even if the environment is not activated.
        "PYTHONPATH": os.pathsep.join([*map(os.path.abspath, sys.path), str(PACKAGE.parent)]),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]),
    }
    return [sys.executable, "-m", f"{__package__}.command", str(target)], environment
