"""A chain of recipes is rebuilt by one program, with the bits that stock's kernels gave."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import LAYOUTS, assert_same, consume, growth, leaf, name_of, native, recipe_events
from support.chains import CHAINS

import safe_ops

pytestmark = pytest.mark.usefixtures("fused_at_any_size")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", ["tanh_gelu", "quick_gelu", "swiglu", "dropout"])
def test_a_chain_is_rebuilt_by_one_kernel(device, name, layout):
    x, other = (LAYOUTS[layout](torch.randn(3, 5, 77, device=device)).requires_grad_() for _ in range(2))
    chain = CHAINS.get(name, lambda x, *_: F.silu(x) * torch.empty_like(x).bernoulli_(0.5).div_(0.5))
    with safe_ops.patch():
        y = chain(x, other, None)
        unpack, expected = consume(y), y.detach().clone()
    with growth(native.kernel_calls) as calls:
        values, recipes = unpack()
    assert_same(values, expected)
    assert values.stride() == expected.stride() and recipes > 1 and calls() == 1


def step_at_random(chance, y, other):
    number = chance.choice([2, 0.5, -1.0, 0.044715, 1 / 3, 1e-6, 60000.0, 3])
    operand = chance.choice([number, number, other, other[0], other[:, :1], other[0, 0], other > 0, other.float()])
    return chance.choice(
        [
            *(lambda op=op: op(y, operand) for op in (torch.add, torch.mul, torch.mul, torch.div)),
            lambda: y.clone().mul_(operand),
            lambda: y.clone().add_(operand),
            lambda: torch.sub(y, number),
            lambda: torch.add(y, other, alpha=number),
            lambda: torch.mul(number, y),
            lambda: torch.div(y, number, rounding_mode="floor"),
            lambda: number - y,
            lambda: -y,
            lambda: y ** chance.choice([2, 3, 2.0, 4]),
            lambda: y.to(chance.choice(DTYPES)),
            lambda: y.tanh(),
            lambda: y.clone().sigmoid_(),
            lambda: F.gelu(y),
        ]
    )()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_random_chains_come_back_with_the_same_bits(anywhere, verified, dtype):
    fused = 0
    for seed in range(600):
        chance = random.Random(seed)
        x, other = (torch.nn.Parameter(leaf(7, 45, dtype=dtype) * 4) for _ in range(2))
        x.data[0, :5] = torch.tensor([0.0, -0.0, torch.inf, torch.nan, 1e-7])
        with safe_ops.patch():
            y = x * 1
            for _ in range(chance.randint(1, 4)):
                y = step_at_random(chance, y, other)
            unpack, expected = consume(y), y.detach().clone()
        del y
        with recipe_events() as events:
            assert_same(unpack()[0], expected)
        fused += events()["rebuilt in passing"] > 0
    assert fused > 200
