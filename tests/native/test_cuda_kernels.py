"""The CUDA kernels, checked without a GPU: their PTX is interpreted, and their machine code is measured."""

import ctypes
import functools
import re

import pytest
import standin
import torch
from support import CPU, DTYPES, growth, name_of, native
from support.chains import CHAINS

import safe_ops
from safe_ops import functional as F
from safe_ops._native.build import cuda, nvrtc
from safe_ops._tools import check

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")]

each_dtype = pytest.mark.parametrize("dtype", map(name_of, DTYPES))
each_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
each_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=name_of)


def run_check(check, dtype, order="ascending", architecture="compute_80"):
    """Runs one of those in standin/checks."""
    run = ctypes.CDLL(str(standin.build.checks())).run_check
    run.restype = ctypes.c_char_p
    with standin.set_to(order=standin.ORDERS[order], checks_addresses=1, most_blocks=0):
        verdict = run(ctypes.c_void_p(standin.backend(architecture)), check.encode(), dtype.encode()).decode()
    assert re.fullmatch(r"[1-9]\d* comparisons passed", verdict), verdict


@pytest.mark.parametrize(
    ("dtype", "order"),
    [("float32", "ascending"), ("float64", "descending"), ("bfloat16", "shuffled"), ("float16", "descending")],
)
@pytest.mark.parametrize("check", ["forward", "normalize", "backward", "flat_backward"])
def test_kernels_match_the_reference(check, dtype, order):
    run_check(check, dtype, order)


@pytest.mark.parametrize("architecture", ["compute_75", "compute_80"])
@each_dtype
def test_nan_infinity_and_signed_zero(dtype, architecture):
    run_check("special_values", dtype, architecture=architecture)


@each_dtype
def test_a_fused_chain_has_the_bits_of_its_steps(dtype):
    run_check("chains", dtype, "shuffled")


@each_dtype
def test_variance_survives_a_large_mean_and_outliers(dtype):
    run_check("stability", dtype, "shuffled")


@each_dtype
def test_thread_order_and_alignment_change_no_bit(dtype):
    run_check("determinism", dtype)


def test_launch_counts_and_errors():
    run_check("launches", "float32")


def test_indices_up_to_and_beyond_32_bits():
    run_check("huge", "bfloat16")


@pytest.fixture
def on_cpu():
    """Gives the CPU's tensors to the CUDA kernels of some architecture."""
    yield lambda architecture="compute_80": native.set_backend(CPU, standin.backend(architecture))
    native.set_backend(CPU, next(iter(native.cpu_backends().values())))


@pytest.mark.parametrize("number", [75, 80, 90, 120])
def test_each_generation_compiles_and_passes_the_check(on_cpu, number):
    on_cpu(f"compute_{number}")
    with standin.trace() as works:
        assert [str(result) for result in check.full(CPU) if not result.passed] == []
    one_of_each_kind = {work.name.rpartition("Float16")[0]: work.name for work in works if "Float16" in work.name}
    assert len(one_of_each_kind) == 24
    untyped = {work.name for work in works if "_Fused_" in work.name or "_CodeWindows_" in work.name}
    assert len(untyped) > 6
    for name in (*one_of_each_kind.values(), *untyped):
        assert cuda.compile_kernel(name, f"sm_{number}").image.startswith(b"\x7fELF")


