"""The fused loss alone, language models whose peak is the loss, and other programs with one large tensor."""

import copy

import pytest
import torch
from publish import BY_HAND
from support import CPU
from support.budgets import UNMET, with_gradients
from support.cases import cases, load
from support.language_models import KINDS, chunked_loss, language_model, texts

import safe_ops
from safe_ops._tools import measure
from safe_ops._tools.bench import race
from safe_ops._tools.bench.race import BUDGETED, OURS, STOCK

LOSSES = [
    ((1536, 32000), torch.float32),
    ((1536, 32000), torch.bfloat16),
    ((256, 128256), torch.float32),
    ((256, 1000), torch.float32),
    ((2, 150, 128, 128), torch.float32),
    ((4, 21, 256, 256), torch.float32),
]


def measured(case, steps, budget=None, weights=0):
    """The first step gives each peak."""
    peaks = {name: weights + measure.peak_memory(step, CPU) for name, step in steps.items()}
    results = {result.contender: result for result in race.timed(case, steps, CPU, rounds=7)}
    for name, result in results.items():
        result.peak_bytes, result.budget_bytes = peaks[name], budget if name == BUDGETED else None
    return results


@pytest.mark.published("losses")
@pytest.mark.parametrize(("shape", "dtype"), LOSSES, ids=str)
def test_loss(report, record, shape, dtype):
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    target = torch.randint(shape[1], x[:, 0].shape)
    libraries = {OURS: safe_ops.functional, STOCK: torch.nn.functional}
    steps = {name: lambda F=F: torch.autograd.grad(F.cross_entropy(x, target), x) for name, F in libraries.items()}
    torch.testing.assert_close(steps[OURS](), steps[STOCK]())
    results = measured(f"{'x'.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}", steps)
    record(results.values())
    report("cross-entropy: times as fast as stock's", results[OURS].speedup, "at least 2")


@pytest.mark.published("logits")
@pytest.mark.parametrize("kind", KINDS)
def test_language_model(report, require, record, kind):
    stock, tokens = with_gradients(language_model(kind)), texts()
    weights = measure.held_by(stock)

    def step_of(model):
        def step():
            output = model(tokens, labels=tokens)
            output.loss.backward()

        return step

    steps = {STOCK: step_of(stock), BY_HAND: lambda: chunked_loss(stock, tokens).backward()}
    steps[OURS] = step_of(safe_ops.convert(with_gradients(copy.deepcopy(stock))))
    budget = (weights + measure.peak_memory(steps[STOCK], CPU)) // 5
    steps[BUDGETED] = step_of(safe_ops.convert(with_gradients(copy.deepcopy(stock)), budget=budget))
    results = measured(kind, steps, budget, weights)
    record(results.values())
    ours, whole = (results[name].peak_bytes for name in (OURS, STOCK))
    report("language models: peak, less the weights", (ours - weights) / (whole - weights), "at most 0.70")
    report("a fifth: time against a chunked loss", results[BY_HAND].speedup / results[BUDGETED].speedup, "at most 1.1")
    require({"a fifth: peak memory": (results[BUDGETED].peak_bytes / whole, 0.20)})


@pytest.mark.published("programs")
@pytest.mark.filterwarnings(f"ignore:{UNMET}")
@cases("memory")
def test_program(report, record, path):
    (model, loss), (by_hand, its_loss) = load(path).build(), load(path).by_hand()
    with_gradients(model), with_gradients(by_hand)
    steps = {STOCK: lambda: loss().backward(), BY_HAND: lambda: its_loss().backward()}
    budget = measure.peak_memory(steps[STOCK], CPU) // 4

    def budgeted():
        with safe_ops.patch(budget=budget):
            loss().backward()

    results = measured(path.stem.replace("_", " ").capitalize(), steps | {BUDGETED: budgeted}, budget)
    record(results.values())
    report("programs at a quarter: peak", results[BUDGETED].peak_bytes / results[STOCK].peak_bytes, "at most 0.30")
