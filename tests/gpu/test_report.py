"""memory() on a GPU, against its caching allocator."""

import pytest
import torch
from support.steps import adam_step, check_peak_and_forecast
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import safe_ops

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("name", "start"), [("inception", "stock"), ("dynunet", "recompute=True"), ("swin", "stock")])
def test_the_peak_and_the_forecast_are_the_allocators(name, start):
    """At a GPU's usual size, since its allocator may round each block up by a megabyte."""
    with sdpa_kernel(SDPBackend.MATH):  # the stand-in has no other
        check_peak_and_forecast(name, start, GPU, autocast=True, repeats=64)


def test_the_peak_counts_what_was_there_before():
    with GPU:
        step = adam_step(nn.Sequential(nn.Linear(100, 999), nn.GELU(), nn.Linear(999, 3)), torch.ones(333, 100))
    torch.cuda.reset_peak_memory_stats()
    with safe_ops.memory(quiet=True, predict=False) as report:
        step()
    assert report.peak == torch.cuda.max_memory_allocated()
    assert report.by_module["Sequential.1 (GELU)"] >= 333 * 999 * 4
