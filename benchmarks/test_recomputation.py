"""Memory and time for each family of models, at both levels of recomputation."""

import pytest
from families import CASES, race_of

from safe_ops._native.loader import extension
from safe_ops._tools.bench.race import OURS, STOCK
from safe_ops._tools.bench.variants import MORE


@pytest.mark.parametrize("name", CASES)
def test_family(request, report, require, record, rounds, name):
    case, race = CASES[name], race_of(name, [OURS, MORE, STOCK])
    ours, more, stock = results = race.run(rounds, "warm", request.config.getoption("most_rounds"))
    record("families", results)
    report(f"{name}: step time", 1 / ours.speedup, f"at most {case.time}")
    report("all families: step time", 1 / ours.speedup, "at most 0.95")
    report(f"{name}, more: step time", 1 / more.speedup, "at most 1.15" if case.more else "none")
    require(
        {
            f"{name}: peak memory": (ours.peak_bytes / stock.peak_bytes, case.memory),
            f"{name}, more: peak memory": (more.peak_bytes / stock.peak_bytes, case.more or case.memory),
        }
    )


def test_with_no_kernels(report, require, rounds):
    device = CASES["resnet50"].input().device
    extension.set_backend(device, 0)
    try:
        ours, stock = race_of("resnet50", [OURS, STOCK]).run(rounds, "warm")
    finally:
        extension.set_backend(device, next(iter(extension.cpu_backends().values())))
    report("resnet50 with no kernels: step time", 1 / ours.speedup, "none")
    require({"resnet50 with no kernels: peak memory": (ours.peak_bytes / stock.peak_bytes, 0.65)})
