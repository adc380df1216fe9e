"""Builds the stand-in's three libraries. They are kept under build/standin, by their sources and flags."""

import contextlib
import hashlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import torch

from safe_ops._native.build import cache

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SITE = Path(torch.__file__).parents[1]
FLAGS = ["-std=c++20", "-O2", "-fPIC", "-shared", "-ffp-contract=off", "-Wall", "-Werror=switch"]


def driver():
    """NVIDIA's driver alone, which any process can load. It interprets our kernels, on the CPU's tensors too."""
    return _build("libdriver.so", [HERE / f"{name}.cpp" for name in ("driver", "opcodes", "parse", "run")])


def checks():
    """The checks of a back end against an independent reference. See checks/main.cpp."""
    return _build("libchecks.so", sorted(HERE.glob("checks/*.cpp")), str(driver()))


def runtime():
    """To be preloaded, in place of the driver and of all the CUDA libraries that PyTorch uses."""
    # Only Triton's wheel has the headers in crt/, which the runtime's own include.
    folders = [*sorted(SITE.glob("nvidia/*/include")), SITE / "triton/backends/nvidia/include"]
    options = [*(f"-isystem{folder}" for folder in folders), "-Wl,-soname,libcuda.so.1,--no-as-needed", str(driver())]
    sources = [HERE / f"{name}.cpp" for name in ("runtime", "libraries", "rnn")]
    library = _build("libcuda.so.1", sources, *options, generate=_stubs)
    with contextlib.suppress(FileExistsError):
        library.with_suffix("").symlink_to(library.name)  # the name by which an older Triton links it
    return library


def _symbols(*arguments):
    listing = subprocess.run(
        ["nm", "--dynamic", "--format=posix", *arguments], capture_output=True, text=True, check=True
    )
    prefixes = "__cuda|cuda|cudnn|cublas|cufft|cusolver|cusparse|nccl|cu"
    return set(re.findall(rf"^(?:{prefixes})[A-Z]\w+", listing.stdout, re.MULTILINE))


def _stubs():
    """A body for each function that PyTorch or Triton calls, used where the stand-in has none. No handle is null."""
    ours = _symbols("--defined-only", driver())
    wanted = _symbols("--undefined-only", *(SITE / "torch/lib").glob("lib*.so")) - ours
    for source in SITE.glob("triton/backends/nvidia/driver.*"):
        wanted |= set(re.findall(r"\bcu[A-Z]\w+", source.read_text())) - ours
    libraries = ("cudnn", "cufft", "cusolver", "cusparse")
    headers = "".join(path.read_text() for each in libraries for path in SITE.glob(f"nvidia/*/include/{each}*.h"))
    declared = dict(re.findall(r"\b(cu\w+)\s*\(([^()]*)\)\s*;", re.sub(r"(?s)/\*.*?\*/", "", headers)))
    return "".join(_stub(name, declared.get(name, "")) for name in sorted(wanted))


def _stub(name, parameters):
    """It answers 0 for the size of each workspace among the `parameters` that it is declared with."""
    # Floating-point numbers are passed in registers of their own, so they do not move the other arguments.
    words = [each for each in parameters.split(",") if not re.search(r"\b(float|double)\s+\w", each)]
    body = "*(void**)a0 = a0; " if "Create" in name else ""
    for index, word in enumerate(words):
        if size := re.match(r"\s*(size_t|int(?=\s*\*\s*([lL]work|pBufferSize)))\s*\*", word):
            body += f"if (a{index}) *({size[1].replace('size_t', 'long')}*)a{index} = 0; "
    arguments = ", ".join(f"void* a{index}" for index in range(len(words)))
    return f'extern "C" __attribute__((weak)) int {name}({arguments}) {{ {body}return 0; }}\n'


def _build(name, sources, *options, generate=None):
    compiler = [*shlex.split(os.environ.get("CXX", "g++")), *FLAGS]
    headers = sorted([*HERE.rglob("*.h"), *ROOT.glob("csrc/*.h"), *ROOT.glob("csrc/math/*.h")])
    contents = [path.read_bytes() for path in (*sources, *headers, Path(__file__))]
    key = hashlib.sha256(repr([compiler, options, contents, generate and torch.__version__]).encode()).hexdigest()
    target = ROOT / "build" / "standin" / key[:16] / name

    def command(product):
        generated = product.with_name("generated.cpp")
        generated.write_text(generate() if generate else "")
        return [*compiler, *map(str, [*sources, generated]), *options, "-o", str(product)], None

    if not target.exists():
        cache.build_once(target, command, f"compiling the stand-in's {name}.")
    return target
