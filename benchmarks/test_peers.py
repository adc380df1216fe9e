"""Our settings, compiled or not, against torch.compile and the other peers. Compiling takes most of the time."""

import pytest
from families import race_of

from safe_ops._tools.bench import race
from safe_ops._tools.bench.race import BUDGETED, OURS, STOCK
from safe_ops._tools.bench.variants import COMPILED, entrants

# The budgets of each model's curve, as shares of stock's peak.
CURVES = {
    "resnet50": (1.1, 0.7, 0.5, 0.35, 0.25, 0.2),
    "mobilenet_v2": (1.1, 0.5, 0.35, 0.28, 0.22),
    "dynunet": (1.1, 0.8, 0.65, 0.55, 0.48),
    "vit_small": (1.1, 0.7, 0.5, 0.3, 0.16, 0.11),
}


@pytest.mark.published("peers")
def test_against_compile(report, require, record, rounds):
    results = race_of("resnet50", [STOCK, "compile", "compile, budget 0.5", COMPILED]).run(rounds, "warm")
    record(results)
    stock, compiled, _, ours = results
    report("resnet50, compiled: time", compiled.speedup / ours.speedup, "at most 1.10")
    require({"resnet50, compiled: peak memory": (ours.peak_bytes / stock.peak_bytes, 0.62)})


@pytest.mark.parametrize("name", CURVES)
def test_against_every_peer(report, rounds, name):
    peers = [peer for peer in race.installed(race.PEERS) if peer != "out-of-place"]
    contest = race_of(name, entrants(peers, training=True))
    contest.add_budgets({f"{BUDGETED}, {share}": int(share * contest.peaks[STOCK]) for share in CURVES[name]})
    results = contest.run(rounds, "warm")
    ours = [result for result in results if result.library in (OURS, BUDGETED)]
    for peer in (result for result in results if result.library not in (OURS, BUDGETED, STOCK)):
        # Where none of ours is as small, the smallest stands in.
        room = max(1.01 * peer.peak_bytes, min(result.peak_bytes for result in ours))
        best = max((result for result in ours if result.peak_bytes <= room), key=lambda result: result.speedup)
        report(f"{name}: {best.contender} / {peer.contender}: time", peer.speedup / best.speedup, "at most 1")
        report(f"{name}: {best.contender} / {peer.contender}: memory", best.peak_bytes / peer.peak_bytes, "at most 1")


def test_compiled_resnet18(require):
    peaks = race_of("resnet18", [COMPILED, "compile"]).peaks
    require({"resnet18, compiled: peak memory against compiled stock": (peaks[COMPILED] / peaks["compile"], 0.80)})
