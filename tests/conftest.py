import hypothesis
import pytest
import torch
from support import CPU, native

import safe_ops

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    yield
    safe_ops.unpatch()
    assert safe_ops._compat.top_hooks() is None


@pytest.fixture(params=["avx512", "avx2", "baseline", "cuda"])
def device(request):
    """Runs a test on each back end, and fails it if no native kernel ran."""
    backends = native.cpu_backends()
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
    elif request.param in backends:
        native.set_backend(CPU, backends[request.param])
    else:
        pytest.skip(f"this processor cannot run {request.param}")
    before = native.kernel_calls()
    yield torch.device("cuda", 0) if request.param == "cuda" else CPU
    native.set_backend(CPU, next(iter(backends.values())))
    assert native.kernel_calls() > before, "no native kernel ran"


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)
