"""The policy, on numbers alone."""

import hypothesis
import pytest
from hypothesis import strategies as st
from support import native

USED, NO_GAIN, TOO_COSTLY = "used", "kept: its ingredients are no smaller", "kept: rebuilding costs too much"
SIZE, ELEMENTS = 4000, 1000


def judge(kept=0, moved=0, flops=0, shared=(0, 0), may_be_shared=False, on_gpu=False, scale=1):
    added = moved * scale, flops * scale
    total = added[0] + shared[0] * scale, added[1] + shared[1] * scale
    return native.judge(on_gpu, SIZE * scale, ELEMENTS * scale, kept * scale, added, total, may_be_shared)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("offer", "verdict"),
    [
        ({"moved": 16 * SIZE}, USED),
        ({"moved": 16 * SIZE + 1}, TOO_COSTLY),
        ({"moved": 8 * SIZE, "kept": SIZE // 2}, USED),
        ({"moved": 9 * SIZE, "kept": SIZE // 2}, TOO_COSTLY),
        ({"moved": 2 * SIZE, "shared": (30 * SIZE, 0)}, USED),
        ({"moved": 2 * SIZE, "shared": (31 * SIZE, 0)}, TOO_COSTLY),
        ({"kept": SIZE}, NO_GAIN),
        ({"kept": SIZE, "may_be_shared": True}, USED),
        ({"kept": SIZE + 1, "may_be_shared": True}, NO_GAIN),
    ],
)
def test_the_limits_are_those_of_the_manual(offer, verdict, on_gpu):
    assert judge(**offer, on_gpu=on_gpu) == verdict


@pytest.mark.parametrize(("on_gpu", "most"), [(False, 400), (True, 5000)])
def test_products_are_cheaper_on_a_gpu(on_gpu, most):
    assert judge(flops=most * ELEMENTS, on_gpu=on_gpu) == judge(shared=(0, 2 * most * ELEMENTS), on_gpu=on_gpu) == USED
    assert judge(flops=(most + 1) * ELEMENTS, on_gpu=on_gpu) == TOO_COSTLY
    assert judge(shared=(0, (2 * most + 1) * ELEMENTS), on_gpu=on_gpu) == TOO_COSTLY


offers = st.fixed_dictionaries(
    {"kept": st.integers(0, 2 * SIZE), "moved": st.integers(0, 20 * SIZE), "flops": st.integers(0, 500 * ELEMENTS)}
)


@hypothesis.given(offers, st.sampled_from(["kept", "moved", "flops"]), st.integers(1, SIZE))
def test_a_worse_offer_is_never_taken_where_a_better_one_is_refused(offer, cost, more):
    assert judge(**offer) == USED or judge(**{**offer, cost: offer[cost] + more}) != USED


@hypothesis.given(offers)
def test_the_verdict_is_the_same_at_any_size(offer):
    assert judge(**offer) == judge(**offer, scale=1 << 24)
