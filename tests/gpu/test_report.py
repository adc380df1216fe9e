"""memory() on a GPU, against its caching allocator."""

from concurrent.futures import ThreadPoolExecutor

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


def test_weights_from_another_thread_are_weights():
    with safe_ops.memory(quiet=True, predict=False) as report:
        model = ThreadPoolExecutor(1).submit(nn.Linear, 4096, 4096, device=GPU).result()
        model(torch.ones(8, 4096, device=GPU)).sum().backward()
    assert report.split["weights"] >= 64 * 2**20 and sum(report.split.values()) == report.peak
    assert min(min(split.values()) for _, split in report._history) >= 0


def test_the_report_when_the_gpu_runs_out():
    with GPU:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(40)))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError), safe_ops.memory(quiet=True) as report:
            model(torch.ones(2**14, 256, device=GPU))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert report.device == str(GPU) and report.split["saved"] > 0.7 * 2**29
    assert "CUDA out of memory" in report.out_of_memory and report.line == 'safe_ops.patch(budget="auto")'
