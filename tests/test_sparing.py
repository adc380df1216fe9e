"""A safe in-place op spares the stock ops that saved its input earlier, with no guard."""

import pytest
import torch
from support import CONFLICT, held_bytes, leaf
from torch.autograd import gradgradcheck

from safe_ops import functional as F
from safe_ops import nn


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(None, x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[1] ** 2 * dy


def in_place_on_a_view(y):
    out = y + 1
    out[1:].mul_(y[1:])
    return out


SAVERS = {
    "input": lambda y: y * y,
    "view": lambda y: y.T[1:].sin(),
    "detached": lambda y: y.detach() * (y + 0),
    "list": lambda y: torch.block_diag(y, y).sum() * torch.linalg.multi_dot([y, y.T]),
    "python_function": Cube.apply,
    "in_place_on_a_view": in_place_on_a_view,
}
WRITERS = {
    "relu_": F.relu_,
    "relu_on_a_view": lambda y: F.relu_(y.view(-1)[2:9]),
    "strided": lambda y: F.leaky_relu_(y[:, ::2]),
    "silu": lambda y: F.silu(y, inplace=True),
    "add_": lambda y: F.add_(y, torch.ones_like(y)),
    "broadcast_add_": lambda y: F.add_(y, 2.0),
    "add_relu": lambda y: F.add_relu(y, torch.ones_like(y), inplace=True),
    "batch_norm": lambda y: F.batch_norm_act(y, *torch.ones(2, 4, dtype=y.dtype), inplace=True),
    "twice": lambda y: F.relu_(F.add_(y, -0.2)),
    "then_a_stock_write": lambda y: F.relu_(y).mul_(3),
}


def program(x, producer, saver, writer, clone):
    y = producer(x)
    z = saver(y)
    y = y.clone() if clone else y
    writer(y)
    return z.sum() * y.sum()


@pytest.mark.parametrize("producer", [torch.neg, torch.tanh], ids=["neg", "tanh"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("saver", SAVERS)
def test_an_earlier_saver_is_spared(saver, writer, producer):
    x, results = leaf(3, 4), []
    for clone in (False, True):
        loss = program(x, producer, SAVERS[saver], WRITERS[writer], clone)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append((loss, first, torch.autograd.grad(first.square().sum(), x)))
    torch.testing.assert_close(*results)


def test_second_derivatives_against_finite_differences():
    assert gradgradcheck(lambda x: program(x, torch.tanh, SAVERS["input"], F.relu_, False), leaf(3, 4))


@pytest.mark.parametrize("reshape", [torch.Tensor.t_, lambda y: y.unsqueeze_(0)], ids=["t_", "unsqueeze_"])
def test_a_spared_input_keeps_the_shape_it_was_saved_with(reshape):
    x = leaf(3, 3)
    y = x.clone()
    z = y.sin()
    (z.sum() + reshape(F.relu_(y)).sum()).backward()
    torch.testing.assert_close(x.grad, x.detach().cos() + (x > 0))


def test_an_earlier_stock_write_is_not_hidden():
    y = leaf(5).clone()
    z = y * y
    y.mul_(3)
    F.relu_(y)
    with pytest.raises(RuntimeError, match=CONFLICT):
        (z + y).sum().backward()


def test_a_write_under_another_version_counter_is_not_hidden():
    y, weight = leaf(5).clone(), leaf(5)
    data = y.data
    z = data * weight
    data.mul_(3)
    F.relu_(y)
    with pytest.raises(RuntimeError, match=CONFLICT):
        (z + y).sum().backward()


def test_stocks_error_stands_when_the_write_is_not_in_the_graph():
    y = leaf(5).clone()
    z = y * y
    F.relu_(y)
    with pytest.raises(RuntimeError, match=CONFLICT):
        z.sum().backward()


@pytest.mark.parametrize("shape", [(256, 64), (4, 64, 64)], ids=["tensor", "view"])
def test_nothing_is_copied_when_nothing_saved_the_input(shape):
    x, model = torch.randn(shape), nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True))
    assert held_bytes(lambda: model(x)) < 1.05 * x.nbytes


def test_the_copy_is_freed_by_backward():
    x = leaf(1 << 14)

    def step():
        y = F.relu_(x.tanh()).sum()
        torch.autograd.grad(y, x)
        return y

    assert held_bytes(step) < 1024
