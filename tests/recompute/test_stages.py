"""The recipes of our own ops: a consumer's saved tensor is dropped, and rebuilt bit for bit."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    ACTIVATIONS,
    DTYPES,
    assert_same,
    channels_last,
    consume,
    function_of,
    growth,
    held_bytes,
    leaf,
    name_of,
    native,
    rebuilding,
)

import safe_ops


@pytest.fixture(autouse=True)
def _on_our_kernels(request):
    """Stock's kernels are replayed too, so a rebuild alone does not show whose ran."""
    with growth(native.kernel_calls) as calls:
        yield
    checked_by_fixture = {"device", "cpu_backend"} & set(request.fixturenames)  # which may skip the test instead
    assert checked_by_fixture or calls() > 0, "no native kernel ran"


def norm(x):
    weight = torch.linspace(-2, 2, x.shape[1], dtype=x.dtype, device=x.device)
    return F.batch_norm(x, None, None, weight, weight.flip(0), training=True)


def other(x):
    """Other values, which have no recipe, as a convolution's have none."""
    return torch.empty_like(x).copy_(x.cos())


def chain(x, length):
    y = norm(x).relu_()
    for index in range(length):
        y = norm(other(x + index)).add_(y).relu_()
    return y


def held_residual(x):
    skip = other(x)
    return skip.sin(), norm(x).add_(skip).relu_()


PRODUCERS = {
    "alone": norm,
    **{name: lambda x, name=name: function_of(F, name)(norm(x)) for name in ACTIVATIONS},
    **{f"{name}_": lambda x, name=name: function_of(F, name)(norm(x), inplace=True) for name in ACTIVATIONS},
    "steep_leaky_relu": lambda x: F.leaky_relu(norm(x), 0.3, inplace=True),
    "silu_with_no_norm": F.silu,
    "sum": lambda x: norm(x).relu_() + norm(other(x)),
    "activation_then_sum": lambda x: norm(x) + F.silu(norm(other(x)), inplace=True),
    "two_activated": lambda x: norm(x).relu_() + F.silu(norm(other(x)), inplace=True),
    "sum_then_silu": lambda x: F.silu(norm(x).add_(norm(other(x))), inplace=True),
    "fused": lambda x: safe_ops.functional.batch_norm_act(other(x), None, None, training=True, residual=norm(x)),
    "chain": lambda x: chain(x, 6),
    "of_a_rebuilt_input": lambda x: norm(norm(x).relu_()).relu_(),
    "held_residual": lambda x: held_residual(x)[::-1],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_the_output_is_rebuilt_bit_for_bit(device, producer, dtype):
    for arrange in (torch.clone, channels_last):
        with safe_ops.patch():
            y = PRODUCERS[producer](arrange(leaf(5, 11, 7, 7, dtype=dtype, device=device)))
            y, *_kept_alive = y if isinstance(y, tuple) else (y,)
            unpack = consume(y)
        rebuilt, rebuilds = unpack()
        assert rebuilds == (2 if producer == "of_a_rebuilt_input" else 1)
        assert_same(rebuilt, y.detach())
        assert rebuilt.stride() == y.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("arrange", [torch.clone, channels_last], ids=["contiguous", "channels_last"])
def test_a_large_chain_is_rebuilt_bit_for_bit(cpu_backend, threads, arrange, dtype):
    with safe_ops.patch():
        y = chain(arrange(leaf(7, 101, 57, 55, dtype=dtype)), 2)
        unpack = consume(y)
    rebuilt, rebuilds = unpack()
    assert rebuilds == 1
    assert_same(rebuilt, y.detach())


def test_views_and_several_consumers_share_one_rebuild(anywhere):
    with safe_ops.patch():
        y = norm(leaf(4, 6, 5)).relu_()
        views = [y, y.flatten(1), y.transpose(0, 2), y[1:, 2:4]]
        unpacks = [consume(view) for view in views]
    for _ in range(2):
        results = [unpack() for unpack in unpacks]
        assert_same([values for values, _ in results], [view.detach() for view in views])
        assert [rebuilds for _, rebuilds in results] == [1, 0, 0, 0]


def test_a_long_chain_is_cut():
    with safe_ops.patch():
        outputs, unpacks = [norm(leaf(4, 3, 9)).relu_()], []
        for _ in range(30):
            unpacks.append(consume(outputs[-1]))
            outputs.append(norm(other(outputs[-1])).add_(outputs[-1]).relu_())
    results = [unpack() for unpack in unpacks]
    assert_same([values for values, _ in results], [y.detach() for y in outputs[:-1]])
    assert [index for index, (_, rebuilds) in enumerate(results) if rebuilds == 0] == [8, 16, 24]


@pytest.mark.parametrize("write", [lambda t: t.mul_(2), lambda t: t.data.sign_(), lambda t: t.detach().numpy().fill(3)])
@pytest.mark.parametrize("victim", ["input", "output"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_consumer_sees_what_it_read_whatever_is_written(write, victim, when):
    with safe_ops.patch():
        x = other(leaf(4, 3, 9))
        y = norm(x).relu_()
        if when == "before":
            write(x if victim == "input" else y)
        expected, unpack = y.detach().clone(), consume(y)
        if when == "after":
            write(x if victim == "input" else y)
    keeps_recipe = (when, victim) != ("before", "output")
    assert_same(unpack(), (expected, int(keeps_recipe)))


@pytest.mark.parametrize(("recompute", "tensors"), [(True, 1), (False, 2)])
def test_what_a_layer_keeps(recompute, tensors):
    x, weight = leaf(64, 8, 256, dtype=torch.float32), leaf(1, 256, dtype=torch.float32)
    with safe_ops.patch(recompute=recompute):
        kept = held_bytes(lambda: F.linear(norm(other(x.detach()).requires_grad_()).relu_(), weight).sum())
    assert tensors * x.nbytes <= kept < (tensors + 0.01) * x.nbytes


def test_an_output_that_outlives_backward_keeps_nothing_else():
    x = leaf(64, 8, 64)

    def step():
        y = chain(x, 3)
        torch.autograd.grad(y.square().sum(), x)
        return y

    with safe_ops.patch(), rebuilding():
        assert held_bytes(step) < 1.01 * x.nbytes


def test_recipes_nest_only_so_deep():
    x = y = leaf(8, 3)
    with safe_ops.patch():
        for _ in range(600):
            y = F.batch_norm(y, None, None, training=True).relu_()
    with growth(native.kernel_calls) as calls, rebuilding():
        torch.autograd.grad(y.sum(), x)
    assert calls() < 8 * 600


@pytest.mark.parametrize("early", [False, True])
def test_numpy_may_write_to_the_input_at_any_time(early):
    with safe_ops.patch():
        x = other(leaf(4, 3, 9))
        array = x.detach().numpy() if early else None
        y = norm(x).relu_()
        array = array if early else x.detach().numpy()
        unpack = consume(y)
    array.fill(3)
    assert_same(unpack(), (y.detach(), 0 if early else 1))


def test_second_derivatives_through_a_rebuilt_tensor(anywhere):
    with safe_ops.patch(), rebuilding():
        assert torch.autograd.gradgradcheck(lambda x: F.silu(chain(x, 2)).square(), leaf(4, 3))
