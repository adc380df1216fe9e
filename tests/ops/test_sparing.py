"""A safe in-place op spares the stock ops that saved its input earlier, with no guard."""

import pytest
import torch
from support import CONFLICT, held_bytes, leaf
from support.sparing import SAVERS, WRITERS, Reverse, program
from torch.autograd import gradgradcheck

from safe_ops import functional as F
from safe_ops import nn
from safe_ops._torch.fallback import SHOWS_SAVED_TENSORS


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


@pytest.mark.usefixtures("either_path")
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


@pytest.mark.usefixtures("either_path")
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


def test_the_copy_is_freed_by_backward(either_path):
    if either_path == "fallback" and not SHOWS_SAVED_TENSORS:
        pytest.skip("with this torch the fallback spares nothing")
    x = leaf(1 << 14)

    def step():
        y = F.relu_(x.tanh()).sum()
        torch.autograd.grad(y, x)
        return y

    assert held_bytes(step) < 1024


def test_a_spared_view_keeps_its_own_history():
    x, results = leaf(5), []
    for inplace in (True, False):
        y = x * 1
        z = Reverse.apply(y).sin()
        (first,) = torch.autograd.grad((z + F.relu(y, inplace)).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("then", [lambda y: y, lambda y: y.mul_(2), F.relu_], ids=["nothing", "stock", "ours"])
@pytest.mark.parametrize("saved", [lambda y, t: y, lambda y, t: y[t], lambda y, t: y[t - 1], lambda y, t: y[:, 1]])
@pytest.mark.parametrize("arrange", [torch.clone, lambda x: x.T.clone().T], ids=["rows", "columns"])
def test_savers_of_any_part_are_spared_while_a_buffer_is_written_row_by_row(arrange, saved, then):
    x, results = leaf(9, 3), []
    for copy in (False, True):
        y, loss = arrange(x), 0
        for t in range(1, 9):
            loss = loss + (saved(y, t).clone() if copy else saved(y, t)).sin().sum()
            F.leaky_relu_(F.add_(y[t], -0.3), 0.5)
        (first,) = torch.autograd.grad(loss * then(y).sum(), x, create_graph=True)
        results.append((first, torch.autograd.grad(first.square().sum(), x)))
    torch.testing.assert_close(*results)
