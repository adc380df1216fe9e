"""The fallback: for a device with no kernels, and for a process with no extension."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as TF
from support import (
    ACTIVATIONS,
    CONFLICT,
    KINKS,
    MASKED,
    ROOT,
    assert_same,
    assert_same_strides,
    channels_last,
    function_of,
    held_bytes,
    leaf,
)
from support.cases import cases, load
from support.sparing import SAVERS, WRITERS, program
from torch.autograd import gradcheck, gradgradcheck
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import functional as F
from safe_ops import nn
from safe_ops._native.loader import extension
from safe_ops._torch.fallback import SHOWS_SAVED_TENSORS

needs_sparing = pytest.mark.skipif(not SHOWS_SAVED_TENSORS, reason="with this torch the fallback spares nothing")
NAN, INF = float("nan"), float("inf")
pytestmark = [pytest.mark.fallback, pytest.mark.usefixtures("no_kernels")]


@pytest.mark.slow
@pytest.mark.skipif(not extension, reason="this process has no extension already")
def test_all_of_this_holds_with_no_extension():
    folders = [ROOT / "tests" / "fallback", ROOT / "tests" / "ops"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "fallback", *folders]
    result = subprocess.run(command, env={**os.environ, "SAFE_OPS_NATIVE": "off"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_tracing_and_transforms_work_after_patch():
    """It comes before the tests with backward hooks: see the fallback's limits in docs/install.md."""
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).eval(), torch.randn(4, 3)
    with safe_ops.patch():
        record = torch.jit.trace if hasattr(torch.jit, "trace") else lambda model, x: torch.fx.symbolic_trace(model)
        assert_same(record(model, x)(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    assert_same(torch.func.grad(lambda x: x.clone().add_(1).square().sum())(x), 2 * (x + 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("arrange", [channels_last, lambda x: x.transpose(0, 2), lambda x: x[:, ::2, 1:]])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_stock_and_survive_later_writes(name, arrange, inplace, dtype):
    source, results = leaf(3, 4, 5, 7, dtype=dtype), []
    for library in (F, TF):
        x = arrange(source * 4)
        if (library, name, inplace) == (TF, "elu", True):  # stock's would work from its rounded output
            y = x.copy_(TF.elu(x.clone()))
        else:
            y = function_of(library, name)(x, inplace=inplace)
        assert (y is x) == inplace
        values, loss = y.clone(), y.clone().square().sum()
        results.append((values, y))
        if library is F:
            x.detach().fill_(9), y.detach().fill_(-9)
        results[-1] += torch.autograd.grad(loss, source)
    # Stock's own smooth activations round differently on dense and on strided input.
    (assert_same if KINKS[name] else torch.testing.assert_close)(results[0][::2], results[1][::2])
    assert_same_strides(results[0][1], results[1][1])


@pytest.mark.parametrize("name", MASKED)
def test_special_values_match_stock(name):
    x, results = torch.tensor([NAN, -INF, -0.0, 0.0, 6.0, INF, -1.0, 1.0]).repeat(64).requires_grad_(), []
    for library in (F, TF):
        y = getattr(library, name)(x)
        results.append((y, y.signbit()[~y.isnan()], torch.autograd.grad(y, x, torch.full_like(x, INF))))
    assert_same(*results)


def test_relu_keeps_a_byte_an_element():
    x = leaf(1 << 16, dtype=torch.float32)
    assert held_bytes(lambda: F.relu_(x.clone()).grad_fn) == x.numel()
    assert held_bytes(lambda: F.relu_(x.clone().view(4, -1)).grad_fn) == x.numel()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("victim", ["input", "residual", "output", "weight", "bias", "running_mean", "running_var"])
def test_batch_norm_matches_stock_and_survives_later_writes(victim, training):
    source, results = leaf(2, 6, 3, 4, 2), []
    for ours in (True, False):
        module = (nn.BatchNormAct if ours else torch.nn.BatchNorm2d)(3, dtype=torch.float64).train(training)
        x, skip = channels_last(source[0] * 2), channels_last(source[1] * 3)
        y = module(x, skip) if ours else (module(x) + skip).relu()
        loss, state = y.clone().square().sum(), {name: t.clone() for name, t in module.state_dict().items()}
        assert y.is_contiguous(memory_format=torch.channels_last)
        if ours:
            {"input": x, "residual": skip, "output": y, **module.state_dict()}[victim].detach().fill_(7)
        results.append((loss, state, torch.autograd.grad(loss, (source, module.weight, module.bias))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives(activation):
    def function(x, weight, skip):
        y = F.batch_norm_act(x, None, None, weight, training=True, residual=skip, activation=activation)
        return F.add_relu(y, skip, 2, inplace=True).square()

    inputs = leaf(5, 3), leaf(3), leaf(5, 3)
    assert gradcheck(function, inputs) and gradgradcheck(function, inputs)


@pytest.mark.parametrize("producer", [torch.neg, torch.tanh], ids=["neg", "tanh"])
@pytest.mark.parametrize("writer", [name for name in WRITERS if name != "batch_norm"])
@pytest.mark.parametrize("saver", [name for name in SAVERS if name != "in_place_on_a_view"])
@needs_sparing
def test_an_earlier_saver_is_spared(saver, writer, producer):
    x, steps = leaf(3, 4), (producer, SAVERS[saver], WRITERS[writer])
    torch.testing.assert_close(*(torch.autograd.grad(program(x, *steps, c), x) for c in (False, True)))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return dy * b, dy * a


@needs_sparing
def test_of_several_saved_tensors_the_overwritten_one_is_spared():
    x = leaf(5)
    a, b = x.clone(), x.neg()
    loss = Product.apply(a, b).sum() + F.relu_(b).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], -2 * x - (x < 0).double())


def test_one_stale_tensor_is_not_taken_for_another():
    x = leaf(5)
    a, b = x.clone().mul_(2), x.neg()
    loss = Product.apply(a, b).sum()
    b.mul_(3)  # both reach version 2, and only the write to `a` and the last to `b` are ours
    with pytest.raises(RuntimeError, match=CONFLICT):
        (loss + F.relu_(a).sum() + F.relu_(b).sum()).backward()


@needs_sparing
def test_a_spared_input_keeps_the_shape_it_was_saved_with():
    x = leaf(3, 3)
    y = x.clone()
    loss = y.sin().sum() + F.relu_(y).t_().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.cos() + (x > 0))


@needs_sparing
def test_second_derivatives_through_a_spared_tensor_are_right_or_loud():
    x = leaf(5)
    assert gradgradcheck(lambda x: F.relu_(x.tanh()), x)
    loss = program(x, torch.neg, torch.sin, F.relu_, False)
    with pytest.raises(RuntimeError, match=CONFLICT):
        torch.autograd.grad(loss, x, create_graph=True)
    with safe_ops.guard():
        assert gradgradcheck(lambda x: program(x, torch.neg, torch.sin, F.relu_, False), x)


@cases("drop_in")
@needs_sparing
def test_swapping_the_import_is_enough(path):
    case = load(path)
    expected = case.run(True)
    case.nn, case.F = safe_ops.nn, safe_ops.functional
    torch.testing.assert_close(case.run(False), expected)


@pytest.mark.filterwarnings("ignore::safe_ops.OverwrittenParameterWarning")
@cases("drop_in", "guard", "silent")
def test_patch_is_enough(path):
    case = load(path)
    expected = case.run(path.parent.name != "silent")
    with safe_ops.patch():
        torch.testing.assert_close(case.run(False), expected)


class Block(torch.nn.Module):
    def __init__(self, inplace):
        super().__init__()
        self.inplace = inplace
        self.body = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU(inplace), torch.nn.Sigmoid()
        )

    def forward(self, x):
        return self.body(x).add_(x) if self.inplace else self.body(x) + x


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint(model, x, use_reentrant=True),
    ],
    ids=["directly", "checkpoint", "reentrant"],
)
def test_a_converted_model_matches_the_rewritten_one(call):
    results = []
    for inplace in (True, False):
        torch.manual_seed(0)
        model, x = Block(inplace).double(), leaf(6, 4)
        call(safe_ops.convert(model) if inplace else model, x).square().sum().backward()
        results.append((x.grad, [p.grad for p in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("keep", [lambda t: t, torch.Tensor.detach, torch.Tensor.clone], ids=["it", "alias", "copy"])
def test_the_guard_holds_under_other_hooks(keep):
    x = leaf(5)
    with safe_ops.guard(), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        y = x.exp().mul_(2)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.exp())


def test_a_checkpoint_still_frees_its_activations():
    memory = []

    def segment(x):
        hidden = x.exp()
        memory.append(StorageWeakRef(hidden.untyped_storage()))
        return hidden.sin()

    with safe_ops.guard():
        y = checkpoint(segment, leaf(5), use_reentrant=False)
    assert y.requires_grad and memory[0].expired()


def test_a_buffer_filled_after_it_is_saved():
    x = leaf(50)
    with safe_ops.guard():
        y = TF.rrelu(x, training=True)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)


def test_an_overwritten_parameter_is_reported():
    layer = torch.nn.Linear(3, 3)
    with safe_ops.guard(parameters="raise"):
        y = layer(torch.randn(2, 3, requires_grad=True))
    layer.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="A parameter needed"):
        y.sum().backward()


def test_what_cannot_be_copied_keeps_its_version_check():
    sparse = torch.eye(3, dtype=torch.float64).to_sparse()
    with safe_ops.guard():
        y = torch.sparse.mm(sparse, leaf(3, 3))
    sparse.mul_(2)
    with pytest.raises(RuntimeError, match=CONFLICT):
        y.sum().backward()
