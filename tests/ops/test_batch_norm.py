"""The BatchNorm kernels against float64. test_batch_norm_contract.py covers state, errors and conflicts."""

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    EXACT_ACTIVATIONS,
    LAYOUTS,
    STOCK_ACTIVATIONS,
    assert_near,
    assert_same,
    assert_same_strides,
    channels_last,
    function_of,
    leaf,
    name_of,
    node_names,
)
from support.norms import assert_gradients
from torch.autograd import gradcheck, gradgradcheck

from safe_ops import functional as F


def check(device, shape, dtype, layout, activation, *, residual, training, trainable=(True, True, True)):
    """Compares one forward and backward pass with stock's in float64, from the same rounded inputs."""
    real = torch.float64 if dtype == torch.float64 else torch.float32
    arrange = LAYOUTS[layout]
    x, skip, dy = (torch.randn(shape, device=device).to(dtype) for _ in range(3))
    x, skip = arrange(x * 2 + 1), arrange(skip) if residual else None
    weight, bias, mean, variance = torch.randn(4, shape[1], dtype=real, device=device)
    weight[0], weight[1:], variance = 0, weight[1:] * 2, variance.abs() + 0.5
    wanted = [*trainable, True] if residual else trainable
    inputs = [t.requires_grad_(want) for t, want in zip([x, weight.clone(), bias.clone(), skip], wanted, strict=False)]
    exact = [t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    statistics, exact_statistics = [mean.clone(), variance.clone()], [mean.double().clone(), variance.double().clone()]

    y = F.batch_norm_act(x, *statistics, *inputs[1:3], training, 0.3, 0.1, residual=skip, activation=activation)
    # In channels_last, stock's float64 sums have ten times the error of ours.
    before = TF.batch_norm(exact[0].contiguous(), *exact_statistics, *exact[1:3], training, 0.3, 0.1)
    scale = float(before.detach().abs().max()) + 8
    before = before + exact[3] if residual else before
    expected = EXACT_ACTIVATIONS[activation](before)
    assert y.dtype == dtype
    assert_near(y, expected.detach(), scale=scale)
    # On a GPU, the weights and the mode decide whether cuDNN takes the call, and so how its result lies.
    assert_same_strides(y, TF.batch_norm(x.detach(), mean, variance, weight.clone(), bias.clone(), training, 0.3, 0.1))
    for actual, reference in zip(statistics, exact_statistics, strict=True):
        assert_near(actual, reference, scale=8)
    if not y.requires_grad:
        return

    assert y.grad_fn.name().startswith("SafeBatchNorm")
    assert_gradients(y, inputs, expected, exact, dy, before, activation, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", STOCK_ACTIVATIONS)
def test_every_activation_and_dtype(device, activation, dtype):
    for layout in ("contiguous", "channels_last"):
        for residual in (False, True):
            for training in (False, True):
                check(device, (3, 13, 7, 5), dtype, layout, activation, residual=residual, training=training)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "shape",
    [(2, 1), (16000, 16), (4097, 3), (70, 1001), (3, 5, 20001), (1, 1, 300, 301), (9, 130, 7, 7), (8, 256, 7, 7),
     (300, 33, 2, 2), (2, 64, 33, 33), (700, 9, 9), (2, 3, 9, 17, 33)],
    ids=str,
)  # fmt: skip
def test_shapes_of_every_kind(device, threads, shape, layout):
    check(device, shape, torch.float32, layout, "relu", residual=True, training=True)
    check(device, shape, torch.bfloat16, layout, "silu", residual=False, training=True)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_large_input(layout):
    check("cpu", (8, 64, 112, 112), torch.float32, layout, "relu", residual=True, training=True)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(65, 1024, 7, 7), (67, 1001, 7, 7), (77, 216, 13, 15)], ids=str)
@pytest.mark.slow
def test_outputs_that_bypass_the_cache(cpu_backend, threads, shape, layout):
    """Over 6 MiB in every dtype. The runs of channels start on a vector, on no boundary, and on every other one."""
    check("cpu", shape, torch.float32, layout, "relu", residual=True, training=True)
    check("cpu", shape, torch.bfloat16, layout, "relu6", residual=True, training=True)
    check("cpu", shape, torch.float64, layout, "leaky_relu", residual=True, training=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_vectors_that_span_two_planes_or_rows(cpu_backend, dtype):
    for size in range(1, 50):
        check("cpu", (6, 8, size), dtype, "contiguous", "relu", residual=True, training=True)
        check("cpu", (5, 19, size), dtype, "contiguous", "relu", residual=True, training=True)
        check("cpu", (37, size), dtype, "contiguous", "relu", residual=True, training=True)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.integers(2, 9), st.integers(1, 70), st.lists(st.integers(1, 11), max_size=3)),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
    activation=st.sampled_from(list(STOCK_ACTIVATIONS)),
    residual=st.booleans(),
    training=st.booleans(),
    trainable=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_random_shapes_strides_and_dtypes(device, shape, dtype, layout, activation, residual, training, trainable):
    torch.manual_seed(0)
    shape = (*shape[:2], *shape[2])
    check(device, shape, dtype, layout, activation, residual=residual, training=training, trainable=trainable)