def step(shape, dtype, layout):
    x = torch.zeros(shape, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    weight = torch.ones(shape[1], requires_grad=True)
    F.batch_norm_act(x, None, None, weight, weight, True).backward(x.detach())


@functools.cache
def machine_code_report(name, number):
    return cuda.compile_kernel(name, f"sm_{number}", "-Xptxas=-v").log


@each_16_bit_dtype
@each_layout
@pytest.mark.parametrize("number", [80, 90])
def test_large_kernels_take_at_most_64_registers(on_cpu, dtype, layout, number):
    on_cpu()
    with standin.set_to(most_blocks=standin.NO_BLOCKS), standin.trace() as works:
        for side in (56, 14, 7):
            step((32, 256, side, side), dtype, layout)
    assert len(works) >= 12
    for name in {work.name for work in works}:
        report = machine_code_report(name, number)
        assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64, name
        assert "0 bytes stack frame, 0 bytes spill stores" in report, name


@each_16_bit_dtype
@each_layout
def test_instructions_for_each_element(on_cpu, dtype, layout):
    """Over the four passes of BatchNorm and ReLU."""
    on_cpu()
    shape, counts = (32, 64, 56, 56), standin.controls()
    with growth(lambda: counts.instructions) as instructions, growth(lambda: counts.double_instructions) as doubles:
        step(shape, dtype, layout)
    elements = torch.Size(shape).numel()
    assert 20 < instructions() / elements < 64
    assert 0 < doubles() / elements < 0.1


@each_layout
@pytest.mark.parametrize("shape", [(16, 256, 14, 14), (32, 512, 7, 7), (8, 32, 56, 56)])
def test_a_small_layer_keeps_the_chip_busy(on_cpu, shape, layout):
    on_cpu()
    with standin.set_to(most_blocks=standin.NO_BLOCKS), standin.trace() as works:
        step(shape, torch.bfloat16, layout)
    assert min(work.blocks for work in works if "Finish" not in work.name) >= 96


@pytest.mark.parametrize(("shape", "groups"), [((1, 320, 64, 64), 32), ((1, 4, 64, 64, 64), 4), ((1, 64, 128, 128), 1)])
def test_one_sample_of_groups_keeps_the_chip_busy_within_64_registers(on_cpu, shape, groups):
    on_cpu()
    x = torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
    with standin.set_to(most_blocks=standin.NO_BLOCKS), standin.trace() as works:
        F.silu(F.group_norm(x, groups)).backward(x.detach())
    passes = [work for work in works if "Finish" not in work.name and "Group" not in work.name]
    assert len(passes) == 5 and min(work.blocks for work in passes) >= 96
    for name in {work.name for work in works}:
        report = machine_code_report(name, 90)
        assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64 and "0 bytes spill stores" in report, name


@pytest.mark.parametrize("shape", [(2048, 50257), (2, 150, 256, 256), (1, 32000, 512)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_cross_entropy_keeps_the_chip_busy_and_spills_nothing(on_cpu, dtype, shape):
    on_cpu()
    x = torch.empty(shape, dtype=dtype, requires_grad=True)
    with standin.set_to(most_blocks=standin.NO_BLOCKS), standin.trace() as works:
        torch.autograd.grad(F.cross_entropy(x, torch.zeros_like(x[:, 0], dtype=torch.long)), x)
    assert len(works) == 2 and min(work.blocks for work in works) >= 96
    for work in works:
        assert "0 bytes stack frame, 0 bytes spill stores" in machine_code_report(work.name, 90), work.name


@pytest.mark.parametrize("name", ["rms_norm", "tanh_gelu", "swiglu"])
def test_fused_arithmetic_keeps_the_chip_busy_and_spills_nothing(on_cpu, name):
    on_cpu()
    inputs = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(2048, 2048)] * 2 + [2048]]
    with standin.set_to(most_blocks=standin.NO_BLOCKS):
        with safe_ops.patch():
            y = CHAINS[name](*inputs)
        with standin.trace() as works:
            y.backward(y.detach())
    (work,) = works
    report = machine_code_report(work.name, 90)
    assert work.blocks >= 96 and "General" not in work.name and "0 bytes stack frame, 0 bytes spill stores" in report
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64


@pytest.mark.parametrize("name", [name for name in cuda.common_kernels() if "BFloat16" in name and "Masks" in name])
def test_packs_move_whole_with_no_atomics_and_no_read_only_loads(name):
    """An atomic would make sums depend on timing, and a read-only load would break calls in place."""
    ptx = cuda.kernel(name, "compute_80").decode()
    vector = r"\.global(?:\.wb)?\." + (r"v4\.[bu]32" if "_8_" in name else r"v2\.[bu]32")
    assert len(re.findall("ld" + vector, ptx)) >= 4
    assert len(re.findall("st" + vector, ptx)) >= 4 or "Sweep" not in name
    assert not re.search(r"\b(atom|red)\.|\bld\.global\.nc", ptx)


def test_the_kernels_compile_without_a_warning():
    assert nvrtc.architectures() == sorted(nvrtc.architectures())
    assert cuda.compile_kernel("safe_ops_BackwardSweep_Float16_4_General", "sm_80").log.strip() == ""
