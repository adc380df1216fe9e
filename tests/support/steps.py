"""Whole training steps, for checking memory() against the allocator."""

import copy

import pytest
import torch

import safe_ops
from safe_ops._tools import measure

from .families import model_and_input

LEVELS = {"stock": None, "recompute=False": False, "recompute=True": True, 'recompute="more"': "more"}
KINDS = ["group_norm", "inception", "dynunet", "llama"]


def measured(step, **options):
    with safe_ops.memory(quiet=True, **options) as report:
        step()
    return report


def adam_step(model, x, autocast=False):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    passes = measure.training_step(torch.autocast(x.device.type, enabled=autocast)(model), x)

    def step():
        passes()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def check_peak_and_forecast(name, start, device, autocast=False, repeats=4):
    """The report on a step at the level `start`, against the allocator's peak at every level."""
    stock, x = model_and_input(name, device=device)
    x = torch.cat([x] * repeats)
    actual, reports = {}, {}
    for level, recompute in LEVELS.items():
        model = copy.deepcopy(stock)
        step = adam_step(model if recompute is None else safe_ops.convert(model, recompute=recompute), x, autocast)
        actual[level] = measure.peak_memory(step, device)
        if level == start:
            with safe_ops.memory(quiet=True) as reports[level]:
                step()
    report = reports[start]
    predicted = {level: peak - report.before for level, peak in report.levels.items()}
    assert report.device == str(device) and not report.unpredicted, report.unpredicted
    assert report.peak - report.before == pytest.approx(actual[start], rel=0.02), (report, actual)
    assert predicted == pytest.approx(actual, rel=0.05), (predicted, actual)
    for level in list(LEVELS)[2:]:
        saving = actual["stock"] - actual[level]
        assert saving > 0 and predicted["stock"] - predicted[level] == pytest.approx(saving, rel=0.05), (
            predicted,
            actual,
        )
    print(name, start, {level: round(predicted[level] / actual[level], 4) for level in LEVELS})
    return report
