"""What the guard and recomputation cost on small tensors, and what code outside any scope pays for them."""

import contextlib
import multiprocessing
import statistics

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops._tools import measure
from safe_ops._tools.bench import workloads
from safe_ops._tools.bench.race import OURS, STOCK

PEER = "allow_mutation_on_saved_tensors"
CONTEXTS = {OURS: safe_ops.guard, STOCK: contextlib.nullcontext, PEER: getattr(torch.autograd.graph, PEER)}


def mlp():
    return nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.ReLU())))


@pytest.mark.parametrize(
    ("name", "make", "shape", "target"),
    [
        ("ResNet-18", lambda: workloads.load("resnet18", None).model, (16, 3, 224, 224), 1.02),
        ("MLP", mlp, (32, 64), 1.3),
    ],
    ids=["resnet18", "mlp"],
)
def test_guard(time_against_stock, report, require, name, make, shape, target):
    step = measure.training_step(make(), torch.randn(shape))

    def inside(context):
        def run():
            with context():
                step()

        return run

    steps = {contender: inside(context) for contender, context in CONTEXTS.items()}
    shares = time_against_stock(steps, rounds=15)
    peaks = {contender: measure.peak_memory(steps[contender], torch.device("cpu")) for contender in (OURS, STOCK)}
    report(f"guard, {name}: time", shares[OURS], f"at most {target}")
    report(f"{PEER}, {name}: time", shares[PEER], "none")
    require({f"guard, {name}: peak memory": (peaks[OURS] / peaks[STOCK], 1.01)})


def test_a_converted_mlp(time_against_stock, report):
    x = torch.randn(32, 64)
    steps = {OURS: measure.training_step(safe_ops.convert(mlp()), x), STOCK: measure.training_step(mlp(), x)}
    report("converted MLP: time", time_against_stock(steps, rounds=101)[OURS], "at most 1.10")


def test_hooks_that_do_nothing(time_against_stock, report):
    """PyTorch's own part of the guard's cost."""
    step = measure.training_step(mlp(), torch.randn(32, 64))

    def hooked():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            step()

    report("MLP under hooks that do nothing: time", time_against_stock({OURS: hooked, STOCK: step}, 101)[OURS], "none")


def test_refilling_a_storage(report):
    """As FSDP and offloading do. It should take no longer in a larger graph."""

    def seconds(layers):
        weights, x = [nn.Parameter(torch.eye(32)) for _ in range(layers)], torch.randn(32, 32, requires_grad=True)
        with safe_ops.patch():
            for weight in weights:
                x = (x @ weight).tanh()
        storages = (weight.untyped_storage() for weight in weights)
        return measure.seconds(lambda: next(storages).resize_(0).resize_(4096), torch.device("cpu"), calls=200)

    report("refilling a saved storage, with 5,000 layers against 500: time", seconds(5000) / seconds(500), "1")


def serve_timings(connection, has_had_a_scope):
    if has_had_a_scope:
        with safe_ops.patch():
            pass
    torch.set_num_threads(1)  # or its idle threads would spin while the other process is timed
    step = measure.training_step(mlp(), torch.randn(32, 64))
    while connection.recv():
        connection.send(measure.seconds(step, torch.device("cpu"), calls=5))


def test_code_outside_any_scope(report):
    """Our kernels stay in the dispatcher for good, so stock is a process that has never opened a scope."""
    context, ratios = multiprocessing.get_context("spawn"), []
    for _ in range(5):  # two processes differ by their layout in memory too
        pipes = [context.Pipe() for _ in range(2)]
        for has_had_a_scope, (_, theirs) in enumerate(pipes):
            context.Process(target=serve_timings, args=(theirs, has_had_a_scope)).start()
        rounds = [[ours.send(True) or ours.recv() for ours, _ in pipes] for _ in range(200)]
        ratios.append(statistics.median(after / stock for stock, after in rounds))
        for ours, _ in pipes:
            ours.send(False)
    report("MLP outside any scope: time", statistics.median(ratios), "at most 1.02")
