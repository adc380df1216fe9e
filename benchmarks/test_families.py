"""Memory and time for each family of models: both levels of recomputation, checkpointing, and budgets."""

import pytest
from families import CASES, race_of
from publish import AS_CHECKPOINT

from safe_ops._native.loader import extension, native
from safe_ops._tools.bench.race import BUDGETED, CHECKPOINT, OURS, STOCK
from safe_ops._tools.bench.variants import MORE

# The most time in checkpointing's memory, if that is not checkpointing's own, and a further point: memory and time.
BUDGET_TARGETS = {
    "resnet50": (1.05, 0.20, 1.25),
    "dynunet": (0.95, 0.51, 1.05),
    "diffusion_unet": (1.08, 0.25, 1.18),
    "vit_small": (None, 0.50, 1.08),
    "llama": (None, 0.50, 1.05),
}


@pytest.mark.published("families")
@pytest.mark.parametrize("name", CASES)
def test_family(report, require, record, rounds, most_rounds, name):
    case, race = CASES[name], race_of(name, [STOCK, OURS, MORE, CHECKPOINT])
    race.add_budgets({AS_CHECKPOINT: race.peaks[CHECKPOINT]})
    stock, ours, more, checkpointed, budgeted = results = race.run(rounds, "warm", most_rounds)
    record(results)
    report(f"{name}: step time", 1 / ours.speedup, f"at most {case.time}")
    report("all families: step time", 1 / ours.speedup, "at most 0.95")
    report(f"{name}, more: step time", 1 / more.speedup, "at most 1.15" if case.more else "none")
    report("checkpointing's peak: time against checkpointing", checkpointed.speedup / budgeted.speedup, "at most 0.95")
    if name in BUDGET_TARGETS:
        most = BUDGET_TARGETS[name][0] or 1 / checkpointed.speedup
        report(f"{name}, checkpointing's peak: time", 1 / budgeted.speedup, f"at most {most:.2f}")
    require(
        {
            f"{name}: peak memory": (ours.peak_bytes / stock.peak_bytes, case.memory),
            f"{name}, more: peak memory": (more.peak_bytes / stock.peak_bytes, case.more or case.memory),
        }
    )
    assert not budgeted.is_over_budget


@pytest.mark.parametrize("name", CASES)
def test_budget(report, rounds, name):
    """Twice stock's peak, half of it where checkpointing takes less, and the further point of the targets."""
    race = race_of(name, [STOCK, CHECKPOINT])
    _, further, most = BUDGET_TARGETS.get(name, (None, 2, None))
    shares = {2, further, *([0.5] if race.peaks[STOCK] // 2 > race.peaks[CHECKPOINT] else [])}
    race.add_budgets({f"{BUDGETED}, {share}": int(share * race.peaks[STOCK]) for share in shares})
    before = native.rebuilds()
    race.steps[f"{BUDGETED}, 2"]()
    assert native.rebuilds() == before

    results = race.run(rounds, "warm")
    times = {result.contender: 1 / result.speedup for result in results}
    report("twice stock's peak: step time", times[f"{BUDGETED}, 2"], "below 1")
    if most:
        report(f"{name}, {further} of stock's peak: time", times[f"{BUDGETED}, {further}"], f"at most {most}")
    assert not [result for result in results if result.is_over_budget]


def test_with_no_kernels(report, require, rounds):
    device = CASES["resnet50"].input().device
    extension.set_backend(device, 0)
    try:
        ours, stock = race_of("resnet50", [OURS, STOCK]).run(rounds, "warm")
    finally:
        extension.set_backend(device, next(iter(extension.cpu_backends().values())))
    report("resnet50 with no kernels: step time", 1 / ours.speedup, "none")
    require({"resnet50 with no kernels: peak memory": (ours.peak_bytes / stock.peak_bytes, 0.65)})
