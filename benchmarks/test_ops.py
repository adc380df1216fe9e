"""Forward and backward of each op, against stock's in-place ops."""

import pytest
import torch

import safe_ops
from safe_ops._activations import TABLE
from safe_ops._native.build import units
from safe_ops._native.loader import extension
from safe_ops._tools.bench import ops
from safe_ops._tools.bench.race import OURS, STOCK

CPU = torch.device("cpu")
FUSED = dict.fromkeys(["bn_relu", "bn_add_relu"], "3, none under 1.5")
TARGETS = {**FUSED, **dict.fromkeys(["gn_silu", "in_leaky_relu"], "2.7, none under 1.2")}
TARGETS |= {"bn": "1.5", "relu_": "1", "add_": "1"}
DTYPES, LAYOUTS = [torch.float32, torch.bfloat16], ["contiguous", "channels_last"]
CASES = [
    pytest.param(case, marks=[] if op in ("bn", "relu_", "add_") else pytest.mark.published("ops"))
    for op in TARGETS
    for case in ops.cases([op], ops.shapes_of(op, "full"), DTYPES, LAYOUTS)
]


@pytest.fixture(scope="module")
def instruction_set():
    """Ours follows stock's, so that ATEN_CPU_CAPABILITY=avx2 holds both sides to that."""
    backends = extension.cpu_backends()
    extension.set_backend(CPU, backends[units.instruction_set()])
    yield
    extension.set_backend(CPU, next(iter(backends.values())))


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case).replace(" ", "-"))
def test_op(instruction_set, report, record, case):
    ours, *_ = ops.run(case, CPU, [], rounds=5)
    record([ours])
    report(f"{case.op}: times as fast as stock", ours.speedup, TARGETS[case.op])
    report(f"{case.op}, {case.dtype}, {case.layout}", ours.speedup, "none")
    if case.op in FUSED:
        report("both fused BatchNorms: times as fast as stock", ours.speedup, FUSED[case.op])
    if case.op == "bn_relu" and case.dtype == torch.float32 and torch.Size(case.shape).numel() * 4 > 32 << 20:
        report("bn_relu, float32, over 32 MiB: time in copies", ours.copies, "at most 4.5")


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("name", [*dict.fromkeys(row.module for row in TABLE), "BatchNorm1d"])
def test_tiny(time_against_stock, report, name, backward):
    x, dy = torch.randn(32, 64, requires_grad=True), torch.randn(32, 64)

    def step(library):
        module = getattr(library, name)(*([64] if "Norm" in name else []))
        return (lambda: module(x).backward(dy)) if backward else (lambda: module(x))

    shares = time_against_stock({OURS: step(safe_ops.nn), STOCK: step(torch.nn)}, rounds=15)
    report("modules on [32, 64]: time against stock", shares[OURS], "at most 1.1")
