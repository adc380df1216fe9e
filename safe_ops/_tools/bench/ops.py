"""Forward and backward of single ops."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional as safe
from ..._activations import parse
from ..._ops import fused
from . import race
from .race import OURS, STOCK, Result

Shape = tuple[int, ...]


def _layers(channels_by_side: dict[int, list[int]]) -> list[Shape]:
    return [(16, channels, side, side) for side, counts in channels_by_side.items() for channels in counts]


# The distinct inputs of each network's BatchNorm layers, at batch 16 and 224 px.
RESNET_50 = _layers({112: [64], 56: [64, 128, 256], 28: [128, 256, 512], 14: [256, 512, 1024], 7: [512, 2048]})
MOBILENET_V2 = _layers(
    {
        112: [16, 32, 96],
        56: [24, 96, 144],
        28: [32, 144, 192],
        14: [64, 96, 192, 384, 576],
        7: [160, 320, 576, 960, 1280],
    }
)
ODD: list[Shape] = [(4, 3, 512, 512), (2, 8, 384, 384), (16000, 16)]
# Those of GroupNorm in the U-Nets and autoencoders of diffusion models, and of InstanceNorm in 3D medical U-Nets.
DIFFUSION: list[Shape] = [
    *((4, channels, side, side) for channels, side in ((320, 64), (320, 32), (640, 32), (1280, 16), (1280, 8))),
    *((1, 320, 64, 64), (1, 128, 256, 256), (1, 2560, 8, 8), (16, 128, 32, 32), (16, 256, 16, 16), (16, 256, 4, 4)),
]
MEDICAL: list[Shape] = [
    *((2, channels, side, side, side) for channels, side in ((32, 64), (64, 32), (128, 16), (256, 8), (320, 4))),
    *((1, 32, 96, 96, 96), (1, 64, 48, 48, 48), (1, 128, 24, 24, 24), (1, 256, 12, 12, 12), (1, 320, 6, 6, 6)),
]
SUITES = {
    "quick": [*_layers({112: [64], 56: [24], 28: [512], 14: [256], 7: [160, 2048]}), ODD[0], ODD[2]],
    "full": [*RESNET_50, *MOBILENET_V2, *ODD],
}
_OWN_SHAPES = {"gn_silu": DIFFUSION, "in_leaky_relu": MEDICAL}

# How many times each op must read or write a tensor, forward and backward together.
PASSES = {"bn_relu": 8, "bn_add_relu": 10, "bn": 8, "relu_": 4, "add_": 3, "gn_silu": 8, "in_leaky_relu": 8}


def shapes_of(op: str, suite: str) -> list[Shape]:
    return _OWN_SHAPES[op][:: 1 if suite == "full" else 3] if op in _OWN_SHAPES else SUITES[suite]


def _has_norm(op: str) -> bool:
    return not op.endswith("_")


def _groups(x: Tensor) -> int:
    return math.gcd(x.shape[1], 32)


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: torch.dtype
    layout: str

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.op} {'x'.join(map(str, self.shape))} {dtype} {self.layout}"


def cases(
    ops: Iterable[str], shapes: Iterable[Shape], dtypes: Iterable[torch.dtype], layouts: Sequence[str]
) -> list[Case]:
    every = itertools.starmap(Case, itertools.product(ops, shapes, dtypes, layouts))
    return [case for case in every if len(case.shape) > 2 or case.layout == layouts[0]]


class _Computed(torch.autograd.Function):
    """Passes a buffer off as the result of an op on `source`, so that an in-place op can be timed with no copy."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(buffer)
        return buffer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _stock(op: str, inplace: bool) -> Callable[..., Tensor]:
    def forward(x: Tensor, skip: Tensor, *state: Tensor) -> Tensor:
        if op == "gn_silu":
            return F.silu(F.group_norm(x, _groups(x), state[2], state[3]))
        if op == "in_leaky_relu":
            return F.leaky_relu(F.instance_norm(x, None, None, state[2], state[3]), inplace=inplace)
        y = F.batch_norm(x, state[0], state[1], state[2], state[3], True) if "bn" in op else x
        if "add" in op:
            y = y.add_(skip) if inplace else y + skip
        return F.relu(y, inplace) if "relu" in op else y

    return forward


