"""Memory and time for each family of models, at both levels of recomputation."""

import copy

import pytest
import torch
from families import CASES

import safe_ops
from safe_ops._native.loader import extension
from safe_ops._tools import measure
from safe_ops._tools.bench.race import OURS, STOCK
from safe_ops._tools.bench.variants import MORE

CPU = torch.device("cpu")


def steps_of(name, levels):
    torch.manual_seed(0)
    stock, x = CASES[name].make().train(), CASES[name].input()
    models = {STOCK: stock, **{key: safe_ops.convert(copy.deepcopy(stock), recompute=levels[key]) for key in levels}}
    for parameter in (parameter for model in models.values() for parameter in model.parameters()):
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    return {key: measure.training_step(model, x) for key, model in models.items()}


def memory_shares(steps):
    peaks = {key: measure.peak_memory(step, CPU) for key, step in steps.items()}
    return {key: peak / peaks[STOCK] for key, peak in peaks.items()}


@pytest.mark.parametrize("name", CASES)
def test_family(time_against_stock, report, name):
    case, steps = CASES[name], steps_of(name, {OURS: True, MORE: "more"})
    memory, time = memory_shares(steps), time_against_stock(steps, rounds=5)
    report(f"{name}: peak memory", memory[OURS], f"at most {case.memory}")
    report(f"{name}: step time", time[OURS], "at most 1.10")
    report(f"{name}, more: peak memory", memory[MORE], f"at most {case.more or case.memory}")
    report(f"{name}, more: step time", time[MORE], "at most 1.15" if case.more else "none")


def test_with_no_kernels(time_against_stock, report):
    extension.set_backend(CPU, 0)
    try:
        steps = steps_of("resnet50", {OURS: True})
        report("resnet50 with no kernels: peak memory", memory_shares(steps)[OURS], "at most 0.65")
        report("resnet50 with no kernels: step time", time_against_stock(steps, rounds=5)[OURS], "none")
    finally:
        extension.set_backend(CPU, next(iter(extension.cpu_backends().values())))
