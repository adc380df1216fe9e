"""GroupNorm and InstanceNorm: the kernels against float64, and state, errors and conflicts against stock."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    CONFLICT,
    DTYPES,
    EXACT_ACTIVATIONS,
    LAYOUTS,
    STOCK_ACTIVATIONS,
    assert_near,
    assert_same,
    assert_same_strides,
    channels_last,
    function_of,
    growth,
    held_bytes,
    leaf,
    name_of,
    native,
    node_names,
)
from support.norms import assert_gradients
from torch.autograd import gradcheck, gradgradcheck

import safe_ops
from safe_ops import functional as F
from safe_ops import nn
from safe_ops._activations import parse


def exactly(x, groups, weight, bias, eps):
    rows = x.reshape(len(x) * groups, -1)
    centred = rows - rows.mean(1, keepdim=True)
    normalized = (centred / (centred.square().mean(1, keepdim=True) + eps).sqrt()).reshape(x.shape)
    return (normalized.movedim(1, -1) * weight + bias).movedim(-1, 1)


def check(device, shape, groups, dtype, layout, activation, residual=False, trainable=(True, True, True), mean=1):
    """Compares one fused forward and backward pass with the definition. With no `groups`, it is InstanceNorm's."""
    arrange = LAYOUTS[layout]
    x, skip, dy = (torch.randn(shape, device=device).to(dtype) for _ in range(3))
    x, skip = arrange(x * 2 + mean), arrange(skip) if residual else None
    weight, bias = torch.randn(2, shape[1], device=device).to(dtype)
    weight[0] = 0
    wanted = [*trainable, True] if residual else trainable
    inputs = [t.requires_grad_(want) for t, want in zip([x, weight.clone(), bias.clone(), skip], wanted, strict=False)]
    exact = [t.detach().double().requires_grad_(t.requires_grad) for t in inputs]

    act = parse(activation, 0.01)
    if groups:
        y = native.group_norm(x, groups, *inputs[1:3], 0.1, skip, *act)
    else:
        y = native.instance_norm(x, None, None, *inputs[1:3], True, 0.1, 0.1, skip, *act)
    before = exactly(exact[0], groups or shape[1], *exact[1:3], 0.1)
    scale = float(before.detach().abs().max()) + 8
    before = before + exact[3] if residual else before
    expected = EXACT_ACTIVATIONS[activation](before)
    assert y.dtype == dtype
    assert_near(y, expected.detach(), scale=scale)
    if native.backend_name(x.device) == "cuda" and x.is_cpu:  # the emulated back end, whose results lie as a GPU's do
        assert y.is_contiguous()
    else:
        assert_same_strides(y, TF.group_norm(x.detach(), groups) if groups else TF.instance_norm(x.detach()))
    if not y.requires_grad:
        return

    assert y.grad_fn.name().startswith("SafeGroupNorm" if groups else "SafeInstanceNorm")
    assert_gradients(y, inputs, expected, exact, dy, before, activation, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", STOCK_ACTIVATIONS)
def test_every_activation_and_dtype(device, activation, dtype):
    for layout in ("contiguous", "channels_last"):
        for groups, residual in ((3, False), (4, True), (None, False)):
            check(device, (3, 12, 7, 5), groups, dtype, layout, activation, residual)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((32, 16), 4), ((510, 16, 16), 4), ((1, 1, 300, 301), 1), ((1, 200, 19, 19), 1), ((1, 6, 20001), 2),
     ((2, 260, 7, 7), 2), ((16, 96, 5, 5), 32), ((5, 33, 2, 3), 3),
     ((120, 33, 3, 6), 3), ((56, 9, 9), None), ((2, 64, 33, 33), 32), ((33, 6, 15, 15), 2),
     ((5, 3, 9, 17, 33), None), ((1, 2), 1), ((1, 2, 32, 32, 32), None), ((400, 9, 17), None),
     ((2, 6, 3, 2, 4, 5), 3)],
    ids=str,
)  # fmt: skip
def test_shapes_of_every_kind(device, threads, shape, groups, layout):
    check(device, shape, groups, torch.float32, layout, "leaky_relu", residual=True)
    check(device, shape, groups, torch.bfloat16, layout, "silu")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.slow
