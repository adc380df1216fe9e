"""These tests compare no value that a stock kernel computed, so they hold on the stand-in as on a real GPU.

tests/native/test_standin.py runs them on the stand-in.
"""

import pytest
import standin
import torch

import safe_ops
from safe_ops._native.loader import native


@pytest.fixture(autouse=True)
def gpu(request):
    """Has the kernels checked and installed. The stand-in then runs none of their blocks, unless a test asks."""
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.node.get_closest_marker("traced") and not standin.IS_THE_GPU:
        pytest.skip("only the stand-in tells what was queued")
    for index in range(torch.cuda.device_count()):
        safe_ops.functional.relu(torch.ones(8, device=f"cuda:{index}"))
        assert native.backend_name(torch.device("cuda", index)) == "cuda"
    if not standin.IS_THE_GPU:
        yield
        return
    with standin.set_to(most_blocks=standin.NO_BLOCKS):
        yield
