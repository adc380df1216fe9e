"""Compiling and caching the CUDA kernels, and a GPU's first use. The CPU, interpreting them, stands in for the GPU."""

import copy
import functools
import itertools
import threading
import warnings

import pytest
import standin
import torch
from support import CPU, DTYPES, LAYOUTS, growth, leaf, name_of, native, needs_gpu, rebuilding

import safe_ops
from safe_ops import functional as F
from safe_ops._native import gpu
from safe_ops._native.build import BuildError, cuda, nvrtc, units
from safe_ops._tools import check, cli

RELU = "safe_ops_ForwardSweep_Float32_4_Relu"
RELU_IN_TRAINING = {f"{RELU}_Masks", "safe_ops_BackwardSweep_Float32_4_Relu_Masks_WritesInput"}
needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")


def test_a_gpu_gets_machine_code_if_nvrtc_knows_it_and_otherwise_ptx(monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 86, 90])
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    monkeypatch.delenv("CUDA_FORCE_PTX_JIT", raising=False)
    assert [cuda.architecture_for(each) for each in [(8, 6), (8, 8), (12, 0)]] == ["sm_86", "compute_86", "compute_90"]
    with pytest.raises(BuildError, match="cannot compile for sm_70"):
        cuda.architecture_for((7, 0))
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT", "1")
    assert cuda.architecture_for((8, 6)) == "compute_86"


