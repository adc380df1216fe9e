"""What the ledger counts, and how it revises a cell's form when the facts change."""

import contextlib
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import CPU, assert_same, growth, held_bytes, leaf, native, rebuilding
from torch import nn

import safe_ops
from safe_ops._tools import measure

SHAPE = (64, 256)
SIZE = 64 * 256 * 8


@pytest.fixture
def held():
    """A function that gives the bytes held since the test began: of parameters, and of the rest."""
    gc.collect()
    before = native.bytes_held(CPU)
    return lambda: tuple(now - then for now, then in zip(native.bytes_held(CPU), before, strict=True))


def peak_share(step, prepare=lambda model: model, model=None):
    stock = measure.peak_memory(lambda: step(model), CPU)
    model = prepare(model)
    return measure.peak_memory(lambda: step(model), CPU) / stock


def test_a_storage_counts_once_however_many_read_it(held):
    weight = nn.Parameter(leaf(256, 8))
    with safe_ops.patch():
        x = leaf(*SHAPE).cumsum(0)
        loss = x.sin().sum() + x[:3].cos().sum() + (x @ weight).sum() + (x[1:] @ weight).sum()
    assert held() == (weight.nbytes, SIZE)
    x.zero_()
    assert held() == (weight.nbytes, 2 * SIZE)
    loss.backward()
    assert held() == (0, 0)


def test_the_count_is_what_the_allocator_holds(held):
    layers = [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Conv2d(8, 8, 1)]
    model, kept = safe_ops.convert(nn.Sequential(*layers, nn.ReLU6())), []
    allocated = held_bytes(lambda: kept.append(model(torch.randn(4, 8, 66, 66)).sum()))
    assert held()[1] == allocated - kept[0].nbytes > 0


@pytest.mark.parametrize("still_held", [False, True])
@pytest.mark.parametrize("level", [True, "more"])
def test_a_recipe_is_not_left_as_the_only_holder_of_something_larger(level, still_held, held):
    x = leaf(*SHAPE)
    with safe_ops.patch(recompute=level), growth(native.rebuilds) as rebuilds:
        wide = x.cumsum(0)
        statistic, part = wide.norm(), wide[:, :64] * 2
        loss, part = part.sin().sum(), part if still_held else None
        assert held()[1] == SIZE + statistic.nbytes
        del wide, statistic
        loss = loss + 1
        assert (held()[1], rebuilds()) == (SIZE // 4, int(not still_held))
    assert_same(torch.autograd.grad(loss, x), torch.autograd.grad((x.cumsum(0)[:, :64] * 2).sin().sum(), x))


def test_nor_by_the_order_of_backward(held):
    x, seen = leaf(*SHAPE), []
    with safe_ops.patch():
        wide = x.cumsum(0)
        first = wide[:, :64] * 2
        gated = first.sigmoid()  # it stays as it is until the line after next has saved `wide`
        gated.register_hook(lambda _: seen.append(held()[1]))
        loss = leaf(4).sin().sum() * gated.sum() + wide.sin().sum()
        del wide, first, gated
    loss.backward()
    assert seen[0] <= SIZE // 4 + 100


def test_a_rebuild_is_not_left_to_pass_through_something_far_larger():
    layer, x = nn.Linear(16, 1024), torch.randn(256, 16)
    with safe_ops.patch(recompute="more"):
        wide = layer(x)
        statistic, loss = wide.norm(), (wide[:, :256] * 2).sin().sum()
        del wide, statistic
        with rebuilding():
            loss = loss + 1
    with growth(native.rebuilds) as rebuilds:
        loss.backward()
    assert rebuilds() == 0


def test_an_ingredient_that_serves_several_tensors_stays(held):
    with safe_ops.patch(), growth(native.rebuilds) as rebuilds:
        wide = leaf(*SHAPE).cumsum(0)
        statistic, losses = wide.sin(), [(wide[:, :128] * k).sin().sum() for k in range(3)]
        del wide, statistic
        _loss = sum(losses)
    assert (held()[1], rebuilds()) == (SIZE, 0)


def test_an_ingredient_that_cannot_be_read_is_no_error_until_backward_needs_it():
    with safe_ops.patch():
        wide = leaf(*SHAPE).cumsum(0)
        statistic, loss = wide.norm(), (wide[:, :64] * 2).sin().sum()
        wide.untyped_storage().resize_(0)
        del wide, statistic
        loss = loss + 1
    with pytest.raises(RuntimeError, match="was to be rebuilt from it"):
        loss.backward()


def test_outputs_that_are_collected_keep_nothing_else():
    model, x = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Upsample(scale_factor=1.25)), torch.randn(2, 3, 32, 32)
    for keep in (torch.Tensor.detach, lambda y: y):
        stock = measure.peak_memory(lambda keep=keep: [keep(model(x)) for _ in range(16)], CPU)
        with safe_ops.patch():
            assert measure.peak_memory(lambda keep=keep: [keep(model(x)) for _ in range(16)], CPU) <= 1.03 * stock


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x).float().log_softmax(-1)


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("keeps_output", [False, True])
def test_an_ingredient_does_not_stand_beside_its_tensor_at_the_peak(keeps_output, retain_graph):
    x, labels = torch.randn(256, 8), torch.zeros(256, dtype=torch.long)

    def step(model):
        with torch.autocast("cpu"):
            output = model(x)
            loss, output = F.nll_loss(output, labels), output if keeps_output else None
        torch.autograd.grad(loss, model.weight, retain_graph=retain_graph)

    assert peak_share(step, safe_ops.convert, Head(8, 2000)) <= 1.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("batch", [1, 4])
