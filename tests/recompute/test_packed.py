"""Dropout's mask in one bit, max-pooling's indices in one byte, and no mask at all where the output is kept."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_same,
    channels_last,
    consume,
    growth,
    held_bytes,
    leaf,
    name_of,
    native,
    recipe_events,
)

import safe_ops

DROPOUTS = {"noise": lambda x: F.dropout(x, 0.3), "mask": lambda x: torch.native_dropout(x, 0.3, True)[0]}


@pytest.fixture(params=["kernels", "no kernels"])
def with_or_without_kernels(request):
    if request.param == "no kernels":
        request.getfixturevalue("no_kernels")


@pytest.mark.parametrize("dropout", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_keeps_one_bit_and_leaves_the_generator_alone(dropout):
    x, results = leaf(64, 1001), []
    with safe_ops.patch():
        assert x.numel() / 8 <= held_bytes(lambda: dropout(x).sum()) < x.numel() / 8 + 100
    for recompute in (True, False):
        torch.manual_seed(1)
        with safe_ops.patch(recompute=recompute):
            loss = dropout(x).square().sum()
        results.append((torch.autograd.grad(loss, x), torch.get_rng_state()))
    assert_same(*results)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int64], ids=name_of)
@pytest.mark.parametrize("count", [5, 7, 8, 9, 63, 1000])
def test_any_number_of_bits(with_or_without_kernels, any_size, count, dtype):
    with safe_ops.patch():
        noise = torch.empty(count, dtype=dtype).bernoulli_(0.5)
        assert_same(consume(noise)(), (noise, 1))


@st.composite
def poolings(draw):
    rank = draw(st.integers(1, 3))

    def numbers(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    kernel, dilation = numbers(1, 3), numbers(1, 2)
    sizes = [(k - 1) * d + 1 + extra for k, d, extra in zip(kernel, dilation, numbers(0, 9), strict=True)]
    options = {
        "kernel_size": kernel,
        "dilation": dilation,
        "stride": draw(st.sampled_from([None, 2, numbers(1, 4)])),
        "padding": [draw(st.integers(0, k // 2)) for k in kernel],
        "ceil_mode": draw(st.booleans()),
    }
    return getattr(F, f"max_pool{rank}d"), [2, 3, *sizes][draw(st.integers(0, 1)) :], options


@hypothesis.settings(max_examples=300, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(poolings(), st.booleans(), st.sampled_from([0.0, 1.0, -1e30, -torch.inf, torch.nan]))
def test_the_indices_of_any_pooling_come_back(with_or_without_kernels, any_size, pooling, last, filler):
    pool, shape, options = pooling
    x = torch.randn(shape).masked_fill(torch.rand(shape) < 0.7, filler)
    x = channels_last(x) if last and len(shape) == len(options["dilation"]) + 2 else x
    with safe_ops.patch():
        output, indices = pool(x.requires_grad_(), **options, return_indices=True)
        assert_same(consume(indices)(), (indices, int(output.min() > -torch.inf)))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(3, 4, 23, 19), (2, 3, 9, 10, 11), (1, 2, 150, 140)], ids=str)
def test_indices_take_one_kernel_each_way(device, any_size, shape, last):
    x = torch.randn(shape, device=device)
    x = (channels_last(x) if last else x).requires_grad_()
    with safe_ops.patch():
        _output, indices = getattr(F, f"max_pool{len(shape) - 2}d")(x, 3, 2, 1, return_indices=True)
        with growth(native.kernel_calls) as calls:
            assert_same(consume(indices)(), (indices, 1))
    assert calls() == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("count", [1, 8, 13, 4096, 5003])
def test_bits_take_one_kernel_each_way(device, count, dtype):
    noise = (torch.rand(1, count) < 0.5).to(device, dtype)
    with growth(native.kernel_calls) as calls:
        assert_same(native.packed_and_unpacked(noise, 1), noise)
    assert calls() == 2


def test_index_zero_comes_back_from_any_window(with_or_without_kernels):
    """A GPU gives it to a window that has nothing above -inf."""
    indices = torch.zeros(2, 9, 30, dtype=torch.int64)
    with growth(native.kernel_calls) as calls:
        assert_same(native.packed_and_unpacked(indices, 3), indices)
    assert calls() == (2 if native.backend_name(indices.device) else 0)


@pytest.mark.parametrize(("kernel", "width", "size"), [(3, 256, 1), (15, 300, 1), (17, 300, 8), (5, 3, 8)])
def test_indices_take_one_byte_if_the_window_fits(kernel, width, size):
    x = leaf(2, 8, 40, width)
    with safe_ops.patch():
        kept = held_bytes(lambda: F.max_pool2d(x, kernel, 1, kernel // 2).sum())
    assert size * x.numel() <= kept < size * x.numel() + 100


def frozen_norm(x, **options):
    ones = torch.ones(x.shape[1], dtype=x.dtype, device=x.device)
    return safe_ops.functional.batch_norm_act(x, ones / 4, ones, **options)


MASKED = {
    "relu": F.relu,
    "relu_": lambda x: x.relu_(),
    "leaky_relu_": lambda x: F.leaky_relu_(x, 0.2),
    "flat_leaky_relu": lambda x: F.leaky_relu(x, 0.0),
    "add_relu": lambda x: safe_ops.functional.add_relu(x, x.detach() - 1),
    "frozen_norm": frozen_norm,
    "frozen_block": lambda x: frozen_norm(x, activation=None).add_(x).relu_(),
    "norm_and_residual": lambda x: frozen_norm(x, residual=x),
}


def gradients(activation, x, create_graph=False):
    loss = activation(torch.empty_like(x).copy_(x)).pow(3).sum()
    (first,) = torch.autograd.grad(loss, x, create_graph=create_graph)
    return torch.autograd.grad(first.square().sum(), x) if create_graph else first


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_gives_way_to_an_output_that_is_kept(device, any_size, name, dtype, create_graph):
    x = leaf(3, 5, 77, dtype=dtype, device=device)
    x.data[0, 0, :3] = torch.tensor([0.0, -0.0, torch.nan])
    with safe_ops.patch(recompute=False):
        expected = gradients(MASKED[name], x, create_graph)
    with safe_ops.patch(), recipe_events() as events:
        assert_same(gradients(MASKED[name], x, create_graph), expected)
    assert events()["masks dropped"] == 1


@pytest.mark.parametrize("activation", [F.relu6, lambda x: F.leaky_relu(x, -0.5)], ids=["relu6", "negative_slope"])
def test_a_mask_stays_if_the_output_does_not_tell(any_size, activation):
    x = leaf(50, 9)
    with safe_ops.patch(), recipe_events() as events:
        actual = gradients(lambda y: activation(y * 5), x)
    assert_same(actual, gradients(lambda y: activation(y * 5), x))
    assert events()["masks dropped"] == 0


def test_a_relu_between_layers_keeps_no_more_than_on_stock():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)),
        torch.randn(64, 8),
    )
    stock = held_bytes(lambda: model(x))
    assert held_bytes(lambda: safe_ops.convert(model)(x)) == stock


def test_a_write_after_the_mask_has_gone_is_harmless(any_size):
    x = leaf(40)
    with safe_ops.patch(), recipe_events() as events:
        y = x.cumsum(0).relu_()
        loss = y.sin().sum()
        y -= 100
        actual = torch.autograd.grad(loss + y.sum(), x)
    y = x.cumsum(0).relu()
    assert events()["masks dropped"] == 1
    assert_same(actual, torch.autograd.grad(y.sin().sum() + y.sum(), x))
