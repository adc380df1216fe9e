"""Comparing a whole model with stock: its results, and its memory."""

import copy
from functools import partial

import torch

import safe_ops
from safe_ops._tools import measure

from . import CPU, held_bytes, state_and_gradients


def results_of(model, x):
    """The outputs, the state and the gradients after one step."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = list(measure.tensors_in(model(x)))
    sum(torch.asinh(y).square().mean() for y in outputs).backward()
    return outputs, state_and_gradients(model)


def memory_shares(stock, x, patched=False, **options):
    """The peak of a training step, and what its forward pass leaves allocated, as shares of stock's."""
    figures = []
    for ours in (True, False):
        model = safe_ops.convert(copy.deepcopy(stock), **options) if ours and not patched else stock
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        if ours and patched:
            safe_ops.patch(**options)
        figures.append((measure.peak_memory(measure.training_step(model, x), CPU), held_bytes(partial(model, x))))
        safe_ops.unpatch()
    return [ours / theirs for ours, theirs in zip(*figures, strict=True)]
