"""A pass that is to be differentiated keeps no more than stock's, and gets recipes too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import CPU, growth, held_bytes, leaf, native, node_names, rebuilding
from torch import nn

import safe_ops
from safe_ops._tools import measure

NORMS = {
    "none": lambda library: nn.Identity(),
    "batch": lambda library: library.BatchNorm2d(16),
    "frozen": lambda library: library.BatchNorm2d(16).eval(),
    "group": lambda library: library.GroupNorm(4, 16),
    "instance": lambda library: library.InstanceNorm2d(16, affine=True),
}
ACTIVATIONS = {
    "relu": lambda library: library.ReLU(inplace=True),
    "leaky_relu": lambda library: library.LeakyReLU(0.2, inplace=True),
    "relu6": lambda library: library.ReLU6(),
    "gelu": lambda library: library.GELU(),
    "silu": lambda library: library.SiLU(),
}


def critic(norm, activation, library=nn):
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 16, 3, padding=1), NORMS[norm](library), ACTIVATIONS[activation](library)]
    return nn.Sequential(*(copy.deepcopy(layer) for _ in range(4) for layer in layers))


def penalty(model, x, passes=1):
    y = model(x)
    rows = [torch.autograd.grad(y[:, i].sum(), x, create_graph=True)[0] for i in range(passes)]
    return sum(row.square().sum() for row in rows)


def step(model, x, passes=1):
    return torch.autograd.grad(penalty(model, x, passes), list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", NORMS)
def test_a_gradient_penalty_takes_no_more_than_on_stock(norm, activation, passes):
    x = leaf(4, 16, 16, 16, dtype=torch.float32)
    models = critic(norm, activation), safe_ops.convert(critic(norm, activation)), critic(norm, activation, safe_ops.nn)
    with growth(native.kernel_calls) as calls:
        stock, *ours = (measure.peak_memory(lambda model=model: step(model, x, passes), CPU) for model in models)
    assert max(ours) <= 1.03 * stock and calls() > 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", NORMS)
def test_its_gradients_are_stocks(norm, activation, verified, anywhere):
    stock, x = critic(norm, activation).double(), leaf(2, 16, 8, 8)
    model = safe_ops.convert(copy.deepcopy(stock))
    names = node_names(penalty(model, x))
    assert ("SafeNormBackwardBackward" in names) == (norm != "none")
    assert ("SafeMaskBackward" in names) == ("relu" in activation)
    actual = step(model, x, passes=2)
    for ours, theirs in zip(actual, step(stock, x, passes=2), strict=True):
        torch.testing.assert_close(*(torch.zeros(16).double() if g is None else g for g in (ours, theirs)))


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_third_derivatives(training, activation):
    def first(x, weight, bias):
        statistics = x.new_zeros(3), x.new_ones(3)
        y = safe_ops.functional.batch_norm_act(x, *statistics, weight, bias, training=training, activation=activation)
        gradients = torch.autograd.grad(y.sin().sum(), (x, weight, bias), create_graph=True)
        assert "SafeNormBackwardBackward" in node_names(gradients[0])
        return gradients

    assert torch.autograd.gradgradcheck(first, (leaf(4, 3, 2), leaf(3), leaf(3)))


def test_convert_keeps_what_patch_keeps():
    model, x = critic("batch", "silu"), leaf(4, 16, 16, 16, dtype=torch.float32)
    stock = held_bytes(lambda: penalty(model, x))
    with safe_ops.patch():
        patched = held_bytes(lambda: penalty(model, x))
    assert held_bytes(lambda: penalty(safe_ops.convert(model), x)) <= 1.02 * patched < 0.7 * stock


def test_several_passes_share_what_is_rebuilt():
    x, weight = leaf(64, 64), leaf(64, 64)

    def rows(passes):
        with safe_ops.patch():
            y = (F.softplus(x.cumsum(0)) * weight).sum()
        with safe_ops.guard():  # so that what the passes save is kept
            return [torch.autograd.grad(y * weight.sum(), weight, create_graph=True)[0].sum() for _ in range(passes)]

    with rebuilding(), growth(native.rebuilds) as rebuilds:
        rows(4)
    assert rebuilds() == 1


def test_a_hook_that_reads_a_saved_tensor_may_use_torch_func():
    x, seen = leaf(64, 64), []
    y = safe_ops.convert(nn.Softplus())(x)
    node = y.grad_fn
    node.register_prehook(lambda _: seen.append(torch.func.grad(torch.sum)(node._saved_self.detach())))
    torch.autograd.grad(y.sum(), x, create_graph=True)
    assert seen[0].eq(1).all()


def test_the_scope_ends_with_each_node_and_leaves_a_users_backward_alone():
    class Transformed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            return dy * torch.func.grad(lambda t: t.sin().sum())(x)

    class Model(nn.Module):
        def forward(self, x):
            return Transformed.apply(x.cos()).cos()

    x, stacks = leaf(64, 64), []
    x.register_hook(lambda _: stacks.append(native.hook_stack()))
    (actual,) = torch.autograd.grad(safe_ops.convert(Model())(x).sum(), x, create_graph=True)
    assert stacks == [[]] and native.hook_stack() == []
    torch.testing.assert_close(actual, torch.autograd.grad(x.cos().sin().cos().sum(), x)[0])
