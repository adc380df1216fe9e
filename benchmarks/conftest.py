"""Each benchmark times its contenders with `race.timed`, and the run ends with their ratios beside the targets.

A missed memory target fails the run. Times vary too much for that.
"""

import statistics
from collections import defaultdict

import publish
import pytest
import torch

from safe_ops._tools.bench import race

RATIOS = defaultdict(list)
RUN = publish.Run()


def pytest_addoption(parser):
    parser.addoption("--publish", action="store_true", help="measure the docs' figures; remake their tables and chart")
    parser.addoption("--rounds", type=int, default=3, help="for the real models, the families and the peers")
    parser.addoption("--most-rounds", type=int, default=0, help="go on until a family's ratio is good to 3%%")


def pytest_configure(config):
    config.addinivalue_line("markers", "published(section): its results make that section of results.json")


def section_of(item):
    marker = item.get_closest_marker("published")
    return marker and marker.args[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("publish"):
        items[:] = [item for section in publish.SECTIONS for item in items if section_of(item) == section]
        RUN.cases = len(items)  # before -k leaves any out


@pytest.fixture
def rounds(request):
    return request.config.getoption("rounds")


@pytest.fixture
def most_rounds(request):
    return request.config.getoption("most_rounds")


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
    """record(results) stores one case, if the run is to be published."""
    return lambda results: request.config.getoption("publish") and RUN.store(section_of(request.node), results)


@pytest.fixture
def time_against_stock():
    """Races some steps, and gives each one's time as a share of stock's."""

    def run(steps, rounds=7, **options):
        results = race.timed("", steps, torch.device("cpu"), rounds, **options)
        return {result.contender: 1 / result.speedup for result in results}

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
        terminalreporter.line(RUN.finish())