def test_outputs_that_bypass_the_cache(cpu_backend, layout):
    check("cpu", (3, 330, 75, 75), 10, torch.float32, layout, "relu", residual=True)
    check("cpu", (1, 128, 256, 256), 32, torch.bfloat16, layout, "silu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_vectors_that_span_several_samples(cpu_backend, dtype):
    for size in range(2, 20):
        for channels in (2, 3, 10):
            check("cpu", (7, channels, size, 1), 1, dtype, "channels_last", "relu", residual=True)
            check("cpu", (7, channels, size), 1, dtype, "contiguous", "relu", residual=True)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(1, 9), st.lists(st.integers(2, 9), max_size=3)),
    by_instance=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
    activation=st.sampled_from(list(STOCK_ACTIVATIONS)),
    residual=st.booleans(),
    trainable=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_random_shapes_strides_and_dtypes(device, sizes, by_instance, dtype, layout, activation, residual, trainable):
    torch.manual_seed(0)
    samples, groups, members, rest = sizes
    shape = (samples, groups * (members + (not rest)), *rest)
    check(device, shape, None if by_instance and rest else groups, dtype, layout, activation, residual, trainable)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_large_mean_costs_no_accuracy(device, layout):
    check(device, (2, 8, 40, 40), 2, torch.float32, layout, None, mean=1e5)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_nan_stays_in_its_group(device, layout):
    x = torch.randn(3, 6, 5, 5, device=device)
    x[1, 2, 0, 0] = float("nan")
    x = LAYOUTS[layout](x).requires_grad_()
    y = F.group_norm(x, 3)
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1, 2:4] = True
    assert_same((y.isnan(), torch.autograd.grad(y, x, torch.ones_like(y))[0].isnan()), (expected, expected))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("samples", [1, 2, 3])
def test_the_number_of_threads_changes_no_bit(cpu_backend, samples, layout):
    x, weight = LAYOUTS[layout](leaf(samples, 12, 70, 70, dtype=torch.float32)), leaf(12, dtype=torch.float32)
    results, before = [], torch.get_num_threads()
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        y = F.group_norm(x, 3, weight)
        results.append((y, *torch.autograd.grad(y, (x, weight), x.detach().cos())))
    torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


NORMS = {
    "group": lambda library, x, *parameters: library.group_norm(x, 2, *parameters),
    "instance": lambda library, x, *parameters: library.instance_norm(x, None, None, *parameters),
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


@each_norm
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("activation", [None, "leaky_relu", "silu", "elu"])
def test_first_and_second_derivatives(norm, activation, fused):
    def function(x, weight, bias):
        if fused and norm is NORMS["group"]:
            return native.group_norm(x, 2, weight, bias, 1e-5, None, *parse(activation, 0.01))
        y = norm(F, x, weight, bias)
        return function_of(F, activation)(y, inplace=fused) if activation else y

    inputs = (channels_last(leaf(3, 4, 2, 3)), leaf(4), leaf(4))
    assert node_names(function(*inputs))[0].startswith(("SafeGroupNorm", "SafeInstanceNorm"))
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@each_norm
@pytest.mark.usefixtures("either_path")
def test_later_writes_do_no_harm(norm):
    source, weight, dy = leaf(2, 4, 5), leaf(4), torch.randn(2, 4, 5, dtype=torch.float64)

    def gradients(library, overwrites):
        x, own = source * 2, weight * 2
        y = norm(library, x, own)
        total = (y * dy).sum()
        for tensor in (x, y, own) * overwrites:
            tensor.detach().fill_(3)
        return torch.autograd.grad(total, (source, weight))

    with pytest.raises(RuntimeError, match=CONFLICT):
        gradients(TF, True)
    torch.testing.assert_close(gradients(F, True), gradients(TF, False))


def test_many_tiny_planes_go_to_stocks_kernel_and_are_as_safe():
    source, dy = leaf(1 << 10, 64), torch.randn(1 << 10, 64, dtype=torch.float64)
    x = source * 2
    with growth(native.kernel_calls) as calls:
        y = F.group_norm(x, 4)
    x.zero_()
    assert calls() == 0
    expected = torch.autograd.grad(TF.group_norm(source * 2, 4), source, dy)
    torch.testing.assert_close(torch.autograd.grad(y, source, dy), expected)


@pytest.mark.parametrize("kind", [torch.nn.ELU, torch.nn.LeakyReLU])
def test_a_write_that_stock_allows_after_a_pair_is_seen_by_every_holder(kind):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pair, self.seen = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), kind()), []

        def forward(self, x):
            self.seen.append(y := self.pair(x))
            return y.mul_(2)

    stock, model, x = Model(), safe_ops.convert(Model()), leaf(2, 4, 5, dtype=torch.float32)
    torch.testing.assert_close([model(x), *model.seen], [stock(x), *stock.seen])


