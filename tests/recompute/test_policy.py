"""When a recipe is used, what that keeps, and what a rebuild may cost."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import CPU, assert_same, consume, growth, held_bytes, leaf, native, rebuilding, recipe_events

import safe_ops
from safe_ops._tools import measure

SHAPE = (8, 4, 32, 32)
SIZE = torch.Size(SHAPE).numel() * 8


def fresh(x=None):
    """A tensor with a history that nothing keeps and that has no recipe, as a convolution's output."""
    x = leaf(*SHAPE) if x is None else x
    return torch.empty_like(x).copy_(x)


def patched(function):
    with safe_ops.patch():
        return function()


def saver(y):
    return y.sin().sum()


def tensors_kept(forward, level=True):
    x = leaf(*SHAPE)
    with safe_ops.patch(recompute=level):
        return round(held_bytes(lambda: forward(x)) / SIZE, 1)


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x.pow(3))))


def dense_block(x):
    features, loss = [fresh(x)], 0
    for _ in range(4):
        loss = loss + saver(torch.cat(features, 1))
        features.append(fresh(x))
    return loss


# Each with the tensors of the input's size that it keeps: on stock, and with recipes.
KEPT = {
    "an activation": (lambda x: saver(F.gelu(fresh(x))), 2, 1),
    "one that saves its output": (lambda x: saver(fresh(x).sigmoid()), 1, 1),
    "its output, of a kept input": (lambda x: (lambda y: saver(y) + saver(y.softmax(1)))(fresh(x)), 2, 1),
    "its output, and then the input": (lambda x: (lambda y: saver(y * (1.7 * y).sigmoid()))(fresh(x)), 3, 1),
    "many steps": (lambda x: saver(gelu_by_hand(fresh(x))), 5, 1),
    "a sum of two that are not kept": (lambda x: saver(fresh(x) + fresh(x)), 1, 1),
    "an upsampling": (lambda x: saver(F.interpolate(fresh(x), scale_factor=2).neg()), 4, 1),
    "a widening cast": (lambda x: saver(fresh(x).float().double()), 1, 0.5),
    "growing concatenations": (dense_block, 10, 4),
    "a concatenation with a skip": (lambda x: (lambda y: saver(y) + saver(torch.cat([y, fresh(x)])))(fresh(x)), 3, 2),
    "a slice of one that is not kept": (lambda x: saver(fresh(x)[:4].clone()), 0.5, 0.5),
    "a view of a rebuilt one": (lambda x: saver(F.gelu(fresh(x)).transpose(0, 2)[::2]), 2, 1),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_is_kept(name, either_path):
    forward, on_stock, with_recipes = KEPT[name]
    assert (tensors_kept(forward, level=False), tensors_kept(forward)) == (on_stock, with_recipes)


@pytest.mark.parametrize("name", KEPT)
def test_the_peak_is_no_higher_than_on_stock(name):
    """Three in a row, since a lone layer's peak is in its own backward pass."""
    x = leaf(*SHAPE)
    x.grad = torch.zeros_like(x)

    def step():
        sum(KEPT[name][0](x) for _ in range(3)).backward()

    stock = measure.peak_memory(step, CPU)
    with safe_ops.patch():
        assert measure.peak_memory(step, CPU) <= stock


def overwritten(x):
    y = x * 2
    x.add_(1)
    return y


REFUSED = {
    "it has no recipe": lambda x: x.cumsum(0),
    "its ingredients are no smaller": lambda x: x + 1,
    "an ingredient is gone": overwritten,
    "an ingredient may change unseen": lambda x: torch.from_numpy(x.detach().numpy()).repeat(1, 1, 1, 2),
    "rebuilding costs too much": lambda x: F.avg_pool2d(x, 4),
    "something else keeps it": lambda x: x.exp(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_each_refusal_is_counted_with_its_reason(reason):
    with safe_ops.patch():
        x = fresh()
        y = REFUSED[reason](x)
        with recipe_events() as events:
            assert_same(consume(y)(), (y.detach(), 0))
    assert events()[f"kept: {reason}"] > 0 and events()["used"] == 0


def test_recipes_made_and_used_are_counted():
    with safe_ops.patch(), recipe_events() as events:
        y = F.gelu(fresh())
        y = y.sin() + y.cos()
        y.sum().backward()
    assert [events()[name] for name in ("made", "used", "rebuilt")] == [4, 2, 1]


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda row: row], ids=["detached", "attached"])
def test_a_small_result_does_not_hold_what_a_discarded_graph_kept(cut):
    def forward(x):
        y = fresh(x)
        _discarded = saver(y)
        return (cut(y[:, 0, ::4]).contiguous() * x[0, 0, 0, 0]).sum()

    assert tensors_kept(forward) == 0.1


def test_a_tensor_that_the_model_still_holds_is_not_rebuilt_beside_itself():
    x = leaf(*SHAPE)
    with safe_ops.patch(), recipe_events() as events:
        y = F.softplus(fresh(x))
        actual = torch.autograd.grad(saver(y), x)
    assert (events()["used"], events()["rebuilt"]) == (1, 0)
    assert_same(actual, torch.autograd.grad(saver(F.softplus(x)), x))


@pytest.mark.parametrize("grow", [lambda y: F.pad(y, (1, 0)), lambda y: y.detach().repeat(2, 1, 1, 1)])
def test_nothing_is_pinned_for_a_slight_gain_or_for_data(grow):
    assert tensors_kept(lambda x: grow(fresh(x))) == tensors_kept(lambda x: grow(fresh(x)), level=False)


def test_a_shared_ingredient_is_rebuilt_once():
    x = leaf(*SHAPE)
    with safe_ops.patch():
        loss = saver(gelu_by_hand(fresh(x))) + sum(saver(fresh(x)) for _ in range(12))
    with growth(native.rebuilds) as rebuilds:
        loss.backward()
    assert rebuilds() == 8  # its operators


def test_a_chain_frees_each_step_as_it_goes():
    with safe_ops.patch():
        y = torch.nn.Parameter(leaf(*SHAPE))
        for _ in range(7):
            y = y + 1
        unpack = consume(y)
    assert unpack()[1] == 7
    assert measure.peak_memory(unpack, CPU) < 2.01 * SIZE


def test_a_long_chain_is_cut_and_starts_anew():
    with safe_ops.patch():
        outputs = [fresh()]
        unpacks = [consume(outputs[0])]
        for _ in range(100):
            outputs.append(outputs[-1] + 1)
            unpacks.append(consume(outputs[-1]))
    results = [unpack() for unpack in unpacks]
    assert_same([values for values, _ in results], [y.detach() for y in outputs])
    rebuilds = [count for _, count in results]
    assert max(rebuilds) <= 16 and rebuilds.count(0) <= 7


def test_a_very_long_chain_that_nothing_saves_holds_nothing(any_size):
    def forward():
        y = leaf(8)
        for _ in range(30000):
            y = y.detach() + 1
        return y

    with safe_ops.patch():
        assert held_bytes(forward) == 64


def test_no_step_of_a_rebuild_is_far_larger_than_its_result():
    with safe_ops.patch():
        x = torch.nn.Parameter(leaf(*SHAPE))
        y = (x + 1)[:2].clone()
        assert consume(y)()[1] == 0


@pytest.mark.parametrize(("inputs", "replayed"), [(64, True), (512, False)])
def test_more_replays_a_product_that_frees_many_bytes_for_its_flops(inputs, replayed):
    layer = torch.nn.Linear(inputs, 1024)
    with safe_ops.patch(recompute="more"):
        y = layer(torch.randn(32, inputs))
        assert_same(consume(y)(), (y.detach(), int(replayed)))


X = leaf(*SHAPE)


def upsampled():
    return F.interpolate(fresh(X), scale_factor=2)


def test_an_ingredient_that_nothing_saves_goes_with_the_tagged_tensor():
    def forward():
        upsampled()
        return X[0, 0, 0] + 1

    with safe_ops.patch():
        assert held_bytes(forward) < SIZE / 100


def test_or_when_the_scope_closes():
    assert held_bytes(lambda: patched(upsampled)) == 4 * SIZE


def test_or_when_backward_begins():
    def step():
        y = upsampled()
        torch.autograd.grad(X[0, 0, 0].sin().sum(), X)
        return y

    with safe_ops.patch():
        assert held_bytes(step) == 4 * SIZE


def test_outputs_that_pile_up_do_not_each_hold_their_ingredients():
    with safe_ops.patch():
        assert held_bytes(lambda: [upsampled() for _ in range(50)]) <= (50 * 4 + 16) * SIZE


def test_there_are_no_tags_without_grad_mode_or_recomputation():
    with recipe_events() as events:
        with safe_ops.patch(), torch.no_grad():
            upsampled()
        for context in (safe_ops.guard, lambda: safe_ops.patch(recompute=False)):
            with context():
                saver(upsampled())
        saver(upsampled())
    assert not events()


def test_a_concatenation_may_have_rebuilt_empty_and_repeated_parts():
    with safe_ops.patch():
        a, b = fresh(), fresh()
        parts = [F.gelu(a)[:0], torch.empty(0), b]
        for y in (torch.cat(parts), torch.cat([*parts, F.gelu(a), b])):
            assert_same(consume(y)()[0], y.detach())


def test_a_tensor_from_another_thread_has_its_recipe():
    made = []
    thread = threading.Thread(target=lambda: made.append(patched(lambda: F.gelu(fresh()))))
    thread.start()
    thread.join()
    with safe_ops.patch():
        assert_same(consume(made[0])(), (made[0].detach(), 1))


def test_threads_may_run_backward_through_one_graph_together():
    x, results = leaf(*SHAPE), []
    expected = torch.autograd.grad(saver(gelu_by_hand(fresh(x))), x)
    loss = patched(lambda: saver(gelu_by_hand(fresh(x))))
    threads = [
        threading.Thread(
            target=lambda: results.extend(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(5))
        )
        for _ in range(4)
    ]
    with rebuilding():
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert_same(results, [expected] * 20)
