"""Chains of stock's arithmetic have their backward pass run as one program, where nothing can tell."""

import contextlib
import random
import statistics

import pytest
import torch
import torch.nn.functional as F
from support import CPU, LAYOUTS, assert_near, assert_same, growth, leaf, name_of, native, node_names, recipe_events
from support.chains import CHAINS, random_chain, rms_norm, tanh_gelu

import safe_ops
from safe_ops._tools import measure

pytestmark = pytest.mark.usefixtures("fused_at_any_size")
FUSED_DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def inputs_of(shape, dtype=torch.float32, device=None):
    return [leaf(*each, dtype=dtype, device=device) for each in (shape, shape, shape[-1:])]


def exact(tensors):
    return [each.detach().double().requires_grad_() for each in tensors]


def gradients(y, inputs, dy, **options):
    return torch.autograd.grad(y, inputs, dy, materialize_grads=True, **options)


def assert_as_near_as_stock(actual, stock, reference):
    for ours, theirs, expected in zip(actual, stock, reference, strict=True):
        assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
        allowed = 2 * (theirs - expected).abs().max() + 8 * torch.finfo(ours.dtype).eps * expected.abs().max()
        assert (ours - expected).abs().max() <= allowed


def compare(chain, inputs, dy, **options):
    """Returns how many kernel calls the backward pass made."""
    with safe_ops.patch(**options):
        y = chain(*inputs)
    with growth(native.kernel_calls) as calls:
        actual = gradients(y, inputs, dy)
    calls, wide = calls(), exact(inputs)
    stock, reference = chain(*inputs), chain(*wide)
    assert y.stride() == stock.stride()
    assert_as_near_as_stock(
        [y, *actual], [stock, *gradients(stock, inputs, dy)], [reference, *gradients(reference, wide, dy.double())]
    )
    return calls


@pytest.mark.parametrize("shape", [(3, 11, 24), (19, 37), (2, 2104)], ids=str)
@pytest.mark.parametrize("dtype", FUSED_DTYPES, ids=name_of)
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_takes_one_kernel(device, name, dtype, shape):
    inputs = inputs_of(shape, dtype, device)
    assert compare(CHAINS[name], inputs, torch.randn(shape, dtype=dtype, device=device)) == 1


@pytest.mark.parametrize("gradient", [*LAYOUTS, "expanded"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout, gradient):
    shape = (2, 3, 5, 16)
    x, other, weight = inputs_of(shape, device=device)
    dy = torch.randn(shape, device=device)
    dy = dy[:1, :, :, :1].expand(shape) if gradient == "expanded" else LAYOUTS[gradient](dy)
    inputs = [LAYOUTS[layout](x.detach()).requires_grad_(), other, weight]
    assert compare(lambda *given: rms_norm(*given) * given[1], inputs, dy) > 0


@pytest.mark.parametrize("shape", [(1,), (1, 1), (700, 1), (700, 3), (1, 20000), (2,) * 6, (2,) * 7], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_odd_shapes(name, shape):
    calls = compare(CHAINS[name], inputs_of(shape), torch.randn(shape))
    assert calls > 0 or len(shape) > 6  # which is more than a program has


@pytest.mark.parametrize("options", [{}, {"recompute": False}, {"budget": 30_000}], ids=str)
@pytest.mark.filterwarnings("ignore:.*budget")
def test_random_chains(cpu_backend, options):
    """Where a chain cancels, either side may be ten times nearer by luck. On the whole ours must be as near."""
    fused, ratios = 0, []
    for seed in range(150):
        chance, results = random.Random(seed), []
        shape = (chance.randint(1, 3), chance.randint(1, 20), chance.choice([5, 16, 33, 600]))
        inputs = [*inputs_of(shape), leaf(*shape[:-1], 1, dtype=torch.float32), leaf(shape[1], 1, dtype=torch.float32)]
        dy = torch.randn(shape)
        for context, given in ((safe_ops.patch(**options), inputs), (None, inputs), (None, exact(inputs))):
            with context or contextlib.nullcontext():
                y, held = random_chain(seed, *given)
            with growth(native.kernel_calls) as calls:
                results.append([y, *gradients(y, given + held[1:], dy.to(y.dtype))])
            fused += calls() > 0
        for ours, stock, expected in zip(*(map(torch.detach, each) for each in results), strict=True):
            rounding = torch.finfo().eps * expected.abs().max() + 1e-30
            ratios.append(
                float(((ours - expected).abs().max() + rounding) / ((stock - expected).abs().max() + rounding))
            )
    assert fused > 120 and max(ratios) < 20 and statistics.geometric_mean(ratios) < 1.1


def test_the_threads_and_recomputation_change_no_bit(cpu_backend):
    inputs, dy, results, before = inputs_of((300, 515)), torch.randn(300, 515), [], torch.get_num_threads()
    for threads, recompute in ((1, True), (2, True), (2, False)):
        torch.set_num_threads(threads)
        with safe_ops.patch(recompute=recompute):
            y = tanh_gelu(rms_norm(*inputs), None, None) * inputs[1]
        results.append(gradients(y, inputs, dy))
    torch.set_num_threads(before)
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])


