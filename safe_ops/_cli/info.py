"""Show versions, the instruction set in use, and which back ends are built."""

import argparse
import platform

import torch

from .. import __version__
from .._loader import native


def configure(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def facts() -> dict[str, str]:
    return {
        "safe_ops": __version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "CPU kernels": f"{native.backend_name(torch.device('cpu'))} (can run: {', '.join(native.cpu_backends())})",
        "threads": str(torch.get_num_threads()),
        "CUDA kernels": "not built",
        "saved tensors": "copied only when overwritten"
        if native.can_watch
        else "copied when saved, and never recomputed (torch 2.13 lifts both limits)",
    }


def main(arguments: argparse.Namespace) -> int:
    for name, fact in facts().items():
        print(f"{name:14} {fact}")
    return 0
