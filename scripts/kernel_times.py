"""Splits the device time of BatchNorm + add + ReLU into kernels and copies, for safe_ops, stock and torch.compile."""

import argparse
from collections.abc import Callable

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from safe_ops._tools.bench import ops, race

STEPS = 20


def microseconds(step: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """One step's time in kernels and in copies. On the CPU, the profiler's operators stand in for kernels."""
    on_gpu = device.type == "cuda"
    for _ in range(3):
        step()
    torch.get_device_module(device).synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiled:
        for _ in range(STEPS):
            step()
        torch.get_device_module(device).synchronize()
    times = [0.0, 0.0]
    for event in profiled.events() or []:
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            is_copy = event.name.startswith(("Memcpy", "aten::copy_"))
            times[is_copy] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
    if not sum(times):
        raise RuntimeError(f"the profiler saw no work on {device}")
    return times[0] / STEPS, times[1] / STEPS


def report(case: ops.Case, device: torch.device, peers: list[str]) -> None:
    times = {name: microseconds(step, device) for name, step in ops.contenders(case, device, peers).items()}
    one_copy = sum(times.pop("copy"))  # two passes over the tensor
    for name, (kernels, copies) in times.items():
        speedup, bandwidth = times[race.STOCK][0] / kernels, ops.PASSES[case.op] * one_copy / 2 / kernels
        print(f"{case!s:52}{name:10}{kernels:11.1f}{copies:11.1f}{speedup:9.2f}x{bandwidth:15.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--peers", nargs="*", choices=["compile"], default=["compile"])
    arguments = parser.parse_args()
    shapes = [(arguments.batch, *rest) for rest in [(256, 56, 56), (1024, 14, 14), (3, 512, 512)]]
    print(f"{'forward and backward':62}{'kernels us':>11}{'copies us':>11}{'vs stock':>10}{'of copy speed':>15}")
    for case in ops.cases(["bn_add_relu"], shapes, [torch.float32, torch.bfloat16], ["contiguous", "channels_last"]):
        report(case, arguments.device, arguments.peers if case.shape == shapes[0] else [])  # compiling is slow


if __name__ == "__main__":
    main()