@needs_nvrtc
def test_an_install_builds_for_the_gpus_in_the_variable(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 9.0+PTX")
    assert cuda.wanted_architectures() == ["sm_80", "sm_90"]
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    assert cuda.wanted_architectures() == []


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Starts from an empty package and cache, and lists what is compiled."""
    monkeypatch.setenv("SAFE_OPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cuda, "PACKAGE", tmp_path / "package")
    compiled, compile_kernel = [], cuda.compile_kernel
    monkeypatch.setattr(cuda, "compile_kernel", lambda *what: compiled.append(what) or compile_kernel(*what))
    return compiled


@needs_nvrtc
def test_a_kernel_is_compiled_once_for_each_architecture_and_compiler(compilations, monkeypatch):
    images = [cuda.kernel(RELU, architecture) for architecture in ("sm_80", "sm_90", "sm_80")]
    assert images[0] == images[2] != images[1] and len(compilations) == 2
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    cuda.kernel(RELU, "sm_80")
    assert len(compilations) == 3


@needs_nvrtc
def test_prebuilt_kernels_are_used(compilations, monkeypatch):
    monkeypatch.setattr(cuda, "common_kernels", lambda: [RELU])
    cuda.prebuild(cuda.PACKAGE, ["sm_80"])
    assert cuda.kernel(RELU, "sm_80").startswith(b"\x7fELF") and compilations == [(RELU, "sm_80")]
    assert [folder.parents[1] for folder in cuda.built_folders()] == [cuda.PACKAGE]


@needs_nvrtc
def test_an_upgrade_during_a_job_does_not_reach_its_kernels(compilations, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "ENTRY", tmp_path / "gone")
    assert RELU.encode() in cuda.kernel(RELU, "compute_80") and compilations


@needs_nvrtc
def test_a_cache_that_cannot_be_written_is_done_without(compilations, tmp_path):
    (tmp_path / "cache").touch()
    assert cuda.kernel(RELU, "sm_80") == cuda.kernel(RELU, "sm_80") and len(compilations) == 2


@needs_nvrtc
def test_a_failure_to_compile_gives_the_compilers_words(compilations):
    with pytest.raises(RuntimeError, match=r"(?s)could not compile the CUDA kernel.*NoSuchTrait"):
        gpu._kernel(f"{RELU}_NoSuchTrait", "sm_80")


def test_a_driver_that_is_missing_or_too_old_is_named():
    for library, words in [("libno-such-driver.so", "does not load"), ("libm.so.6", "must support CUDA 12")]:
        with pytest.raises(RuntimeError, match=words):
            native.cuda_backend(library, 0, bytes)


@pytest.fixture
def emulator(monkeypatch):
    """Leaves the CPU as a GPU is before its first use."""
    standin.backend()  # which skips the test if there is no NVRTC
    backend = native.cuda_backend(str(standin.build.driver()), 0, lambda name: gpu._kernel(name, "compute_80"))
    monkeypatch.setenv("SAFE_OPS_NATIVE", "auto")
    for name in ("_problems", "_passed", "_put_off"):
        monkeypatch.setattr(gpu, name, type(getattr(gpu, name))())
    for name in ("_image", "_say_once"):
        monkeypatch.setattr(gpu, name, functools.cache(getattr(gpu, name).__wrapped__))
    monkeypatch.setattr(gpu, "_is_capturing", lambda device: False)
    monkeypatch.setattr(gpu, "_backend", lambda device: backend)
    native.set_backend(CPU, 0)
    gpu.prepare_on_first_use(lambda use: check.first_failure(use), "cpu")
    with standin.set_to(most_blocks=0):
        yield standin.controls()
    native.on_first_use("cpu", lambda device: True)
    native.before_each_family("cpu", None)
    native.set_backend(CPU, next(iter(native.cpu_backends().values())))


def assert_free_of_conflicts():
    x = leaf(9)
    F.relu(x).mul_(2).sum().backward()
    assert torch.equal(x.grad, 2.0 * (x > 0))
    if torch.__version__ < "2.9":  # there, with no kernels, our ops alone cannot protect what a stock op saved
        return
    hidden = x * 1
    saver = hidden.sin()
    total = (saver + F.relu_(hidden)).sum()
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], x.cos() + (x > 0))


def test_the_first_use_checks_once_and_leaves_the_rng_alone(emulator):
    x, state = leaf(9), torch.get_rng_state()
    for expected in (3, 1):
        with growth(standin.launches) as launches:
            assert F.relu(x).grad_fn.name().startswith("Safe")
        assert launches() == expected
    assert torch.equal(state, torch.get_rng_state())


def test_only_what_is_used_is_compiled_in_parallel_and_announced(emulator, compilations, monkeypatch, caplog):
    both_at_once, compile_kernel = threading.Barrier(2, timeout=60), cuda.compile_kernel
    monkeypatch.setattr(units, "jobs", lambda: 2)
    monkeypatch.setattr(cuda, "compile_kernel", lambda *what: (both_at_once.wait(), compile_kernel(*what))[1])
    F.relu(leaf(64, dtype=torch.float32)).sum().backward()
    assert {name for name, _ in compilations} == RELU_IN_TRAINING and len(compilations) == 2
    assert ["compiling each CUDA kernel" in message for message in caplog.messages] == [True]


def test_kernels_that_were_kept_are_checked_in_silence(emulator, caplog):
    for name in RELU_IN_TRAINING:
        cuda.kernel(name, "compute_80")
    F.relu(leaf(64, dtype=torch.float32))
    assert len(gpu._passed) == 1 and caplog.messages == []


def kinds_in(works):
    """Each kernel's template, dtype and form."""
    return {(*work.name.split("_")[2:4], "General" in work.name) for work in works}


OPS = {
    "activation": F.silu,
    "add": lambda x: F.add_relu(x.clone(), x),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "residual": lambda x: F.batch_norm_act(x.clone(), None, None, training=True, residual=x),
    "chain": lambda x: F.relu_(F.batch_norm(x, None, None, training=True)),
    "group_norm": lambda x: F.group_norm(x, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_an_op_launches_no_kind_of_kernel_that_its_checks_have_not(emulator, dtype):
    """No block runs here: a check only has to launch its kernels, and does that once however often it is asked."""
    emulator.most_blocks, asked, covered = standin.NO_BLOCKS, set(), {}
    shapes = [(2, 4, 96, 96), (3, 5, 97, 97), (64, 4, 3, 1), (3, 12, 3, 1), (101, 37), (13, 37), (4, 1, 3, 3)]
    for shape, op, odd in itertools.product(shapes, OPS, ["nothing", "input", "gradient"]):
        if shape == (101, 37) and op.startswith("group_norm"):  # so many tiny planes go to stock's kernel
            continue
        native.before_each_family("cpu", lambda *use: asked.add(gpu.Use(*use)) or True)
        asked.clear()
        x, dy = (torch.zeros(shape, dtype=dtype) for _ in range(2))
        x, dy = (LAYOUTS["unaligned"](each) if odd == name else each for each, name in [(x, "input"), (dy, "gradient")])
        with standin.trace() as used:
            torch.autograd.grad(OPS[op](x.requires_grad_()), x, dy)
        native.before_each_family("cpu", None)
        for use in asked - set(covered):
            with standin.trace() as covered[use]:
                check.first_failure(use)
        vouched = kinds_in(work for use in asked for work in covered[use])
        assert used and kinds_in(used) - vouched == set(), (shape, op, odd)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_each_short_check_passes_and_notices_a_kernel_that_stops_early(emulator, dtype):
    gpu._prepare(CPU)
    native.before_each_family("cpu", None)
    families = itertools.product(["none", "gelu_tanh", "planes", "columns", "groups"], [False, True])
    for family, general in [*families, ("losses", True), *[("programs", True)] * (dtype == torch.float32)]:
        use = gpu.Use(CPU, dtype, family, general)
        assert check.first_failure(use) is None
        with standin.set_to(most_blocks=1):
            assert "off by" in check.first_failure(use)


def test_a_later_failure_leaves_a_recorded_graph_right(emulator, any_size):
    x, weight = leaf(4, 3, 8), leaf(4, 3, 8)
    expected = torch.autograd.grad((F.silu(x) * weight).sum(), (x, weight))
    with safe_ops.patch():
        total = (torch.nn.functional.silu(x) * weight).sum()
    with standin.set_to(most_blocks=1), pytest.warns(RuntimeWarning, match="self-check"):
        y = F.group_norm(x, 1)
    with rebuilding():
        torch.testing.assert_close(torch.autograd.grad(total, (x, weight)), expected)
    assert torch.equal(y, torch.nn.functional.group_norm(x, 1)) and native.backend_name(CPU) is None


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."),
        RuntimeError("safe_ops: could not load the CUDA kernel 'safe_ops_ForwardSweep': out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 90000 bytes."),
    ],
    ids=["allocator", "driver", "host"],
)
def test_too_little_memory_puts_the_check_off(emulator, monkeypatch, caplog, capsys, error):
    def run_out(*arguments):
        raise error

    monkeypatch.setenv("SAFE_OPS_NATIVE", "required")
    x, norm = leaf(2, 4, 5), torch.nn.InstanceNorm1d(4, track_running_stats=True).double()
    ours = safe_ops.convert(copy.deepcopy(norm))
    with monkeypatch.context() as crowded, growth(standin.launches) as launches:
        crowded.setattr(check._Trial, "_pair", run_out)
        assert_free_of_conflicts()
        torch.testing.assert_close((ours(x), ours.state_dict()), (norm(x), norm.state_dict()))
        assert cli.main(["check"]) == 2 and "FAIL" not in capsys.readouterr().out
        assert launches() == 0
    assert ["no memory free" in text for name, _, text in caplog.record_tuples if name == "safe_ops"] == [True]
    assert F.relu(leaf(9)).grad_fn.name().startswith("Safe")


def test_a_call_through_the_dispatcher_counts_as_a_use(emulator):
    with safe_ops.patch():
        assert torch.relu(leaf(9)).grad_fn.name().startswith("Safe")


def refuse(tensor):
    raise AssertionError("the check has used the caller's hooks")


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autograd.graph.saved_tensors_hooks(refuse, refuse),
    ],
    ids=["inference_mode", "autocast", "hooks"],
)
def test_the_check_is_apart_from_the_callers_state(emulator, context):
    with context():
        F.relu(torch.ones(3))
    assert native.backend_name(CPU) == "cuda"


