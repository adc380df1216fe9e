"""These tests compare no value that a stock kernel computed, so they hold on the stand-in as on a real GPU.

tests/native/test_standin.py runs them on the stand-in.
"""

import pytest
import standin
import torch

from safe_ops._native.loader import native


@pytest.fixture(autouse=True)
def stocks_values():
    """In place of the fixture above this folder: here stock's kernels are left to do nothing on the stand-in."""


@pytest.fixture(autouse=True)
def gpu(request, gpus):
    """The stand-in runs no block of our kernels, unless a test asks."""
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.node.get_closest_marker("traced") and not standin.IS_THE_GPU:
        pytest.skip("only the stand-in tells what was queued")
    assert {native.backend_name(each) for each in gpus} == {"cuda"}
    if not standin.IS_THE_GPU:
        yield
        return
    with standin.set_to(most_blocks=standin.NO_BLOCKS):
        yield
