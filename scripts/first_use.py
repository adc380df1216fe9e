"""Times a GPU's first use of each kind of op, with an empty cache: the self-check, and all the compiling."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from safe_ops import functional as F

Op = Callable[[Tensor], Tensor]


def batch_norm_relu(x: Tensor) -> Tensor:
    return F.batch_norm_act(x, None, None, training=True)


# Each has a dtype or a form that those before it lack, so that it shares only a few small kernels with them.
USES: list[tuple[str, Op, tuple[int, ...], torch.dtype]] = [
    ("ReLU", F.relu, (64, 64), torch.float32),
    ("BatchNorm + ReLU", batch_norm_relu, (8, 16, 32, 32), torch.bfloat16),
    ("GroupNorm + SiLU", lambda x: F.silu(F.group_norm(x, 4)), (2, 16, 32, 32), torch.float16),
    ("ReLU, of an odd size", F.relu, (63, 63), torch.float16),
    ("BatchNorm + ReLU, of an odd size", batch_norm_relu, (7, 15, 31, 31), torch.bfloat16),
    ("GroupNorm + SiLU, of an odd size", lambda x: F.silu(F.group_norm(x, 3)), (3, 15, 31, 31), torch.float32),
]


def kernels_in(cache: str) -> int:
    return len(list(Path(cache).glob("*/safe_ops_*")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SAFE_OPS_CACHE"] = cache
        for name, op, shape, dtype in USES:
            x = torch.randn(shape).to(dtype).to(device).requires_grad_()
            before, start, used = kernels_in(cache), time.perf_counter(), time.process_time()
            y = op(x)
            y.backward(x.detach())
            torch.cuda.synchronize(device)
            seconds, used = time.perf_counter() - start, time.process_time() - used
            if not (y.grad_fn and y.grad_fn.name().startswith("Safe")):
                raise SystemExit(f"{name} did not run on our kernels")
            figures = f"{kernels_in(cache) - before:3} kernels{seconds:6.1f} s{used:6.1f} s of CPU time"
            print(f"{name:36}{dtype!s:16}{figures}", flush=True)


if __name__ == "__main__":
    main()
