"""Random programs that draw every rule, among writes and views. SAFE_OPS_PROGRAMS sets how many are run."""

import os
from collections import Counter

import pytest
import torch
from support import recipe_events
from support.oracle import assert_right_or_loud, outcome
from support.programs import OPS, REPLAYED, VIEWS, WRITES
from support.rules import CHEAP, PRODUCTS

PROGRAMS = int(os.environ.get("SAFE_OPS_PROGRAMS", "1200"))
PARTS = 3
STEPS = [VIEWS, REPLAYED, REPLAYED, OPS, WRITES, WRITES]
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]


@pytest.mark.parametrize("threads", [1], indirect=True)
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, PARTS))])
def test_each_program_is_right(part, threads, any_size, verified, request, anywhere):
    if part == 1:
        request.getfixturevalue("no_kernels")
    seeds, tally = range(part, PROGRAMS, PARTS), Counter()
    for seed in seeds:
        way = ["more", "patch", "more", "convert"][seed // PARTS % 4]
        with recipe_events() as events:
            ours = outcome(seed, STEPS, way)
        assert_right_or_loud(ours, outcome(seed, STEPS, "oracle"), (), 1e-8, f"program {seed}, {way}")
        if not isinstance(ours, str) and events()["verified"]:
            tally.update({"rebuilt", *ours[2]})
    print(len(seeds), "programs,", tally["rebuilt"], "of which rebuilt something")
    assert tally["rebuilt"] > len(seeds) * 3 / 4
    # Older versions have no second derivative for grid_sample, and the programs take one.
    missing = {row for row in CHEAP | PRODUCTS if not tally[row]}
    assert missing <= (set() if torch.__version__ >= "2.14" else {"grid_sampler_2d", "grid_sampler_3d"})
