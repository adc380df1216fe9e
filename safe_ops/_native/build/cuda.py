"""The CUDA kernels. Each is compiled when it is first used, and includes no header of PyTorch's or of CUDA's.

An architecture is written as NVIDIA writes it: "sm_90" is machine code, and "compute_90" is PTX for that GPU and later.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from . import CSRC, PACKAGE, BuildError, cache, digest, nvrtc, units

ENTRY = CSRC / "cuda" / "kernels" / "entry.cu"
PREBUILT = "_kernels"  # the folder in the package
FLAGS = [
    "--std=c++17",
    "--fmad=false",  # a rebuilt tensor must have the bits of the first one
    "--device-as-default-execution-space",
    "--minimal",  # leaves out textures and the device's runtime, which take longer to parse than all the rest
]


def _with_headers(path: Path, seen: set[Path]) -> Iterator[str]:
    if path in seen:
        return
    seen.add(path)
    yield f'#line 1 "{path.name}"'
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if included := re.fullmatch(r'#include "(.*)"', line):
            yield from _with_headers((path.parent / included[1]).resolve(), seen)
            yield f'#line {number + 1} "{path.name}"'
        else:
            yield "" if line == "#pragma once" else line


@functools.cache
def source() -> str:
    """It is read once, so that an upgrade during a long job cannot part the kernels from the extension."""
    return "\n".join(_with_headers(ENTRY, set())) + "\n"


def source_key() -> str:
    return digest([], source(), *FLAGS)


def folder_name(architecture: str) -> str:
    return f"cuda-{source_key()}-nvrtc-{nvrtc.version()}-{architecture}"


def architecture_for(capability: tuple[int, int]) -> str:
    """Machine code if NVRTC knows the GPU. Otherwise PTX, which the driver translates."""
    number = 10 * capability[0] + capability[1]
    usable = [each for each in nvrtc.architectures() if each <= number]
    if not usable:
        raise BuildError(f"NVRTC {nvrtc.version()} cannot compile for sm_{number}. Install a torch with an older CUDA.")
    exact = usable[-1] == number and os.environ.get("CUDA_FORCE_PTX_JIT") != "1"
    return f"{'sm' if exact else 'compute'}_{usable[-1]}"


def compile_kernel(name: str, architecture: str, *options: str) -> nvrtc.Output:
    """csrc/cuda/gpu.cpp makes the names."""
    words, _, code = name.removeprefix("safe_ops_").partition("_0x")
    kernel, dtype, lanes, *traits = words.split("_")
    macros = {"NAME": name, "KERNEL": kernel, "DTYPE": dtype, "LANES": lanes}
    if code:
        macros["CODE"] = ",".join(map(str, bytes.fromhex(code)))
    macros["WITH_TRAITS"] = "".join(f".with(Trait::{trait})" for trait in traits)
    definitions = [f"-DSAFE_OPS_{macro}={value}" for macro, value in macros.items()]
    return nvrtc.compile_source(source(), architecture, [*FLAGS, *definitions, *options])


def _write(target: Path, image: bytes) -> None:
    """The file appears whole or not at all. Ranks that race write the same bytes, so there is no lock."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=target.parent) as scratch:
        Path(scratch, target.name).write_bytes(image)
        os.replace(Path(scratch, target.name), target)


def _file_name(name: str) -> str:
    """A program's instructions would make it too long."""
    words, _, code = name.partition("_0x")
    return f"{words}_{digest([], code)}" if code else name


def kept(name: str, architecture: str) -> bytes | None:
    """From the package or from the cache."""
    for root in (PACKAGE / PREBUILT, cache.root()):
        with contextlib.suppress(OSError):
            if image := (root / folder_name(architecture) / _file_name(name)).read_bytes():
                return image
    return None


def kernel(name: str, architecture: str) -> bytes:
    """It is compiled now, unless it was kept."""
    if image := kept(name, architecture):
        return image
    image = compile_kernel(name, architecture).image
    with contextlib.suppress(OSError):  # then the next process compiles it again
        _write(cache.root() / folder_name(architecture) / _file_name(name), image)
    return image


def built_folders() -> list[Path]:
    """Where kernels have been kept: by the install, and since."""
    return [path for root in (PACKAGE / PREBUILT, cache.root()) for path in sorted(root.glob(folder_name("*")))]


def wanted_architectures() -> list[str]:
    """Those that an install compiles for: the GPUs of TORCH_CUDA_ARCH_LIST. There may be none."""
    if not torch.version.cuda or not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return []
    from torch.utils.cpp_extension import _get_cuda_arch_flags  # it imports setuptools, which is slow

    found = re.findall(r"code=\w+_(\d+)(\d)", " ".join(_get_cuda_arch_flags()))
    return sorted({architecture_for((int(major), int(minor))) for major, minor in found})


def common_kernels() -> Iterator[str]:
    """Those with which a residual network of BatchNorm and ReLU trains, at an ordinary batch size."""
    gates = ["Relu_{}_Normalizes_ReadsInput", "Relu_{}_Normalizes_Masks_ReadsInput", "None_{}_Normalizes_ReadsInput"]
    sweeps = {
        "ForwardSweep": ["None_{}_Normalizes", "Relu_{}_Normalizes", "Relu_{}_Normalizes_Adds_Masks"],
        "BackwardSweep": [f"{gate}_Trains_WritesInput" for gate in gates],
    }
    sweeps["ForwardSweep"] += ["Relu_{}_Chain_Normalizes_Adds", "None_Relu_{}_Chain_Normalizes_Adds"]
    sweeps["BackwardSweep"] += [f"{gates[1]}_Trains_WritesInput_WritesResidual"]
    yield "safe_ops_CodeWindows_Float32_4"
    for dtype, widest in (("Float32", 4), ("BFloat16", 8), ("Float16", 8)):
        names = [f"Finish{what}_{dtype}_{widest}" for what in ("Statistics", "Gradients")]
        names += [f"ForwardSweep_{dtype}_{widest}_{traits}" for traits in ("None_Adds", "Relu", "Relu_Masks")]
        for lanes, layout in dict.fromkeys([(widest, "Planes"), (4, "Planes"), (4, ""), (4, "Columns")]):
            sums = "Column" if layout == "Columns" else "Plane"
            names.append(f"{sums}Statistics_{dtype}_{lanes}_{layout}")
            names += [f"{sums}Gradients_{dtype}_{lanes}_{gate.format(layout)}" for gate in gates]
            for sweep, choices in sweeps.items():
                names += [f"{sweep}_{dtype}_{lanes}_{each.format(f'{layout}_SameChannels')}" for each in choices]
        yield from ("_".join(["safe_ops", *filter(None, name.split("_"))]) for name in names)


def prebuild(package: Path, architectures: Sequence[str]) -> None:
    """Compiles the common kernels into a copy of the package, in place of any from other sources."""
    for folder in (package / PREBUILT).glob("cuda-*"):
        if source_key() not in folder.name:
            shutil.rmtree(folder)

    def build(name: str, architecture: str) -> None:
        target = package / PREBUILT / folder_name(architecture) / name
        if not target.exists():
            _write(target, compile_kernel(name, architecture).image)

    with ThreadPoolExecutor(units.jobs()) as pool:
        for job in [pool.submit(build, *pair) for pair in itertools.product(common_kernels(), architectures)]:
            job.result()
