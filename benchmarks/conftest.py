"""Each benchmark times its contenders in turn, and the run ends with their ratios beside the targets.

A missed memory target fails the run. Times vary too much for that.
"""

import statistics
from collections import defaultdict

import publish
import pytest
import torch

from safe_ops._tools.bench import race

ROUNDS, MOST_ROUNDS = 7, 40
RATIOS = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--publish", action="store_true", help="store the results, and remake the docs' tables and chart")
    parser.addoption("--rounds", type=int, default=ROUNDS, help="for the families of models, and the peers")
    parser.addoption("--most-rounds", type=int, default=MOST_ROUNDS, help="until a family's ratio is good to 3%%")


@pytest.fixture
def rounds(request):
    return request.config.getoption("rounds")


@pytest.fixture(scope="session", autouse=True)
def _warm_allocator():
    race.warm_allocator()


@pytest.fixture
def report(request):
    """report(what, ratio, target) adds a line to the closing table."""

    def add(what, ratio, target):
        RATIOS[what, target].append((ratio, request.node.callspec.id if hasattr(request.node, "callspec") else ""))

    return add


@pytest.fixture
def require(report):
    """require({what: (ratio, most)}) does likewise, and then fails if any is over."""

    def check(targets):
        for what, (ratio, most) in targets.items():
            report(what, ratio, f"at most {most}")
        assert not {what: target for what, target in targets.items() if round(target[0], 2) > target[1]}

    return check


@pytest.fixture
def record(request):
    """record(section, results) keeps them in results.json, if the run is to be published."""
    return publish.store if request.config.getoption("publish") else lambda section, results: None


@pytest.fixture
def time_against_stock(benchmark):
    """Races some steps, and gives each one's time as a share of stock's. pytest-benchmark also records ours."""

    def run(steps, rounds=ROUNDS):
        results = race.timed("", steps, torch.device("cpu"), rounds)
        benchmark.pedantic(steps[race.OURS], rounds=3)
        shares = {result.contender: 1 / result.speedup for result in results}
        benchmark.extra_info.update(shares)
        return shares

    return run


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("ratios: geometric mean, and the lowest, middle and highest case")
    for (what, target), found in RATIOS.items():
        line = f"{what:58} {statistics.geometric_mean(ratio for ratio, _ in found):5.3f}  (target {target})"
        if len(found) > 1:
            shown = min(found), statistics.median_low(found), max(found)
            line += "".join(f"\n    {ratio:6.3f} {case}" for ratio, case in shown)
        terminalreporter.line(line)
    if config.getoption("publish"):
        publish.write_pages()