STATISTICS_LAYOUTS = {**LAYOUTS, "rows": lambda x: x.movedim(1, -1).reshape(-1, x.shape[1])}


def statistics_of(x):
    mean, variance = torch.zeros(2, x.shape[1], device=x.device)
    return F.batch_norm(x, mean, variance, training=True, momentum=1), mean, variance


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "rows"])
@pytest.mark.parametrize(("offset", "outlier"), [(0, 0), (1e3, 0), (1e4, 0), (0, 1e6), (1e3, -1e5)])
def test_statistics_are_stable(device, layout, offset, outlier):
    x = torch.randn(16, 8, 56, 56, device=device) + offset
    x[0, :, 0, 0] += outlier
    y, mean, variance = statistics_of(STATISTICS_LAYOUTS[layout](x))
    exact_variance, exact_mean = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(variance.double(), exact_variance, rtol=1e-5, atol=0)
    torch.testing.assert_close(mean.double(), exact_mean, rtol=1e-6, atol=1e-6 * float(exact_variance.max()) ** 0.5)
    assert_near(y, TF.batch_norm(STATISTICS_LAYOUTS[layout](x).double(), None, None, training=True))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "rows"])
def test_a_constant_input_normalises_to_zero(device, layout):
    y, _, variance = statistics_of(STATISTICS_LAYOUTS[layout](torch.full((16, 8, 30, 30), 100.1, device=device)))
    assert y.abs().max() < 1e-6 and variance.max() < 1e-12


@pytest.mark.parametrize("shape", [(8, 64, 28, 28), (4, 3, 200, 200), (20000, 24)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_number_of_threads_changes_no_bit(threads, shape, layout):
    x, weight = LAYOUTS[layout](torch.randn(shape)).requires_grad_(), leaf(shape[1], dtype=torch.float32)
    results = []
    for count in (threads, 3):
        torch.set_num_threads(count)
        y = F.batch_norm_act(x, None, None, weight, training=True)
        assert y.grad_fn.name() == "SafeBatchNormReluBackward"
        results.append((y, *torch.autograd.grad(y, (x, weight), x.detach().cos())))
    assert_same(*results)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", [name for name in STOCK_ACTIVATIONS if name])
def test_fusing_changes_no_bit(device, activation, residual, dtype):
    x, skip = leaf(4, 6, 9, dtype=dtype, device=device), leaf(4, 6, 9, dtype=dtype, device=device)
    weight = torch.randn(6, dtype=dtype, device=device) * 4
    fused = F.batch_norm_act(
        x, None, None, weight, training=True, residual=skip if residual else None, activation=activation
    )
    for inplace in (False, True):
        y = F.batch_norm(x, None, None, weight, training=True)
        y = function_of(F, activation)(F.add_(y, skip) if residual else y, inplace=inplace)
        assert_same(y, fused)
        actual, expected = (torch.autograd.grad(out, x, skip.detach(), retain_graph=True)[0] for out in (y, fused))
        if activation == "elu" and residual and inplace:  # as stock's does, it works from its rounded output
            assert_near(actual, expected.double())
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", STOCK_ACTIVATIONS)
def test_first_and_second_derivatives(activation, residual, training):
    mean, variance = torch.rand(2, 3, dtype=torch.float64) + 0.5

    def function(x, weight, bias, skip=None):
        statistics = (None, None) if training else (mean, variance)
        return F.batch_norm_act(x, *statistics, weight, bias, training, residual=skip, activation=activation)

    inputs = (channels_last(leaf(3, 3, 2, 2)), leaf(3), leaf(3), leaf(3, 3, 2, 2))[: 3 + residual]
    assert node_names(function(*inputs))[0].startswith("SafeBatchNorm")
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_nan_stays_in_its_channel(device):
    x = torch.randn(4, 3, 9, device=device).bfloat16()
    x[1, 1, 0] = float("nan")
    y, mean, variance = statistics_of(x)
    assert y.isnan().all(2).all(0).tolist() == y.isnan().any(2).any(0).tolist() == [False, True, False]
    assert mean.isnan().tolist() == variance.isnan().tolist() == [False, True, False]
    assert F.batch_norm(x, *torch.ones(2, 3, device=device)).isnan().sum() == 1


def test_a_nan_weight_survives_rounding_whatever_its_payload(device):
    weight = torch.tensor([2**31 - 1], dtype=torch.int32, device=device).view(torch.float32)
    assert F.batch_norm(torch.randn(9, 1, device=device).bfloat16(), None, None, weight, training=True).isnan().all()