WATCHERS = {
    "hook": lambda middle, seen: middle.register_hook(lambda g: seen.append(g) or g * 3),
    "pre-hook": lambda middle, seen: middle.grad_fn.register_prehook(lambda g: seen.extend(g)),
    "post-hook": lambda middle, seen: middle.grad_fn.register_hook(lambda out, g: seen.extend([out[0], *g])),
    "retained": lambda middle, seen: (middle.retain_grad(), seen.append(middle)),
}


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_whoever_watches_a_gradient_sees_it(watcher, place):
    x, results = leaf(9, 20, dtype=torch.float32), []
    for context in (safe_ops.patch(), contextlib.nullcontext()):
        seen, y, x.grad = [], x, None
        with context:
            for index, step in enumerate([lambda y: y * 2, lambda y: y.pow(2), lambda y: y * x]):
                y = step(y)
                if index == place:
                    WATCHERS[watcher](y, seen)
        assert (y.grad_fn.name() == "SafeMulBackward") == (not results)
        y.backward(torch.ones_like(y))
        results.append([x.grad, *(each.grad if each.retains_grad else each for each in seen)])
    assert len(results[0]) > 1
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", CHAINS)
def test_second_derivatives_batches_and_repeated_passes(name):
    inputs, dy, results = inputs_of((6, 16)), torch.randn(2, 6, 16), []
    for context, given in ((safe_ops.patch(), inputs), (contextlib.nullcontext(), exact(inputs))):
        with context:
            y = CHAINS[name](*given)
        assert any(each.startswith("Safe") for each in node_names(y)) == (given is inputs)
        slope = dy.to(y.dtype)
        repeated = [gradients(y, given[0], slope[0], retain_graph=True)[0] for _ in range(2)]
        (batched,) = torch.autograd.grad(y, given[0], slope, retain_graph=True, is_grads_batched=True)
        first = gradients(y, given, slope[1], create_graph=True)
        second = torch.autograd.grad(sum(each.sum() for each in (y, *first)), given, materialize_grads=True)
        results.append([*repeated, batched, *first, *second])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


def test_a_second_pass_is_refused_as_on_stock(cpu_backend):
    inputs = inputs_of((6, 16))
    with safe_ops.patch():
        loss = rms_norm(*inputs).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_an_overwritten_input_is_read_as_it_was(cpu_backend):
    x, other, weight = inputs_of((6, 16))
    with safe_ops.patch():
        hidden = x.clone()
        y = rms_norm(hidden, other, weight)
        hidden += 5
    actual = gradients(y + hidden, (x, weight), other.detach())
    torch.testing.assert_close(actual, gradients(rms_norm(x, other, weight) + x, (x, weight), other.detach()))


@pytest.mark.parametrize("after", [lambda y: y, lambda y: y * 2], ids=["first", "inside"])
def test_an_overwritten_parameter_is_reported(after):
    x, weight = leaf(6, 16, dtype=torch.float32), torch.nn.Parameter(torch.ones(16))
    losses = []
    for policy in ("warn", "raise"):
        with safe_ops.patch(parameters=policy):
            losses.append(after(x * weight).sum())
    assert all("SafeMulBackward" in node_names(loss) for loss in losses)
    safe_ops._guard.parameters._reported.clear()
    weight.detach().zero_()
    with pytest.warns(safe_ops.OverwrittenParameterWarning):
        assert_same(torch.autograd.grad(losses[0], x)[0], after(torch.ones(6, 16)))
    with pytest.raises(RuntimeError, match="A parameter needed"):
        losses[1].backward()


@pytest.mark.parametrize("name", CHAINS)
def test_no_more_memory_than_stock(cpu_backend, name):
    inputs = inputs_of((256, 512))
    step = measure.training_step(CHAINS[name], *inputs)
    step()
    stock = measure.peak_memory(step, CPU)
    with safe_ops.patch():
        assert measure.peak_memory(step, CPU) <= 1.01 * stock


def mlp(x):
    return torch.cat([x] * 4).exp().view(4, *x.shape).sum(0)


def skips(x, *_):
    early = [x * (index + 2.0) for index in range(6)]
    for _ in range(6):
        x = x.flip(0) + early.pop(0)
    return x


BRANCHED = {
    "scaled residual": lambda x, other, weight: x * 1.4 + mlp(x),
    "product beside a branch": lambda x, other, weight: x * other + mlp(x),
    "unrelated branch": lambda x, other, weight: (lambda early: mlp(x).sum() + (early * 2).flip(0).sum())(x * other),
    "skips": skips,
    "two curves": lambda x, other, weight: x.tanh() + other.tanh(),
    "sum": lambda x, other, weight: x.flip(0).sum(-1, keepdim=True) * other,
    "float32 scale": lambda x, other, weight: x.detach().bfloat16() * weight[0] * 2,
    "float32 divisor": lambda x, other, weight: x.bfloat16() / weight[0],
}