def test_packing_indices_does_not_raise_the_peak(batch, layout, dtype):
    x = torch.randn(batch, 3, 64, 64, dtype=dtype).contiguous(memory_format=layout)
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.MaxPool2d(3, 1, 1)).to(dtype)

    def step(model):
        torch.autograd.grad(model(x).sum(), model[0].weight)

    with rebuilding():
        assert peak_share(step, safe_ops.convert, model) <= 1.03


@pytest.mark.parametrize("shape", [(8, 64), (16, 64), (128, 64), (32, 64, 2, 2), (32, 64, 4, 4)])
def test_group_norm_on_tiny_planes_takes_no_more_than_on_stock(shape):
    blocks = [m for _ in range(8) for m in (nn.Conv2d(64, 64, 1), nn.GroupNorm(8, 64), nn.ReLU())]
    x = torch.randn(*shape, *[1] * (4 - len(shape)))

    def step(model):
        torch.autograd.grad(model(x).sum(), list(model.parameters()))

    assert peak_share(step, safe_ops.convert, nn.Sequential(*blocks)) <= 1.03


@pytest.mark.parametrize("ending", ["backward", "the graph is freed", "nothing was saved"])
@pytest.mark.parametrize("way", ["convert", "patch"])
def test_parameters_can_be_swapped_after_a_step(way, ending):
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return (x if ending == "nothing was saved" else super().forward(x)) + self.bias

    model = Shifted(64)
    if way == "convert":
        output = safe_ops.convert(model)(torch.randn(64, 64))
    else:
        with safe_ops.patch():
            output = model(torch.randn(64, 64))
    if ending == "backward":
        output.sum().backward()
    output = output.detach()
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().double()))
    assert model.bias.dtype == torch.float64


def test_each_of_many_refilled_storages_is_noticed():
    """Each has a detector of its own, which is handed on when its graph is freed."""
    for _ in range(2):
        with safe_ops.patch():
            inputs = [leaf(*SHAPE, dtype=torch.float32).cumsum(0) for _ in range(5)]
            losses = [x.double().sin().sum() for x in inputs]
        for x in inputs[::2]:
            x.untyped_storage().resize_(0).resize_(x.nbytes)
        for loss in losses[::2]:
            with pytest.raises(RuntimeError, match="was to be rebuilt from it"):
                torch.autograd.grad(loss, inputs, allow_unused=True)
        with rebuilding():
            sum(losses[1::2]).backward()


def test_a_review_inside_a_write_leaves_its_copy_alone():
    """The write gets its recipe before its version has moved, and at that moment another cell is kept after all."""
    noise, weight = torch.rand(4096), leaf(4096, dtype=torch.float32)
    expected = noise.clone()
    with safe_ops.patch():
        source = leaf(4096, dtype=torch.float32).cumsum(0)
        repeated = source.repeat(2)
        loss = repeated.sin().sum() + (weight * noise).sum()
        for _ in range(12):
            loss = loss + 1
        del source
        noise.bernoulli_(0.5)
    assert_same(torch.autograd.grad(loss, weight)[0], expected)


def test_a_table_that_each_lookup_writes_to_is_not_copied_for_its_rows():
    table, layer = nn.Embedding(512, 64, max_norm=1), nn.Linear(64, 1)

    def step(model):
        with safe_ops.patch() if model else contextlib.nullcontext():
            sum(layer(table(torch.arange(128) + 64 * i)).sum() for i in range(6)).backward()
        table.weight.data.normal_()

    step(None)
    assert peak_share(step, lambda _: table) <= 1


def train_with_a_target(parameters=None, detach=False):
    model, x = nn.Linear(1024, 512), torch.randn(4, 1024, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with safe_ops.patch(parameters=parameters), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            target = model(x).detach() if detach else model(x)
            F.mse_loss(model(x), target.detach()).backward()
            optimizer.step()
    del target
    with safe_ops.patch(parameters="allow"):
        leaf(2).sin()
    return [str(warning.message) for warning in caught]


def test_copies_of_weights_that_go_unread_are_reported_once():
    assert train_with_a_target(detach=True) == train_with_a_target("allow") == []
    (message,) = train_with_a_target()
    assert "test_ledger.py" in message and "`optimizer.step()`" in message and "torch.no_grad()" in message
