"""What the guard and recomputation cost on small tensors, and what code outside any scope pays for them."""

import contextlib
import functools
import itertools
import multiprocessing

import pytest
import torch
from publish import GUARD, IDLE_HOOKS, MUTATION
from support import CPU
from torch import nn

import safe_ops
from safe_ops._tools import measure
from safe_ops._tools.bench import race, workloads
from safe_ops._tools.bench.race import OURS, STOCK

CONTEXTS = {
    STOCK: contextlib.nullcontext,
    IDLE_HOOKS: lambda: torch.autograd.graph.saved_tensors_hooks(
        lambda x: x, lambda x: x
    ),  # PyTorch's part of our cost
    GUARD: safe_ops.guard,
    MUTATION: torch.autograd.graph.allow_mutation_on_saved_tensors,
}


def mlp():
    return nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.ReLU())))


def inside(context, step):
    with context():
        step()


@pytest.mark.published("guard")
@pytest.mark.parametrize(
    ("name", "make", "shape", "rounds", "targets"),
    [
        ("ResNet-18", lambda: workloads.load("resnet18", None).model, (16, 3, 224, 224), 7, {GUARD: 1.02}),
        ("MLP, 20 layers of 64", mlp, (32, 64), 101, {GUARD: 1.3, OURS: 1.1}),
    ],
    ids=["resnet18", "mlp"],
)
def test_guard(report, require, record, name, make, shape, rounds, targets):
    x = torch.randn(shape)
    step = measure.training_step(make(), x)
    steps = {contender: functools.partial(inside, context, step) for contender, context in CONTEXTS.items()}
    steps[OURS] = measure.training_step(safe_ops.convert(make()), x)
    results = race.timed(name, steps, CPU, rounds)
    record(results)
    for result in results[1:]:
        most = targets.get(result.contender)
        report(f"{result.contender}, {name}: time", 1 / result.speedup, f"at most {most}" if most else "none")
    guarded, stock = (measure.peak_memory(steps[contender], CPU) for contender in (GUARD, STOCK))
    require({f"guard, {name}: peak memory": (guarded / stock, 1.01)})


def test_refilling_a_storage(time_against_stock, report):
    """As FSDP and offloading do. It should take no longer in a larger graph."""
    graphs = []

    def step(layers):
        weights, x = [nn.Parameter(torch.eye(32)) for _ in range(layers)], torch.randn(32, 32, requires_grad=True)
        with safe_ops.patch():
            for weight in weights:
                x = (x @ weight).tanh()
        graphs.append(x)
        storages = (weight.untyped_storage() for weight in weights)
        return lambda: [storage.resize_(0).resize_(4096) for storage in itertools.islice(storages, 50)]

    shares = time_against_stock({OURS: step(5000), STOCK: step(500)}, min_seconds=0)  # each storage is refilled once
    report("refilling a saved storage, with 5,000 layers against 500: time", shares[OURS], "1")


def serve_steps(connection, has_had_a_scope):
    if has_had_a_scope:
        with safe_ops.patch():
            pass
    torch.set_num_threads(1)  # or its idle threads would spin while the other process is timed
    step = measure.training_step(mlp(), torch.randn(32, 64))
    while connection.recv():
        connection.send([step() for _ in range(20)])


@pytest.mark.parametrize("pair", range(5))  # two processes differ by their layout in memory too
def test_code_outside_any_scope(time_against_stock, report, pair):
    """Our kernels stay in the dispatcher for good, so stock is a process that has never opened a scope."""
    context, ends = multiprocessing.get_context("spawn"), {}
    for name in (STOCK, OURS):
        ends[name], theirs = context.Pipe()
        context.Process(target=serve_steps, args=(theirs, name == OURS), daemon=True).start()
    shares = time_against_stock({name: lambda end=end: end.send(True) or end.recv() for name, end in ends.items()}, 101)
    for end in ends.values():
        end.send(False)
    report("MLP outside any scope: time", shares[OURS], "at most 1.02")
