"""Our kernels for max-pooling, upsampling and changing the layout give what stock's do."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, assert_near, assert_same, channels_last, consume, growth, name_of, native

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


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_upsampling_is_stocks_to_rounding_and_is_rebuilt_exactly(cpu_backend, fused_at_any_size, threads, dtype):
    for seed in range(100):
        chance, dims = random.Random(seed), 2 + seed % 2
        x = torch.nn.Parameter(torch.randn(2, 3, *(chance.randint(2, 21) for _ in range(dims))).to(dtype))
        scales = [*(chance.choice([0.6, 1, 2, 3.3]) for _ in range(dims - 1)), chance.choice([2, 2.5, 4])]
        sizes = [int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
        options = {"mode": ["bilinear", "trilinear"][seed % 2], "align_corners": seed % 3 == 0}
        options |= {"scale_factor": scales} if seed % 5 < 3 else {"size": sizes}
        with safe_ops.patch(), growth(native.kernel_calls) as calls:
            y = F.interpolate(x, **options)
            assert calls() == 1
            unpack, actual = consume(y), y.detach().clone()
            with torch.inference_mode():
                assert_same(F.interpolate(x, **options), actual)
        del y
        assert_same(unpack()[0], actual)
        expected = F.interpolate(x.to(torch.promote_types(dtype, torch.float32)), **options)
        assert_near(actual, expected.double())
        assert actual.stride() == expected.stride() and calls() > 1 + (actual.numel() > 8 * x.numel())


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(
    "shape", [(2, 3, 70, 71), (3, 130, 9, 5), (1, 64, 32, 32), (2, 9, 11, 12, 13), (1, 4100, 2, 2)], ids=str
)
def test_a_change_of_layout_moves_every_element_to_its_place(threads, shape, dtype):
    x, dy = torch.rand(shape).to(dtype) + 1, torch.randn(shape).to(dtype)
    for given, slope in ((channels_last(x), dy), (x, channels_last(dy))):
        y = safe_ops.functional.relu(given.requires_grad_())
        with torch.profiler.profile() as profile:
            (gradient,) = torch.autograd.grad(y, given, slope)
        assert_same(gradient, dy)
        assert "aten::copy_" not in {event.name for event in profile.events()}
