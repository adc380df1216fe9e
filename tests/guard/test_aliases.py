"""Tensors on one memory with version counters of their own, and tensors that `.data =` binds to other memory."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import CONFLICT, assert_same, growth, leaf, native, rebuilding
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import safe_ops

ALIASES = {
    "data": lambda t: t.data,
    "part": lambda t: t.data[1:2],
    "set": lambda t: t.new_empty(0).set_(t.untyped_storage(), 0, t.shape),  # as cuDNN's RNN makes its flat weights
}
PRODUCTS = {"saved": torch.mul, "checkpointed": lambda x, t: checkpoint(torch.mul, x, t, use_reentrant=False)}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("order", ["alias_first", "alias_last", "saves_after", "pointer_before"])
@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_of_a_stepped_weight_keeps_its_values(alias, order, product):
    x, weight = leaf(4, 4), torch.nn.Parameter(leaf(4, 4))
    expected = (weight + ALIASES[alias](weight)).detach()
    with safe_ops.guard(parameters="allow"):
        terms = [lambda: PRODUCTS[product](x, ALIASES[alias](weight)), lambda: x * weight]
        loss = sum(term() for term in (terms[::-1] if order == "alias_last" else terms)).sum()
        if order == "pointer_before":
            weight.data_ptr()
        weight.detach().add_(1)
        if order == "saves_after":
            loss = loss + 0 * x.sin().sum()
    assert_same(torch.autograd.grad(loss, x)[0], expected)


def test_an_alias_keeps_its_values_once_the_other_saver_has_gone():
    x, data = leaf(4), torch.randn(4, dtype=torch.float64)
    expected = data.clone()
    with safe_ops.guard():
        by_alias, direct = (x * data.data).sum(), (x * data).sum()
    data += 1
    direct.backward()
    assert_same(torch.autograd.grad(by_alias, x)[0], expected)


def test_an_alias_alone_follows_a_write_as_on_stock():
    x, data = leaf(4), torch.zeros(4, dtype=torch.float64)
    with safe_ops.guard():
        loss = (x * data.data).sum()
    data += 1
    assert_same(torch.autograd.grad(loss, x)[0], data)


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_of_a_tensor_that_only_a_mask_stands_for(alias):
    def gradient(context):
        x = leaf(4, 4)
        with context:
            y = safe_ops.functional.relu(x.detach().requires_grad_())
            expected, loss = ALIASES[alias](y).expand(4, 4).clone(), (x * ALIASES[alias](y)).sum()
            y.mul_(2)
        (loss + y.sum()).backward()
        assert_same(x.grad, expected)

    gradient(safe_ops.guard())
    with pytest.raises(RuntimeError, match=f"{CONFLICT}.*an alias with a version of its own"):
        gradient(contextlib.nullcontext())


@pytest.mark.parametrize("alias", ALIASES)
def test_our_writes_spare_an_alias_without_the_guard(alias):
    def gradients(inplace):
        torch.manual_seed(0)
        x, w, loss = leaf(4, 4), leaf(4, 4), 0
        y = x + 0
        for _ in range(3):
            loss = loss + (y * y + w * ALIASES[alias](y)).sum()
            y = safe_ops.functional.leaky_relu(y, 0.5, inplace)
        return torch.autograd.grad(loss + y.sum(), (x, w))

    assert_same(gradients(True), gradients(False))


class Product(torch.autograd.Function):
    """As ZeRO-3's linear layer, which saves the parameter and no view of it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.conv1d(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        assert weight.shard is not None
        return F.conv_transpose1d(dy, weight), torch.nn.grad.conv1d_weight(x, weight.shape, dy)


def gather(weight):
    weight.data = weight.shard.clone()
    return StorageWeakRef(weight.untyped_storage())


def release(weight):
    weight.data = torch.empty(0)


LAYERS = {
    "function": Product.apply,
    "built_in": F.conv1d,
    "cast": lambda x, weight: F.conv1d(x.double(), weight.double()).float(),
    "pointer_taken": lambda x, weight: (F.conv1d(x, weight), weight.data_ptr())[0],
}


@pytest.mark.parametrize("level", [True, "more"])
@pytest.mark.parametrize("layer", LAYERS)
def test_weights_that_are_gathered_for_one_layer_go_when_they_are_released(layer, level):
    def gradients(context):
        torch.manual_seed(0)
        weights, h, gathered = [torch.nn.Parameter(torch.empty(0)) for _ in range(3)], torch.randn(2, 48, 32), []
        x = h.requires_grad_()
        with context:
            for weight in weights:
                weight.shard = torch.randn(48, 48, 1) / 7
                gathered.append(gather(weight))
                h = LAYERS[layer](h, weight).sin()
                release(weight)
        assert all(storage.expired() for storage in gathered)
        for weight in weights:
            gather(weight)
        return torch.autograd.grad(h.sum(), [x, *weights])

    assert_same(gradients(safe_ops.patch(recompute=level)), gradients(contextlib.nullcontext()))


@pytest.mark.parametrize("saver", ["hooks", "output"])
def test_a_saver_with_an_alias_of_its_own_does_not_follow_a_release(saver):
    x, data = leaf(3), torch.randn(3, dtype=torch.float64)
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
    with safe_ops.guard(), hooks if saver == "hooks" else contextlib.nullcontext():
        y = x * data if saver == "hooks" else x.exp()
        loss, saved = y.sum(), data if saver == "hooks" else y.detach_()
    expected, saved.data = saved.clone(), x.new_ones(1)
    assert_same(torch.autograd.grad(loss, x)[0], expected)


def test_a_released_weight_that_is_written_raises():
    x, weight = leaf(3), torch.nn.Parameter(leaf(3))
    with safe_ops.guard():
        loss = (x * weight).sum()
    values, weight.data = weight.data.clone(), x.new_empty(0)
    weight.data = values
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match=CONFLICT):
        loss.backward()


def test_a_lazy_modules_weight_is_not_taken_for_a_gathered_one():
    layer = safe_ops.convert(torch.nn.Sequential(torch.nn.LazyLinear(64)))
    with torch.autocast("cpu"):
        loss = layer(torch.randn(2, 64, requires_grad=True)).sum()
    with rebuilding(), growth(native.bytes_copied) as copied:
        loss.backward()
    assert copied() == 0
