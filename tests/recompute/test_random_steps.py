"""Random training steps take no more memory than on stock, and give its gradients."""

import copy
from functools import partial

import pytest
import torch
from support import CPU, growth, native
from support.training import Training

import safe_ops
from safe_ops._tools import measure

BATCHES = [
    pytest.param(range(first, first + 8), marks=pytest.mark.slow if first else (), id=f"from {first}")
    for first in range(0, 48, 8)
]


def ways(training):
    for level in (True, "more"):
        yield partial(training.step, safe_ops.convert(copy.deepcopy(training.model), recompute=level))
        yield partial(training.step, training.model, partial(safe_ops.patch, recompute=level))


@pytest.mark.parametrize("seeds", BATCHES)
def test_the_peak_is_within_3_percent_of_stocks(seeds):
    with growth(native.rebuilds) as rebuilds:
        for training in map(Training, seeds):
            stock = measure.peak_memory(partial(training.step, training.model), CPU)
            assert max(measure.peak_memory(step, CPU) for step in ways(training)) <= 1.03 * stock, training
    assert rebuilds() > len(seeds)


@pytest.mark.parametrize("seeds", BATCHES)
def test_the_gradients_are_those_of_keeping_everything(seeds):
    """Our kernels round otherwise than stock's, but recipes change no bit."""
    with growth(native.rebuilds) as rebuilds:
        for training in map(Training, seeds):
            expected = training.step(training.model, partial(safe_ops.patch, recompute=False))
            for level in (True, "more"):
                actual = training.step(training.model, partial(safe_ops.patch, recompute=level))
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=repr(training))
    assert rebuilds() > len(seeds)