def _ours(op: str) -> Callable[..., Tensor]:
    def forward(x: Tensor, skip: Tensor, *state: Any) -> Tensor:
        if op == "gn_silu":
            return fused.group_norm_act(x, _groups(x), state[2], state[3], 1e-5, parse("silu", 0))
        if op == "in_leaky_relu":
            return fused.instance_norm_act(x, None, None, state[2], state[3], True, 0, 1e-5, parse("leaky_relu", 0.01))
        if "bn" not in op:
            return safe.relu_(x) if op == "relu_" else safe.add_(x, skip)
        residual, activation = skip if "add" in op else None, "relu" if "relu" in op else None
        return safe.batch_norm_act(
            x, state[0], state[1], state[2], state[3], True, residual=residual, activation=activation
        )

    return forward


def _inplace_abn(op: str) -> Callable[..., Tensor]:
    from inplace_abn.functions import inplace_abn

    def forward(x: Tensor, skip: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # It inverts its output in backward, so it has no ReLU, and nothing may overwrite that output.
        activation = "leaky_relu" if op == "bn_relu" else "identity"
        y = inplace_abn(x, weight, bias, mean, variance, True, 0.1, 1e-5, activation, 1e-4)
        return (y + skip).relu_() if "add" in op else y

    return forward


def _peer(name: str, case: Case) -> Callable[..., Tensor] | None:
    """None where the peer has nothing to offer."""
    if name == "out-of-place" and case.op not in ("bn", "gn_silu"):
        return _stock(case.op, False)
    if name == "compile" and _has_norm(case.op):
        torch.compiler.reset()
        return torch.compile(_stock(case.op, True), dynamic=False)
    if name == "inplace-abn" and "bn" in case.op and race.suits_inplace_abn(case.dtype, case.layout):
        return _inplace_abn(case.op)
    return None


def _step(
    case: Case, forward: Callable[..., Tensor], data: Sequence[Tensor], inplace: bool
) -> Callable[[], list[Tensor]]:
    x, skip, dy = data[0].detach().requires_grad_(), data[1].detach().requires_grad_(), data[2]
    real = torch.promote_types(x.dtype, torch.float32)
    mean, variance, weight, bias = (torch.full(x.shape[1:2], v, dtype=real, device=x.device) for v in (0, 1, 1, 0.1))
    inputs = [x, *([skip] if "add" in case.op else [])]
    inputs += [weight.requires_grad_(), bias.requires_grad_()] if _has_norm(case.op) else []
    buffer = x.detach().clone() if inplace else None

    def step() -> list[Tensor]:
        first = x if buffer is None else _Computed.apply(buffer.detach_(), x)
        y = forward(first, skip, mean, variance, weight, bias)
        return [y, *torch.autograd.grad(y, inputs, dy)]

    return step


def contenders(case: Case, device: torch.device, peers: Sequence[str] = ()) -> dict[str, Callable[[], object]]:
    """A checked step for each contender, and one that copies the input."""
    generator = torch.Generator(device).manual_seed(0)
    data = [torch.randn(case.shape, generator=generator, device=device).to(case.dtype) for _ in range(3)]
    if case.layout == "channels_last":
        data = [tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in data]
    inplace = not _has_norm(case.op)
    # The reference is contiguous because stock's float32 statistics are least accurate in channels_last.
    precise = torch.float32 if case.dtype.itemsize < 4 else case.dtype
    reference = _step(case, _stock(case.op, False), [tensor.to(precise).contiguous() for tensor in data], False)()
    steps = {OURS: _step(case, _ours(case.op), data, inplace), STOCK: _step(case, _stock(case.op, True), data, inplace)}
    referee = race.Referee(str(case), steps[STOCK](), reference)
    referee.check(OURS, steps[OURS]())
    for peer in peers:
        with referee.trying(peer):
            if forward := _peer(peer, case):
                step = _step(case, forward, data, inplace=peer == "inplace-abn")
                referee.check(peer, step())
                steps[peer] = step
    target = torch.empty_like(data[0])
    return {**steps, "copy": lambda: target.copy_(data[0])}


def run(case: Case, device: torch.device, peers: Sequence[str], rounds: int) -> list[Result]:
    *results, copy = race.timed(str(case), contenders(case, device, peers), device, rounds)
    size = torch.Size(case.shape).numel() * case.dtype.itemsize
    for result in results:
        result.gb_per_second = PASSES[case.op] * size / result.seconds / 1e9
        result.copies = result.seconds / copy.seconds
    copy.gb_per_second, copy.copies = 2 * size / copy.seconds / 1e9, 1
    return [*results, copy]
