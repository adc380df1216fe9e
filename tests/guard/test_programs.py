"""Random programs against their oracles. SAFE_OPS_PROGRAMS sets how many are run."""

import os
from collections import Counter

import pytest
import torch
from support import CONFLICT, growth, native
from support.oracle import assert_right_or_loud, outcome
from support.programs import LOCKED, OPS, UNSAVED, VIEWS, WRITES, Program

PROGRAMS = int(os.environ.get("SAFE_OPS_PROGRAMS", "1200"))
PARTS = 4
THOROUGH = 1200  # later programs are run in one way each, and not on stock
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# Every program of the first mix must run. One of the others may raise instead, for the reasons given.
MIXES = [
    ([VIEWS, OPS, OPS, WRITES], ()),
    (
        [VIEWS + LOCKED, OPS, OPS, WRITES],
        ("is a view and", "and its base or another view"),
    ),  # a write that goes round a locked view
    ([VIEWS, OPS + UNSAVED, OPS, WRITES], ("autograd had not saved it",)),
]


def check(seed, tally):
    steps, excuses = MIXES[seed // PARTS % len(MIXES)]
    oracle = outcome(seed, steps, "oracle")
    ways = [["patch", "convert"][seed // PARTS % 2], *([] if Program.split in steps[0] else ["guard"])]
    if seed >= THOROUGH:
        ways = [ways[seed // 100 % len(ways)]]
    for way in ways:
        with growth(native.rebuilds) as rebuilds:
            ours = outcome(seed, steps, way)
        assert_right_or_loud(ours, oracle, excuses, 1e-10 if way == "guard" else 1e-8, f"program {seed}, {way}")
        if isinstance(ours, str):
            tally["raised"] += way == ways[0]
            continue
        tally["rebuilt"] += rebuilds() > 0
        tally.update(ours[2])
    if (
        not excuses and seed < THOROUGH
    ):  # then `ours` is the guard's, which must be stock's to the bit wherever stock runs
        stock = outcome(seed, steps, "stock")
        tally["conflicts"] += isinstance(stock, str) and CONFLICT in stock
        assert isinstance(stock, str) or torch.equal(stock[0], ours[0]), f"program {seed}"


@pytest.mark.parametrize("threads", [1], indirect=True)
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, PARTS))])
def test_each_program_is_right_or_loud(part, threads, any_size, verified, anywhere):
    seeds, tally = range(part, PROGRAMS, PARTS), Counter()
    for seed in seeds:
        check(seed, tally)
    print(len(seeds), "programs:", {name: tally[name] for name in ("conflicts", "rebuilt", "raised")})
    each_mix = min(PROGRAMS, THOROUGH) / PARTS / len(MIXES)
    assert each_mix / 5 < tally["conflicts"] < each_mix * 4 / 5
    assert tally["rebuilt"] > len(seeds) / 20
    assert tally["raised"] < len(seeds) / 12
    assert all(tally[step.__name__] for step in VIEWS + LOCKED + OPS + UNSAVED + WRITES)
