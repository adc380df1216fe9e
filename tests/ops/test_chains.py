"""BatchNorm, an add and an activation share one backward kernel, but only where nothing can tell."""

import contextlib

import pytest
import torch
from support import ACTIVATIONS, growth, leaf, module_of, native
from torch import nn

import safe_ops

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Block(nn.Module):
    def __init__(self, activation, form):
        super().__init__()
        self.form = form
        self.layers = nn.Sequential(nn.BatchNorm1d(3), module_of(nn, activation, inplace=form != "out_of_place"))

    def forward(self, x, skip):
        if self.form == "fused":
            return self.layers(x)
        y = self.layers[0](x)
        return self.layers[1](y.add_(skip) if self.form == "residual" else y)


def nodes_of(y, form):
    nodes = [y.grad_fn]
    for _ in range(2 if form == "residual" else 1):
        nodes.append(nodes[-1].next_functions[0][0])
    return nodes


def run(activation, form, converted, act):
    torch.manual_seed(0)
    model, x, skip = Block(activation, form).double(), leaf(7, 3), leaf(7, 3)
    y = (safe_ops.convert(model) if converted else model)(x * 3, skip)
    seen = act(y, skip)
    with growth(native.kernel_calls) as calls:
        y.sin().sum().backward()
    return (seen, x.grad, skip.grad, [p.grad for p in model.parameters()]), calls()


each_form = pytest.mark.parametrize("form", ["fused", "in_place", "out_of_place", "residual"])


@each_form
def test_one_kernel_serves_the_chain(form):
    (actual, kernels), (expected, _) = (run("relu", form, converted, lambda *_: None) for converted in (True, False))
    torch.testing.assert_close(actual, expected)
    assert kernels == 1


@each_form
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("depth", [0, 1, -1])
@pytest.mark.parametrize("kind", ["register_hook", "register_prehook"])
def test_a_hook_put_on_any_node_afterwards_sees_and_changes_what_it_does_on_stock(kind, depth, activation, form):
    def hook_up(y, _):
        seen = []

        def hook(*gradients):
            seen.append([[None if g is None else g.clone() for g in each] for each in gradients])
            return tuple(None if g is None else g.clamp(min=0) for g in gradients[0])

        getattr(nodes_of(y, form)[depth], kind)(hook)
        return seen

    (actual, kernels), (expected, _) = (run(activation, form, converted, hook_up) for converted in (True, False))
    torch.testing.assert_close(actual, expected)
    assert kernels > 0


@each_form
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_the_gradient_in_between_can_be_asked_for(activation, form):
    def between(y, _):
        edges = [torch.autograd.graph.GradientEdge(node, 0) for node in nodes_of(y, form)[1:]]
        return torch.autograd.grad(y.square().sum(), edges, retain_graph=True)

    torch.testing.assert_close(*(run(activation, form, converted, between)[0] for converted in (True, False)))


@pytest.mark.parametrize("activated", [False, True])
def test_a_partial_backward_does_not_free_the_batch_norm(activated):
    results = []
    for context in (safe_ops.patch, contextlib.nullcontext):
        torch.manual_seed(0)
        x, delta = leaf(4, 3), leaf(4, 3)
        with context():
            out = nn.BatchNorm1d(3).double()(x).add_(delta)
            edge = torch.autograd.graph.get_gradient_edge(out)
            first = torch.autograd.grad((out.relu_() if activated else out).square().sum(), delta)
        results.append((first, torch.autograd.grad(edge, x, x.detach().sin())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("way", ["converted", "patched"])
def test_guided_backpropagation_by_a_legacy_hook(way):
    results = []
    for ours in (True, False):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True)).double(), leaf(2, 3, 4, 4)
        model[2].register_backward_hook(lambda _, inputs, outputs: tuple(g.clamp(min=0) for g in inputs))
        with safe_ops.patch() if ours and way == "patched" else contextlib.nullcontext():
            y = (safe_ops.convert(model) if ours and way == "converted" else model)(x)
        assert y.grad_fn.name().startswith("Safe") == ours
        results.append(torch.autograd.grad(y.sin().sum(), x))
    torch.testing.assert_close(*results)
