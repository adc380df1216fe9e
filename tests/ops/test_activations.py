import itertools

import pytest
import torch
import torch.nn.functional as TF
from support import (
    ACTIVATIONS,
    DTYPES,
    EXACT_ACTIVATIONS,
    KINKS,
    MASKED,
    SMOOTH,
    STOCK_ACTIVATIONS,
    assert_near,
    assert_same,
    assert_same_strides,
    channels_last,
    function_of,
    growth,
    held_bytes,
    leaf,
    module_of,
    name_of,
    native,
)
from torch.autograd import gradcheck, gradgradcheck

import safe_ops
from safe_ops import functional as F
from safe_ops import nn
from safe_ops._activations import TABLE

INF, NAN = float("inf"), float("nan")


def run(function, x, dy, **options):
    x = x.detach().requires_grad_()
    y = function(x.clone() if options.get("inplace") else x, **options)
    return y, torch.autograd.grad(y, x, dy)[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_tail_and_a_large_input(device, threads, name, dtype):
    for size in [*range(1, 36), 63, 64, 65, 511, 513, 70_001]:
        x, dy = (torch.randn(2, size, device=device) * 4).to(dtype)
        expected = run(EXACT_ACTIVATIONS[name], x.double(), dy.double())
        for inplace in (False, True):
            y, dx = run(function_of(F, name), x, dy, inplace=inplace)
            assert y.grad_fn.name().startswith("Safe")
            assert y.dtype == dx.dtype == dtype
            assert_near(y, expected[0], scale=float(x.abs().max()))
            assert_near(dx, expected[1], scale=float(dy.abs().max()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("name", MASKED)
def test_every_16_bit_value_matches_stock(device, name, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    assert_same(function_of(F, name)(x), STOCK_ACTIVATIONS[name](x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("name", SMOOTH)
def test_every_16_bit_value_is_within_a_rounding(device, name, dtype):
    """Against float64, for values and gradients. The arithmetic is float32, whose own error counts near a zero."""
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    actual = run(function_of(F, name), x.to(device), torch.ones_like(x, device=device))
    expected = run(EXACT_ACTIVATIONS[name], x.double(), torch.ones_like(x).double())
    limits, number = torch.finfo(dtype), ~x.isnan()
    # The CPU's float32 e^v is infinite from 2^127.5 on, where v is 88.4, and what is divided by it comes out as zero.
    # Mish multiplies by e^v instead, which is zero below 2^-126.5.
    value_floor = max(limits.smallest_normal * limits.eps, 88.4 / 2 ** (126.5 if name == "mish" else 127.5))
    for ours, exact, floor in zip(actual, expected, (value_floor, torch.finfo(torch.float32).eps), strict=True):
        ours, exact = ours.cpu().double()[number], exact[number]
        torch.testing.assert_close(ours, exact, rtol=limits.eps, atol=floor, equal_nan=True)
    assert actual[0].cpu()[~number].isnan().all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_table_lists_where_stocks_gradient_jumps(name):
    x = torch.arange(-8 * 64, 8 * 64, dtype=torch.float64).add(0.5) / 64
    slope = run(STOCK_ACTIVATIONS[name], x, torch.ones_like(x))[1]
    assert (x[1:][slope.diff().abs() > 0.1] - 0.5 / 64).tolist() == list(KINKS[name])


def test_the_two_tables_agree():
    assert native.activations() == {row.kind: len(row.parameters) for row in TABLE}


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_each_row_describes_its_module_and_function(row):
    x, stock = leaf(50) * 4, module_of(torch.nn, row.name)
    assert row.of_module(stock) == row.activation()
    with torch.profiler.profile() as profile:
        results = module_of(nn, row.name)(x), function_of(F, row.name)(x)
    assert [event.name for event in profile.events()].count(f"safe_ops::{row.kind}") == 2
    torch.testing.assert_close(results, (stock(x), stock(x)))
    assert hasattr(stock(x).grad_fn, "_saved_result") == row.stock_saves_output


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_special_values_match_stock(device, name, dtype):
    x = torch.tensor([NAN, -INF, -0.0, 0.0, 6.0, INF, -3.0, 3.0, -200.0, 200.0], dtype=dtype).repeat(64)
    y, dx = run(function_of(F, name), x.to(device), torch.ones_like(x, device=device))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # whose GELU of infinity is NaN
        expected, expected_dx = run(STOCK_ACTIVATIONS[name], x, torch.ones_like(x))
    torch.testing.assert_close((y.cpu(), dx.cpu()), (expected, expected_dx), equal_nan=True)
    assert torch.equal(y.cpu().signbit()[expected == 0], expected.signbit()[expected == 0])


def test_silu_keeps_its_relative_accuracy_far_from_zero(device):
    x = torch.linspace(-80, 80, 100_001, device=device)
    torch.testing.assert_close(F.silu(x).double(), TF.silu(x.double()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("alpha", [0.3, 0, -2])
@pytest.mark.parametrize("inplace", [False, True])
def test_elu_with_any_alpha(device, alpha, inplace):
    x, dy = torch.randn(2, 70, dtype=torch.float64, device=device)
    torch.testing.assert_close(run(F.elu, x, dy, alpha=alpha, inplace=inplace), run(TF.elu, x, dy, alpha=alpha))


def test_elu_in_place_keeps_its_output_and_no_copy():
    x = leaf(1 << 16, dtype=torch.float32)
    assert held_bytes(lambda: F.elu_(x.clone())) == x.nbytes
    assert held_bytes(lambda: F.elu_(x.clone()).numel()) == 0


@pytest.mark.parametrize("function", [TF.selu, TF.celu, lambda x: F.elu_(x * 1, 1.0, 2.0, 3.0)])
def test_the_scaled_forms_of_elu_stay_stocks(function):
    x, dy = torch.randn(2, 70, dtype=torch.float64)
    expected = run(function, x, dy)
    with safe_ops.patch():
        torch.testing.assert_close(run(function, x, dy), expected)


def test_a_masked_infinite_gradient_gives_zero(device):
    x, dy = torch.tensor([[-1.0, -1.0], [INF, NAN]], device=device)
    for function in (F.relu, F.relu6):
        assert run(function, x, dy)[1].tolist() == [0, 0]
    assert run(F.leaky_relu, x, dy, negative_slope=0)[1].isnan().all()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "arrange",
    [channels_last, lambda x: x.transpose(0, 2), lambda x: x[:, ::2, 1:], lambda x: x[1:], lambda x: x[0, 0, 0, 0]],
    ids=["channels_last", "transposed", "sliced", "offset", "scalar"],
)
def test_strides_and_aliasing_match_stock(device, arrange, inplace):
    source = leaf(3, 4, 5, 7, device=device)
    results = []
    for module in (F, TF):
        base = source.clone()
        x = arrange(base)
        y = module.leaky_relu(x, 0.2, inplace)
        assert (y is x) == inplace
        results.append((y, base, torch.autograd.grad(y.square().sum() + base.sin().sum(), source)[0]))
    torch.testing.assert_close(*results)
    assert_same_strides(results[0][0], results[1][0])


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_first_and_second_derivatives(name, inplace):
    def function(x):
        return function_of(F, name)(channels_last(x * 3), inplace=inplace) * x

    x = leaf(2, 3, 4)
    with growth(native.kernel_calls) as calls:  # on a view, CopySlices hides the node's name
        function(x).sum().backward()
    assert calls() == 2
    assert gradcheck(function, x, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(function, x)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_later_writes_do_no_harm(device, name, inplace):
    x = leaf(50, device=device)
    hidden = x * 3
    y = function_of(F, name)(hidden, inplace=inplace)
    y *= 2
    total = y.sum()
    with torch.no_grad():
        hidden.fill_(-5)
    expected = torch.autograd.grad(2 * STOCK_ACTIVATIONS[name](x * 3).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(total, x), expected)


@pytest.mark.parametrize("name", MASKED)
def test_one_bit_an_element_is_kept(name):
    x = leaf(1 << 16, dtype=torch.float32)
    assert 1 << 13 <= held_bytes(lambda: function_of(F, name)(x.clone(), inplace=True).grad_fn) <= (1 << 13) + 64


def test_in_place_under_no_grad_and_inference_mode(device):
    x = leaf(9, device=device)
    with torch.no_grad():
        assert F.relu_(x) is x
    assert x.min() == 0 and x._version == 1
    with torch.inference_mode():
        y = torch.randn(9, device=device)
        assert F.relu_(y) is y
    assert y.min() == 0


def inference_tensor():
    with torch.inference_mode():
        return -torch.ones(4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (-torch.ones(4)).requires_grad_(), "a leaf Variable"),
        (lambda: (-torch.ones(4)).requires_grad_()[1:], "a view of a leaf"),
        (lambda: (-torch.ones(4, requires_grad=True)).chunk(2)[0], "multiple views"),
        (lambda: (-torch.ones(1)).expand(4), "more than one element"),
        (inference_tensor, "inference tensor"),
    ],
)
@pytest.mark.parametrize("write", [F.relu_, lambda x: F.add_(x, torch.ones_like(x))], ids=["relu_", "add_"])
@pytest.mark.usefixtures("either_path")
def test_a_forbidden_write_raises_before_it_happens(write, make, message):
    x = make()
    with pytest.raises(RuntimeError, match=message):
        write(x)
    assert (x == -1).all()


@pytest.mark.parametrize("name", MASKED)
def test_second_derivatives_are_zero_rather_than_missing(name):
    x = leaf(5)
    (first,) = torch.autograd.grad(function_of(F, name)(x).sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(first.sum(), x)[0], torch.zeros_like(x))


def test_backward_twice_needs_retain_graph():
    x = leaf(5)
    y = F.relu(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    assert_same(x.grad, 2.0 * (x > 0).double())
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_the_incoming_gradient_is_left_alone(device):
    dy = torch.ones(40, dtype=torch.float64, device=device)
    F.relu(leaf(40, device=device)).backward(dy)
    assert (dy == 1).all()


def test_relu6_obeys_an_edited_bound():
    module = nn.ReLU6()
    module.max_val = 1.5
    assert module(torch.tensor([-1.0, 1.0, 2.0])).tolist() == [0, 1, 1.5]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([-1, 2]),
        torch.tensor([-1.0, 2.0]).to_sparse(),
        torch.empty(2, device="meta"),
        torch.tensor([-1.0, 2.0]).as_subclass(Subclass),
        torch.empty(0, 3),
    ],
    ids=["integer", "sparse", "meta", "subclass", "empty"],
)
def test_tensors_with_no_kernel_go_to_stock(x):
    with growth(native.kernel_calls) as calls:
        y = F.relu(x)
    assert calls() == 0
    assert type(y) is type(x)
    torch.testing.assert_close(y, TF.relu(x))


@pytest.mark.parametrize("bad", [torch.tensor([True]), torch.tensor([1j]), [1.0], None], ids=str)
def test_bad_input_raises_what_stock_does(bad):
    with pytest.raises((TypeError, RuntimeError)) as stock:
        TF.relu(bad)
    with pytest.raises(stock.type):
        F.relu(bad)


def small_layouts():
    """Every order in memory of shapes with dimensions of size 1, whole and sliced."""
    for shape in [(2, 4, 1, 1), (1, 4, 3, 1), (2, 1, 3, 3), (1, 3, 1, 2, 2), (3, 1, 2)]:
        for order in itertools.permutations(range(len(shape))):
            for step in (1, 2):
                stored = leaf(*(shape[d] * step for d in order))[(slice(None, None, step),) * len(shape)]
                yield stored.permute([order.index(d) for d in range(len(shape))])


@pytest.mark.parametrize("name", [*ACTIVATIONS, "batch_norm", "add"])
def test_the_strides_of_dimensions_of_size_1_are_stocks(name):
    """They place no element, but the next op picks its memory format by them."""
    call = {
        "batch_norm": lambda library, x: library.batch_norm(x, None, None, training=True),
        "add": lambda library, x: F.add_relu(x, x) if library is F else x + x,
    }.get(name, lambda library, x: function_of(library, name)(x))
    for x in small_layouts():
        y = call(F, x)
        assert y.grad_fn.name().startswith("Safe")
        assert y.stride() == call(TF, x).stride(), x.stride()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", MASKED)
def test_a_second_derivative_runs_the_hooks_that_stocks_does(name, inplace):
    calls = []
    for library in (F, TF):
        x, seen = leaf(5), []
        y = function_of(library, name)(x * 1, inplace=inplace)
        y.register_hook(seen.append)
        torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
        calls.append(len(seen))
    assert calls[0] == calls[1]


def test_the_dispatchers_op_ignores_a_parameter_that_the_activation_lacks():
    x = leaf(4, 3, 5)

    def gradient(b):
        y = torch.ops.safe_ops.batch_norm_act(x, None, None, None, None, True, 0.1, 1e-5, None, "elu", 1.0, b)
        return torch.autograd.grad(y.square().sum(), x)[0]

    assert torch.equal(gradient(1.0), gradient(0.0))