@pytest.mark.parametrize("name", BRANCHED)
def test_no_gradient_is_made_early_at_a_cost(name):
    inputs = inputs_of((256, 512))

    def step():
        loss = BRANCHED[name](*inputs).flip(()).sum()
        assert any(each.startswith("Safe") for each in node_names(loss)) == native.is_routing()
        torch.autograd.grad(loss, inputs, allow_unused=True)

    stock = measure.peak_memory(step, CPU)
    with safe_ops.patch():
        assert measure.peak_memory(step, CPU) <= 1.01 * stock


@pytest.mark.parametrize("size", [0, 3])
def test_a_weight_that_has_changed_its_shape_gets_stocks_error(size):
    x, weight = leaf(6, 16, dtype=torch.float32), torch.nn.Parameter(torch.ones(16))
    with safe_ops.patch():
        y = x * weight * 2
    weight.data = torch.empty(0)
    weight.data = torch.ones(size)
    assert y.grad_fn.name() == "SafeMulBackward"
    with pytest.raises(RuntimeError, match="must match the size"):
        y.backward(torch.ones_like(y))


def test_a_weight_that_a_later_branch_brings_back_is_not_read_early(cpu_backend):
    x, weight = leaf(6, 16, dtype=torch.float32), torch.nn.Parameter(torch.ones(16))

    def refill(_):
        weight.untyped_storage().resize_(64).copy_(torch.ones(16).untyped_storage())

    with safe_ops.patch():
        early, late = x * weight, x.flip(0)
        y = (early + late) * 2
    late.register_hook(refill)
    weight.untyped_storage().resize_(0)
    del early
    assert_same(torch.autograd.grad(y, x, torch.ones_like(y))[0], torch.full_like(y, 4))


def test_a_gradient_is_summed_before_it_is_narrowed(cpu_backend):
    x, gate = torch.ones(2, 3, 40, 40), leaf(2, 3, 1, 1, dtype=torch.float16)
    with safe_ops.patch():
        y = x * (gate + 0) * 2
    assert_near(torch.autograd.grad(y, gate, torch.full_like(y, 2e-8))[0], torch.full(gate.shape, 6.4e-5).double())


def test_a_cast_there_and_back_gives_a_new_gradient():
    x = leaf(6, 16, dtype=torch.bfloat16)
    with safe_ops.patch():
        hidden = x.clone()
        y = hidden.float().bfloat16()
    dy = torch.ones_like(y)
    assert y.grad_fn.name() == "SafeToCopyBackward" and not torch.autograd.grad(y, hidden, dy)[0].is_set_to(dy)


def test_edges_and_strides_are_stocks():
    x, results = LAYOUTS["channels_last"](torch.randn(2, 3, 4, 16)).requires_grad_(), []
    for context in (safe_ops.patch(), contextlib.nullcontext()):
        with context:
            y = x.pow(2) * x, x * 2
        assert (y[1].grad_fn.name() == "SafeMulBackward") == (not results)
        results.append((len(y[1].grad_fn.next_functions), torch.autograd.grad(y[0].sum(), x)[0].stride()))
    assert results[0] == results[1]


def test_backward_stores_nothing_that_it_rebuilds():
    x, dy = leaf(256, 512, dtype=torch.float32), torch.randn(256, 512)
    with safe_ops.patch():
        y = tanh_gelu(x, None, None)
    with recipe_events() as events:
        peak = measure.peak_memory(lambda: torch.autograd.grad(y, x, dy), CPU)
    assert events()["rebuilt in passing"] >= 3 and peak < 1.2 * x.nbytes


@pytest.mark.parametrize("dtype", FUSED_DTYPES, ids=name_of)
@pytest.mark.parametrize("curve", [torch.tanh, torch.sigmoid])
def test_our_curves_are_accurate_and_the_same_in_every_mode(device, curve, dtype):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e4, -1e4])
    sizes = torch.logspace(-4, 1.5, 1500)
    x = torch.cat([special, sizes, -sizes]).to(device, dtype)
    with safe_ops.patch():
        y = curve(x.clone().requires_grad_()).detach()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_same(curve(x.clone()), y)
    expected, limits = curve(x.double()), torch.finfo(dtype)
    roundings = 2 if dtype == torch.float32 else 1
    torch.testing.assert_close(y.double(), expected, rtol=roundings * limits.eps, atol=limits.tiny, equal_nan=True)
    assert torch.equal(y[:2].signbit(), expected[:2].signbit())


def test_small_tensors_and_checkpointed_ones_keep_stocks_nodes():
    x = leaf(8, 16, dtype=torch.float32)
    with safe_ops.patch():
        checkpointed = torch.utils.checkpoint.checkpoint(lambda x: F.prelu(x * x, x[0, :1]), x, use_reentrant=False)
        ours = x * x
        native.set_smallest_fused(x.numel() + 1)
        small = x * x
    assert ours.grad_fn.name() == "SafeMulBackward"
    assert not any(name.startswith("Safe") for each in (checkpointed, small) for name in node_names(each))