def test_other_threads_wait_for_the_verdict(emulator):
    emulator.most_blocks = 1
    x, results = torch.randn(100_000), []
    threads = [threading.Thread(target=lambda: results.append(F.relu(x))) for _ in range(3)]
    with pytest.warns(RuntimeWarning, match="self-check"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [torch.equal(y, x.relu()) for y in results] == [True] * 3


def test_nothing_is_checked_during_graph_capture(emulator, monkeypatch):
    with monkeypatch.context() as capture, growth(standin.launches) as launches:
        capture.setattr(gpu, "_is_capturing", lambda device: True)
        assert_free_of_conflicts()
        assert launches() == 0
    assert F.relu(leaf(9)).grad_fn.name().startswith("Safe")


def no_compiler(device):
    raise BuildError("NVRTC does not load.")


@pytest.mark.parametrize("cause", ["failed their self-check", "NVRTC does not load"])
def test_the_fallback_takes_over_with_one_warning(emulator, monkeypatch, cause):
    emulator.most_blocks = 1  # the kernels now leave most of a tensor unwritten
    if cause == "NVRTC does not load":
        monkeypatch.setattr(gpu, "_backend", no_compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_free_of_conflicts()
        assert_free_of_conflicts()
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert native.backend_name(CPU) is None


@pytest.mark.parametrize("cause", ["they failed their self-check", "NVRTC does not load"])
def test_the_fallback_can_be_made_an_error(emulator, monkeypatch, cause):
    emulator.most_blocks = 1
    if cause == "NVRTC does not load":
        monkeypatch.setattr(gpu, "_backend", no_compiler)
    monkeypatch.setenv("SAFE_OPS_NATIVE", "required")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"forbids the fallback: {cause}"):
            F.relu(torch.ones(3))


def test_the_check_command_passes(device, capsys):
    assert cli.main(["check", "--device", str(device)]) == 0
    assert f"checks passed with the {native.backend_name(device)} kernels" in capsys.readouterr().out


def test_the_check_command_reports_wrong_kernels(emulator, capsys):
    F.relu(torch.ones(3))
    native.before_each_family("cpu", None)  # as the command does on a GPU
    emulator.most_blocks = 1
    assert cli.main(["check"]) == 1
    assert "FAIL" in capsys.readouterr().out


def test_the_check_notices_a_small_error_in_a_gradient(monkeypatch):
    class Skewed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: dy * (1 + 64 * torch.finfo(dy.dtype).eps))

    monkeypatch.setattr(F, "leaky_relu", lambda x, inplace=False: torch.nn.functional.leaky_relu(Skewed.apply(x)))
    assert [result.dtype for result in check.full(CPU) if result.case == "leaky_relu" and not result.passed] == list(
        check.DTYPES
    )
    assert "leaky_relu" in check.first_failure(gpu.Use(CPU, torch.float32, "leaky_relu", False))


@pytest.mark.parametrize("name", ["cuda:99", "meta", "gpu"])
def test_the_check_command_refuses_a_device_it_cannot_use(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--device", name])
    assert name in capsys.readouterr().err


@pytest.mark.cuda
@needs_gpu
class TestOnAGpu:
    @staticmethod
    def step(x):
        y = F.batch_norm_act(x, None, None, training=True, residual=x)
        assert y.grad_fn.name().startswith("Safe")
        return y.detach(), *torch.autograd.grad(y, x, x.detach())

    @pytest.mark.skipif(standin.IS_THE_GPU, reason="the stand-in replays no graph")
    def test_a_captured_step_replays_on_new_data(self):
        x, stream, graph = leaf(8, 5, 33, 33, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step(x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            captured = self.step(x)
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, self.step(x), rtol=0, atol=0)

    def test_a_step_does_not_synchronise(self):
        x = leaf(8, 5, 33, 33, device="cuda")
        self.step(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.step(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
