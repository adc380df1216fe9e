"""Our kernel for max-pooling gives just what stock's does."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, assert_same, growth, name_of, native

import safe_ops


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_values_and_indices_are_stocks(cpu_backend, fused_at_any_size, threads, dtype):
    ran = 0
    for seed in range(200):
        chance = random.Random(seed)
        kernel, dilation, stride = ([chance.randint(1, most) for _ in range(2)] for most in (5, 3, 4))
        sizes = [(k - 1) * d + 1 + chance.choice([0, 3, 20, 70]) for k, d in zip(kernel, dilation, strict=True)]
        x = torch.randn([2, 5, *sizes][seed % 2 :]).round(decimals=1).to(dtype)
        x.masked_fill_(torch.rand(x.shape) < 0.6, chance.choice([-0.0, -torch.inf, torch.inf, torch.nan]))
        options = (kernel, stride if seed % 5 else None, [chance.randint(0, k // 2) for k in kernel], dilation)
        with safe_ops.patch(), growth(native.kernel_calls) as calls:
            actual = F.max_pool2d(x, *options, ceil_mode=seed % 3 == 0, return_indices=True)
        expected = F.max_pool2d(x, *options, ceil_mode=seed % 3 == 0, return_indices=True)
        assert_same(actual, expected)
        assert torch.equal(actual[0] == 0, expected[0] == 0) and actual[0].stride() == expected[0].stride()
        ran += calls()
    assert ran > 90


@pytest.mark.parametrize("options", [(0,), (2, 0), (2, 2, 5), (50,), ((2, 2, 2),)], ids=str)
def test_bad_arguments_get_stocks_errors(fused_at_any_size, options):
    x = torch.randn(2, 3, 20, 20)
    with pytest.raises(RuntimeError) as stock:
        F.max_pool2d(x, *options)
    with safe_ops.patch(), pytest.raises(RuntimeError) as ours:
        F.max_pool2d(x, *options)
    assert str(ours.value) == str(stock.value)
