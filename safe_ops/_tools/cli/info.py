"""Show versions, the instruction set in use, which back ends are built, and what is off."""

import argparse
import contextlib
import platform
import re
from pathlib import Path

import torch

from ... import __version__
from ..._native.build import BuildError, cuda, nvrtc
from ..._native.loader import extension, native, why_fallback
from ..._torch import features, versions


def configure(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()


def _cpu_kernels() -> str:
    if not extension:
        return "none"
    return f"{native.backend_name(torch.device('cpu'))} (can run: {', '.join(native.cpu_backends())})"


def _cuda_kernels() -> str:
    if not extension:
        return "none"
    if not torch.version.cuda:
        return "none: this torch has no CUDA"
    try:
        counts = [f"{len(list(folder.glob('safe_ops_*')))} in {folder}" for folder in cuda.built_folders()]
        return "; ".join([f"compiled by NVRTC {nvrtc.version()} as they are used", *counts])
    except BuildError as error:
        return f"none: {error}"


def _gpus() -> str:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return ", ".join(f"{each.name} (sm_{each.major}{each.minor})" for each in found) or "none"


def _saved_tensors() -> str:
    if features.why_off("guard"):
        return "kept as on stock"
    if extension:
        return "copied only when overwritten"
    return "copied when saved, which takes more memory than stock, and never recomputed"


def _torch() -> str:
    if not versions.is_newer_than_tested():
        return torch.__version__
    return f"{torch.__version__} (newer than any tested, so checked at import)"


def _off() -> list[str]:
    lines = []
    for name, feature in features.TABLE.items():
        if feature.needs and features.why_off(feature.needs):
            lines.append(f"{name}, for want of {feature.needs}")
        elif features.why_off(name):
            lines.append(f"{name}: {features.describe(name)}")
    return lines or ["nothing"]


def facts() -> dict[str, str]:
    return {
        "safe_ops": __version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "processor": _processor(),
        "extension": extension.__file__ if extension else f"none, so plain PyTorch does the work: {why_fallback}",
        "CPU kernels": _cpu_kernels(),
        "threads": str(torch.get_num_threads()),
        "GPUs": _gpus(),
        "CUDA kernels": _cuda_kernels(),
        "saved tensors": _saved_tensors(),
    }


def main(arguments: argparse.Namespace) -> int:
    for name, fact in [*(facts() | {"torch": _torch()}).items(), *(("off", line) for line in _off())]:
        print(f"{name:14} {fact}")
    return 0
