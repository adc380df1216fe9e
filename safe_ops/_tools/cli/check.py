"""Compare every op with a float64 reference on this machine, and print a table for a bug report."""

import argparse
import itertools
import sys

import torch

from ..._native import gpu, loader
from ..._native.loader import native
from .. import check
from . import info


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, but got {text!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no {text}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", device.index or 0)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (the default), cuda or cuda:N")


def _report(device: torch.device) -> int:
    backend = native.backend_name(device)
    path = f"the {backend} kernels" if backend else "plain PyTorch"
    if device.type == "cuda" and backend:
        gpu.compile_for(lambda: list(check.full(device)))
    limits = f"{check.limit(torch.float32)}, or {check.limit(torch.float16)} in 16 bits"
    print(f"\nLargest error of values and gradients, in roundings (limit {limits}), on {device} with {path}\n")
    print(" " * 36 + "".join(f"{str(dtype).removeprefix('torch.'):>12}" for dtype in check.DTYPES))
    results = []
    for case, group in itertools.groupby(check.full(device), lambda result: result.case):
        row = list(group)
        cells = {r.dtype: f"{'' if r.passed else 'FAIL '}{r.error:.3g}" for r in row}
        print(f"{case:36}" + "".join(cells.get(dtype, "").rjust(12) for dtype in check.DTYPES), flush=True)
        results += row
    failures = [result for result in results if not result.passed]
    print(f"\n{len(results) - len(failures)} of {len(results)} checks passed with {path}.")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


def main(arguments: argparse.Namespace) -> int:
    device = arguments.device
    if device.type == "cuda" and loader.extension:
        gpu.prepare_unchecked(device)  # kernels that fail the short check are the ones to report on
    info.main(arguments)
    try:
        return _report(device)
    except torch.OutOfMemoryError as error:
        print(f"safe-ops check: there is too little free memory to check {device}: {error}", file=sys.stderr)
        return 2
