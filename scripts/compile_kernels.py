"""Compiles into the cache, on all cores, the CUDA kernels that the check, the benchmarks and the op tests launch."""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from safe_ops import _activations
from safe_ops import functional as F
from safe_ops._native import gpu
from safe_ops._native.build import cuda, units
from safe_ops._tools import check

# Between them they have whole packs and tails, long planes and short ones, and channels that packs do and do not span.
SHAPES = [(4, 6, 9), (3, 12, 7, 5), (3, 13, 7, 5)]


def each_activation(device: torch.device) -> None:
    """Alone, and fused to each norm."""
    for dtype, shape, last, row in itertools.product(check.DTYPES, SHAPES, [False, True], _activations.TABLE):
        x = torch.empty(shape, dtype=dtype, device=device)
        x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()
        activate = getattr(F, row.function)
        outputs = [activate(each, **dict(row.form)) for each in (x, F.group_norm(x, 1))]
        for residual in (None, x):
            outputs.append(F.batch_norm_act(x, None, None, training=True, residual=residual, activation=row.name))
        for y in outputs:
            torch.autograd.grad(y, x, x.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    device = parser.parse_args().device
    architecture = cuda.architecture_for(torch.cuda.get_device_capability(device))
    gpu.prepare_unchecked(device)

    def common() -> None:
        with ThreadPoolExecutor(units.jobs()) as pool:
            list(pool.map(cuda.kernel, cuda.common_kernels(), itertools.repeat(architecture)))

    batches = {
        "residual networks": common,
        "the check": lambda: gpu.compile_for(lambda: list(check.full(device))),
        "each activation": lambda: gpu.compile_for(lambda: each_activation(device)),
    }
    for name, compile_batch in batches.items():
        start = time.perf_counter()
        compile_batch()
        kept = sum(len(list(each.glob("safe_ops_*"))) for each in cuda.built_folders() if architecture in each.name)
        print(f"{name:20}{time.perf_counter() - start:6.1f} s on {units.jobs()} cores, {kept} kernels kept", flush=True)


if __name__ == "__main__":
    main()