@each_norm
@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize("inplace", [False, True])
def test_an_activation_after_it_keeps_nothing_and_shares_its_backward_kernel(norm, activation, inplace):
    x = leaf(2, 4, 1 << 13, dtype=torch.float32)

    def forward():
        return function_of(F, activation)(norm(F, x), inplace=inplace)

    assert held_bytes(lambda: forward().grad_fn) < 1024
    y = forward()
    with growth(native.kernel_calls) as calls:
        (actual,) = torch.autograd.grad(y, x, x.detach())
    assert calls() == 1
    torch.testing.assert_close(actual, torch.autograd.grad(STOCK_ACTIVATIONS[activation](norm(TF, x)), x, x)[0])


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5), (2, 4, 3, 3), (2, 4, 2, 3, 2)], ids=str)
@pytest.mark.parametrize("way", ["ours", "fused"])
def test_running_statistics_follow_stocks(device, way, shape, momentum):
    name = f"InstanceNorm{max(len(shape) - 2, 1)}d"
    options = {"affine": True, "track_running_stats": True, "momentum": momentum, "dtype": torch.float64}
    ours, stock = (
        torch.nn.Sequential(getattr(library, name)(4, **options), torch.nn.SiLU()).to(device)
        for library in (nn if way == "ours" else torch.nn, torch.nn)
    )
    ours = ours if way == "ours" else safe_ops.convert(ours)
    for training in (True, True, False):
        x, results = leaf(*shape, device=device), []
        for model in (ours, stock):
            y = model.train(training)(x * 3 + 1)
            assert any(name.startswith("SafeInstanceNorm") for name in node_names(y)) == (model is ours)
            results.append((y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]), model.state_dict()))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "make", [lambda: torch.nn.GroupNorm(2, 4), lambda: torch.nn.InstanceNorm2d(4), lambda: nn.GroupNorm(2, 4)]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_pair_in_a_converted_sequential_is_one_kernel(make, mode):
    stock = torch.nn.Sequential(make(), torch.nn.GELU("tanh"))
    model, x = safe_ops.convert(copy.deepcopy(stock)), leaf(2, 4, 5, 5, dtype=torch.float32)
    with mode(), growth(native.kernel_calls) as calls:
        y = model(x)
    assert calls() == 1
    torch.testing.assert_close(y, safe_ops.revert(stock)(x))


@each_norm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
def test_parameters_in_float32_beside_a_narrow_input(norm, dtype):
    x, weight, bias = leaf(2, 4, 50, dtype=dtype), leaf(4, dtype=torch.float32), leaf(4, dtype=torch.float32)
    ours, exact = norm(F, x, weight, bias), norm(TF, x.double(), weight.double(), bias.double())
    assert ours.dtype == dtype and ours.grad_fn.name().startswith("Safe")
    assert_near(ours, exact.detach())
    actual, expected = (torch.autograd.grad(y, weight, x.detach().to(y.dtype))[0] for y in (ours, exact))
    assert_near(actual, expected.double())


BAD = {
    "uneven groups": lambda library: library.group_norm(leaf(2, 5, 3), 2),
    "no groups": lambda library: library.group_norm(leaf(2, 4, 3), 0),
    "fractional groups": lambda library: library.group_norm(leaf(2, 4, 3), 2.0),
    "one dimension": lambda library: library.group_norm(leaf(4), 2),
    "one value": lambda library: library.group_norm(leaf(1, 4), 4),
    "short weight": lambda library: library.group_norm(leaf(2, 4, 3), 2, leaf(3)),
    "weight of two dimensions": lambda library: library.group_norm(leaf(2, 4, 3), 2, leaf(1, 4)),
    "narrow weight": lambda library: library.group_norm(leaf(2, 4, 3), 2, leaf(4, dtype=torch.float32)),
    "integers": lambda library: library.group_norm(torch.ones(2, 4, 3, dtype=torch.int64), 2),
    "one position": lambda library: library.instance_norm(leaf(2, 4, 1)),
    "no statistics": lambda library: library.instance_norm(leaf(2, 4, 3), use_input_stats=False),
    "short bias": lambda library: library.instance_norm(leaf(2, 4, 3), bias=leaf(3)),
    "unknown form": lambda library: library.gelu(leaf(3), approximate="sigmoid"),
}


@pytest.mark.parametrize("call", BAD.values(), ids=BAD)
def test_bad_input_raises_what_stock_does(call):
    with pytest.raises(Exception) as stock:
        call(TF)
    with pytest.raises(stock.type) as ours:
        call(F)
    with safe_ops.patch(), pytest.raises(stock.type) as routed:
        call(TF)
    assert str(ours.value) == str(routed.value) == str(stock.value)


def test_an_empty_batch_goes_to_stock():
    assert F.group_norm(leaf(0, 4, 3), 2).shape == (0, 4, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("second", [*NORMS, "batch"])
@pytest.mark.usefixtures("any_size", "verified")
def test_two_residual_blocks_are_rebuilt_bit_for_bit(device, second, layout, dtype):
    a, b, factor = (LAYOUTS[layout](leaf(3, 4, 5, 7, dtype=dtype, device=device)) for _ in range(3))
    other = NORMS.get(second, lambda library, x: library.batch_norm(x, None, None, training=True))
    with safe_ops.patch():
        hidden = TF.silu(other(TF, b).add_(TF.leaky_relu_(TF.group_norm(a, 2))))
        total, expected = (hidden * factor).sum(), hidden.detach().clone()
    del hidden
    with growth(native.rebuilds) as rebuilds, growth(native.kernel_calls) as calls:
        (actual,) = torch.autograd.grad(total, factor)
    assert_same(actual, expected)
    if second == "group":  # a chain of norms is one pass if they share their groups
        assert rebuilds() == calls() == 1
