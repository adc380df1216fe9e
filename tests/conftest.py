import os
import sys
import warnings

# The workers share the cores, and OpenMP's idle threads would spin on them. It reads this as torch is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis
import pytest
import standin
import torch
from support import CPU, native, needs_gpu

import safe_ops
from safe_ops._native import gpu
from safe_ops._native.loader import extension

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    yield
    safe_ops.unpatch()
    if state := sys.modules.get("accelerate.state"):  # every Trainer leaves its precision there
        state.AcceleratorState._reset_state(reset_partial_state=True)
    assert safe_ops._torch.top_hooks() is None


@pytest.fixture(autouse=True)
def gpus(request):
    """The GPUs of a test that is marked cuda. They make no self-check, whose calls would count as the test's."""
    found = range(torch.cuda.device_count() if request.node.get_closest_marker("cuda") else 0)
    devices = [torch.device("cuda", index) for index in found]
    for each in devices:
        gpu.prepare_unchecked(each)
    # The tests' tensors are small, and are to be rebuilt there as they are on the CPU.
    before = extension.set_smallest_launched(0) if devices and not request.node.get_closest_marker("launches") else None
    yield devices
    if before is not None:
        extension.set_smallest_launched(before)


@pytest.fixture(autouse=True)
def stocks_values(gpus):
    """On the stand-in, has the CPU compute what stock's kernels would."""
    if not (gpus and standin.IS_THE_GPU):
        yield
        return
    from standin import arithmetic  # it needs a recent torch

    with arithmetic.computing():
        yield


INSTRUCTION_SETS = ["avx512", "avx2", "baseline"]


@pytest.fixture(params=[*INSTRUCTION_SETS, "emulated", "cuda"])
def device(request):
    """Runs a test on each back end, and fails it if no native kernel ran.

    The emulated one interprets the CUDA kernels on the CPU's tensors.
    """
    yield from _on_backend(request)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu_backend(request):
    """Likewise, for the CPU's kernels alone."""
    yield from _on_backend(request)


def _on_backend(request):
    backends, counter = native.cpu_backends(), native.kernel_calls
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
    elif request.param == "emulated":
        if request.node.callspec.params.get("threads", 1) > 1:
            pytest.skip("the CUDA source does not use the CPU's threads")
        native.set_backend(CPU, standin.backend())
        standin.controls().order = standin.ORDERS["shuffled"]
        counter = standin.launches
    elif request.param in backends:
        native.set_backend(CPU, backends[request.param])
    else:
        pytest.skip(f"this processor cannot run {request.param}")
    before = counter()
    yield torch.device("cuda", 0) if request.param == "cuda" else CPU
    native.set_backend(CPU, next(iter(backends.values())))
    assert counter() > before, "no native kernel ran"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def anywhere(request, gpus):
    """Runs a test again with the GPU as the place of new tensors and modules, in full precision."""
    if request.param == "cpu":
        yield
        return
    if standin.IS_THE_GPU:  # its interpreter would take hours over these, and the CPU's kernels can reach its memory
        native.set_backend(gpus[0], next(iter(native.cpu_backends().values())))
    with warnings.catch_warnings():
        # It is deprecated, but its successor is a mode, under which every call takes another path.
        warnings.simplefilter("ignore")
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


@pytest.fixture
def no_kernels(gpus):
    """Takes the kernels from the CPU and from the test's GPUs, and fails the test if a kernel runs."""
    before = native.kernel_calls()
    for each in [CPU, *gpus] if extension else []:
        extension.set_backend(each, 0)
    yield
    if extension:
        extension.set_backend(CPU, next(iter(native.cpu_backends().values())))
    assert native.kernel_calls() == before


@pytest.fixture
def any_size():
    """Gives recipes to tensors however small."""
    before = extension and extension.set_smallest_tagged(0)
    yield
    if extension:
        extension.set_smallest_tagged(before)


@pytest.fixture
def fused_at_any_size(any_size):
    before = extension.set_smallest_fused(0)
    yield
    extension.set_smallest_fused(before)


@pytest.fixture
def verified():
    """Compares every rebuilt tensor with the original, as SAFE_OPS_VERIFY=1 does."""
    before = extension and extension.set_verifying(True)
    yield
    if extension:
        extension.set_verifying(before)


@pytest.fixture(params=["kernels", pytest.param("fallback", marks=pytest.mark.fallback)])
def either_path(request):
    if request.param == "fallback":
        request.getfixturevalue("no_kernels")
    return request.param


def pytest_collection_modifyitems(items):
    for item in items:
        backend = getattr(item, "callspec", None) and item.callspec.params.get("device")
        if backend in ("cuda", "emulated"):
            item.add_marker(backend)
        if backend == "emulated":
            item.add_marker("slow")


def pytest_runtest_logreport(report):
    """Time on a GPU is short, and a run that is cut off never gets to its summary."""
    if report.failed and "cuda" in report.keywords and "PYTEST_XDIST_WORKER" not in os.environ:
        crash = getattr(report.longrepr, "reprcrash", None)
        print(f"\nFAILED {report.nodeid}: {str(crash or report.longrepr)[:300]}", flush=True)


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)
