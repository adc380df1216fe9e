"""explain() on sound programs: no finding, and stock's results."""

import functools

import pytest
import torch
from support import leaf, state_and_gradients
from support.families import model_and_input
from torch import nn
from torch.utils import checkpoint as checkpointing

import safe_ops
from safe_ops._tools import measure

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def train(model, shape, forward=None, **options):
    """Two steps, each with two calls of the model and two backward passes."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, **options)
    dtype = next(model.parameters()).dtype
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        outputs = [(forward or model)(torch.randn(shape, dtype=dtype, requires_grad=True)) for _ in range(2)]
        loss = sum((y[0] if isinstance(y, tuple) else y).square().mean() for y in outputs)
        loss.backward(retain_graph=True)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return state_and_gradients(model)


def around(*layers):
    return nn.Sequential(nn.Conv1d(4, 4, 1), *layers, nn.Conv1d(4, 4, 1))


def checkpointed(**options):
    model = around(nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout())
    return train(model, (3, 4, 5), functools.partial(checkpointing.checkpoint, model, **options))


def selectively_checkpointed():
    model, x = around(nn.ReLU()), torch.randn(3, 4, 5)
    contexts = functools.partial(
        checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default]
    )
    checkpointing.checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum().backward()
    return state_and_gradients(model)


def hooked():
    model, seen = around(nn.Conv1d(4, 4, 1), nn.ReLU()), []
    model[1].register_full_backward_hook(lambda layer, inputs, outputs: seen.append((inputs, outputs)))
    return train(model, (3, 4, 5)), seen


def overwritten_but_not_needed():
    x = leaf(3)
    unused, y = x.exp(), x.sigmoid()
    unused.add_(1)
    gradient = torch.autograd.grad((y + (x + 1).mul_(2)).sum(), x)
    y.zero_()
    return gradient


def changed_and_restored():
    y = leaf(3).exp()
    y.data.neg_()
    y.data.neg_()
    y.sum().backward()
    return y


def odd_values():
    x = torch.tensor([float("nan"), -0.0, 1j], dtype=torch.complex128, requires_grad=True)
    loss = (x.conj() * x[:1].expand(3) * x[::2][1]).abs().sum() + x[:0].sin().real.sum()
    return torch.autograd.grad(loss, x)


def gradient_penalty():
    model, x = around(nn.BatchNorm1d(4), nn.Tanh()), torch.randn(3, 4, 5, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).square().sum() + model(2 * x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return state_and_gradients(model)


def transformed():
    x = leaf(2, 3)
    per_sample = torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
    return torch.autograd.grad(per_sample.exp().sum(), x)


def autocast():
    model = around(nn.BatchNorm1d(4), nn.ReLU(True))
    return train(model, (3, 4, 5), torch.autocast("cpu", torch.bfloat16)(model))


def compiled():
    model = around(nn.ReLU(True))
    return train(model, (3, 4, 5), torch.compile(model, backend="eager", fullgraph=True))


def compiled_with_autograd():
    model = around(nn.BatchNorm1d(4), nn.ReLU(True))
    torch.compiler.reset()
    return train(model, (3, 4, 5), torch.compile(model, backend="aot_eager"))


def compiled_transform():
    x = leaf(3)
    torch.compiler.reset()
    slope = torch.compile(torch.func.grad(lambda row: row.sin().sum()), backend="eager", fullgraph=True)(x)
    return torch.autograd.grad(slope.exp().sum(), x)


def gradients_overwritten_by_their_only_reader():
    x = leaf(3)
    y = x.sin()
    y.register_hook(lambda gradient: gradient.mul_(2))
    bias = leaf(1) * 1  # its gradient is summed, in new memory
    z = x.cos() * 1
    z.register_hook(lambda gradient: gradient.mul_(2))
    return torch.autograd.grad((y * y).sum() + (z + bias).square().sum(), x)


def hooks_that_survive_a_write():
    x, seen = leaf(2, 3), []
    y = x * 1
    y.register_hook(seen.append)
    y += 1
    view = y.t()
    view.register_hook(seen.append).remove()
    view *= 2
    return torch.autograd.grad(view.sin().sum(), x), seen


def hooked_view_written_after_backward():
    y = (leaf(2, 3) * 1).flatten()
    y.register_hook(torch.clone)
    y.sin().sum().backward()
    return y.clamp_(min=0)


def checkpoint_inside_compiled():
    x = leaf(50)
    torch.compiler.reset()
    block = functools.partial(nn.functional.dropout, p=0.5)
    y = torch.compile(lambda x: checkpointing.checkpoint(block, x, use_reentrant=False), backend="aot_eager")(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(slope * x, y)
    return []


@functools.cache
def compiled_once():
    return torch.compile(lambda x: x.sin().cos().exp(), backend="aot_eager")


def compiled_inside_checkpoint():
    x = leaf(8)
    return torch.autograd.grad(checkpointing.checkpoint(compiled_once(), x, use_reentrant=False).sum(), x)


def compiled_with_no_autograd_of_its_own():
    x = leaf(3)
    torch.compiler.reset()
    used, unused = torch.compile(lambda x: (x.sin(), x.sigmoid()), backend="eager")(x)
    unused.mul_(2)
    return torch.autograd.grad(used.sum(), x)


def batched_gradients():
    return torch.autograd.functional.jacobian(lambda x: x.sin().exp() + x, torch.randn(3), vectorize=True)


def built_under_inference_mode():
    with torch.inference_mode():
        frozen = nn.Conv1d(4, 4, 1)
    with torch.no_grad():
        scale = frozen.double()(torch.ones(1, 4, 1).double())
    return torch.autograd.grad((x := leaf(4, 1)).mul(scale).sum(), x)


def moved_by_swapping():
    model = around(nn.ReLU())
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().double()))
    return train(model, (3, 4, 5))


def sparse_embedding():
    table = nn.Embedding(9, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for _ in range(2):
        (table(torch.tensor([1, 2])) + table(torch.tensor([2, 5]))).square().sum().backward()
        optimizer.step()
    return table.weight


def inference():
    model = around(nn.BatchNorm1d(4), nn.ReLU(True))
    with torch.inference_mode():
        model(torch.randn(3, 4, 5))
    return train(model, (3, 4, 5))


PROGRAMS = {
    "resnet": lambda: train(pytest.importorskip("torchvision.models").resnet18(num_classes=2), (2, 3, 33, 33)),
    "batch_norm": lambda: train(around(nn.BatchNorm1d(4), nn.ReLU(True)), (3, 4, 5), fused=True),
    "instance_norm": lambda: train(around(nn.InstanceNorm1d(4, track_running_stats=True)), (3, 4, 5), foreach=True),
    "spectral_norm": lambda: train(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), (3, 4)),
    "rrelu": lambda: train(around(nn.RReLU(), nn.Conv1d(4, 4, 1), nn.RReLU(inplace=True)), (3, 4, 5)),
    "lstm": lambda: train(nn.LSTM(4, 4, 2, bidirectional=True), (5, 3, 4)),
    "gru": lambda: train(nn.GRU(4, 4), (5, 3, 4)),
    "attention": lambda: train(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), (5, 3, 4)),
    "checkpoint": lambda: checkpointed(use_reentrant=False),
    "reentrant_checkpoint": lambda: checkpointed(use_reentrant=True),
    **{
        program.__name__: program
        for program in (
            *(selectively_checkpointed, hooked, overwritten_but_not_needed, changed_and_restored, odd_values),
            *(gradient_penalty, transformed, autocast, compiled, inference),
            *(compiled_with_autograd, compiled_transform, gradients_overwritten_by_their_only_reader),
            *(hooks_that_survive_a_write, moved_by_swapping, sparse_embedding),
            *(hooked_view_written_after_backward, checkpoint_inside_compiled, compiled_inside_checkpoint),
            *(compiled_with_no_autograd_of_its_own, batched_gradients, built_under_inference_mode),
        )
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_false_alarm(name):
    expected = PROGRAMS[name]()
    torch.manual_seed(0)
    with safe_ops.explain(quiet=True) as report:
        actual = PROGRAMS[name]()
    assert not report, str(report)
    assert report.checked > 0
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["dynunet", "conditional_unet", "swin", "lora", "gpt2"])
def test_no_false_alarm_in_other_libraries(name):
    with safe_ops.explain(quiet=True) as report:
        model, x = model_and_input(name)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            measure.training_step(model, x)()
            optimizer.step()
    assert not report, str(report)
    assert report.checked > 0


@pytest.mark.parametrize("name", ["batch_norm", "checkpoint", "selectively_checkpointed", "transformed"])
def test_no_false_alarm_under_patch(name):
    with safe_ops.explain(quiet=True) as report, safe_ops.patch():
        PROGRAMS[name]()
    assert not report, str(report)
    assert report.checked > 0
