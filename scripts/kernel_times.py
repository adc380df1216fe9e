"""Time and bandwidth of BatchNorm + add + ReLU, forward and backward, for safe_ops, stock and torch.compile."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from safe_ops._tools import measure
from safe_ops._tools.bench import ops, race


class Times(NamedTuple):
    """Of one step, in microseconds. The last two are the profiler's, and are NaN if it cannot see the device."""

    clock: float
    kernels: float
    copies: float


def microseconds(step: Callable[[], object], device: torch.device, steps: int) -> Times:
    """On the CPU, the profiler's operators stand in for kernels."""
    on_gpu = device.type == "cuda"
    measure.seconds(step, device, calls=3)
    clock = measure.seconds(step, device, steps) * 1e6
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiled:
        measure.seconds(step, device, steps)
    times = [0.0, 0.0]
    for event in profiled.events() or []:
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            is_copy = event.name.startswith(("Memcpy", "aten::copy_"))
            times[is_copy] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
    return Times(clock, times[0] / steps, times[1] / steps) if sum(times) else Times(clock, math.nan, math.nan)


def report(case: ops.Case, device: torch.device, peers: list[str], steps: int) -> None:
    times = {name: microseconds(step, device, steps) for name, step in ops.contenders(case, device, peers).items()}
    one_copy = sum(times.pop("copy")[1:])  # two passes over the tensor
    passes = ops.PASSES[case.op]
    moved = passes * math.prod(case.shape) * case.dtype.itemsize
    for name, own in times.items():
        print(
            f"{case!s:52}{name:10}{own.clock:10.1f}{own.kernels:12.1f}{own.copies:11.1f}"
            f"{times[race.STOCK].kernels / own.kernels:9.2f}x{moved / own.kernels / 1e3:8.0f}"
            f"{passes * one_copy / 2 / own.kernels:15.0%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20, help="how many are averaged (default: 20)")
    parser.add_argument("--shape", nargs="+", help="such as 16,256,14,14, in place of three at the batch size")
    parser.add_argument("--peers", nargs="*", choices=["compile"], default=["compile"])
    arguments = parser.parse_args()
    shapes: list[ops.Shape] = [(arguments.batch, *rest) for rest in [(256, 56, 56), (1024, 14, 14), (3, 512, 512)]]
    shapes = [tuple(map(int, each.split(","))) for each in arguments.shape] if arguments.shape else shapes
    heads = f"{'clock us':>10}{'kernels us':>12}{'copies us':>11}{'vs stock':>10}{'GB/s':>8}{'of copy speed':>15}"
    print(f"{'forward and backward':62}{heads}", flush=True)
    for case in ops.cases(["bn_add_relu"], shapes, [torch.bfloat16, torch.float32], ["channels_last", "contiguous"]):
        peers = arguments.peers if case.shape == shapes[0] else []  # compiling is slow
        report(case, arguments.device, peers, arguments.steps)


if __name__ == "__main__":
    main()
