"""Writes to the views that stock forbids writing to. Each must give what the same program gives on ordinary tensors."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import growth, leaf, native, node_names
from support.sparing import Reverse
from torch.utils.checkpoint import checkpoint

import safe_ops

FORBIDDEN = "is a view and"


class Halved(torch.autograd.Function):
    """Returns a view of a tensor of its own, as quantized products do."""

    @staticmethod
    def forward(ctx, x, as_view):
        flat = x.flatten() / 2
        return flat.view(x.shape) if as_view else flat.view(x.shape).clone()

    @staticmethod
    def backward(ctx, dy):
        return dy * 0.7, None


def hooked(x, locked, seen):
    module = torch.nn.Softplus()
    module.register_full_backward_hook(lambda _, dx, dy: seen.append((dx, dy)))
    return module(x) if locked else module(x).clone()


# Each gives the view to write to, and others to use afterwards.
VIEWS = {
    "split": lambda x, locked, _: x.split([1, 3], 1)[::-1] if locked else (x[:, 1:], x[:, :1]),
    "chunk": lambda x, locked, _: x.chunk(2) if locked else (x[:2], x[2:]),
    "unbind": lambda x, locked, _: x.unbind(2) if locked else [x.select(2, i) for i in range(3)],
    "function": lambda x, locked, _: [Halved.apply(x, locked)],
    "hook": lambda x, locked, seen: [hooked(x, locked, seen)],
    "part_of_a_hooks": lambda x, locked, seen: [(y := hooked(x, locked, seen))[1:, :3], y, y.transpose(0, 1)],
    "chunk_of_a_functions": lambda x, locked, _: (
        y := Halved.apply(x, locked),
        y.chunk(2) if locked else (y[:2], y[2:]),
    )[1],
}
WRITES = {
    "add_": lambda y, w: y.add_(w * torch.ones_like(y)),
    "broadcast": lambda y, w: y.mul_(w),
    "relu_": lambda y, w: y.sub_(0.5).relu_(),
    "dropout": lambda y, w: F.dropout(y, 0.5, inplace=True),
    "elu_": lambda y, w: F.elu_(y),
    "assignment": lambda y, w: y.__setitem__((0, slice(2)), w),
    "masked_fill_": lambda y, w: y.masked_fill_(y > 0.4, 1),
    "index_put_": lambda y, w: y.__setitem__(torch.tensor([1]), w),
    "diagonal": lambda y, w: y.diagonal().add_(w),
    "reshape": lambda y, w: y.unsqueeze_(0).mul_(w),
    "twice": lambda y, w: y.tanh_().mul_(3),
}


def run(view, write, locked, call=lambda function, *inputs: function(*inputs)):
    torch.manual_seed(0)
    x, w, seen = leaf(4, 4, 3), leaf(1), []

    def program(x, w):
        base = x * 2
        views = VIEWS[view](base, locked, seen)
        WRITES[write](views[0], w)
        return sum((index + 1) * each.sin().sum() for index, each in enumerate([base, *views]))

    loss = call(program, x, w)
    return loss, torch.autograd.grad(loss, (x, w), allow_unused=True), seen


def oracle(view, write):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return run(view, write, locked=False)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", VIEWS)
def test_any_in_place_op_may_write(view, write):
    with pytest.raises(RuntimeError, match=FORBIDDEN):
        run(view, write, locked=True)
    expected = oracle(view, write)
    with safe_ops.patch():
        torch.testing.assert_close(run(view, write, locked=True), expected)


class Caller(torch.nn.Module):
    def forward(self, function, *inputs):
        return checkpoint(function, *inputs, use_reentrant=False)


@pytest.mark.parametrize("view", VIEWS)
def test_inside_a_checkpoint_of_a_converted_model(view):
    torch.testing.assert_close(run(view, "broadcast", True, safe_ops.convert(Caller())), oracle(view, "broadcast"))


@pytest.mark.parametrize("view", VIEWS)
def test_with_no_write_the_graph_is_stocks_and_nothing_is_copied(view):
    graphs = []
    for context in (contextlib.nullcontext, safe_ops.patch):
        with context(), growth(native.bytes_copied) as copied:
            graphs.append([node_names(each) for each in VIEWS[view](leaf(4, 4, 3) * 2, True, [])])
    assert graphs[0] == graphs[1] and copied() == 0


def test_a_function_whose_inputs_need_no_gradient():
    """As the frozen first layer under an adapter."""
    x, adapter = torch.ones(2, 2, dtype=torch.float64), leaf(2, 2)
    with safe_ops.patch():
        y = Halved.apply(x, True).mul_(4).add_(adapter)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), adapter)[0], 2 * (2 + adapter))


def test_a_view_of_an_input_carries_the_write_to_that_input():
    module, seen, x = torch.nn.Identity(), [], leaf(5)
    module.register_full_backward_hook(lambda _, dx, dy: seen.append(dy[0]))
    with safe_ops.patch():
        base = x * 1
        module(base).mul_(3)
        base.sum().backward()
    assert base.tolist() == (3 * x).tolist() and x.grad.tolist() == seen[0].tolist() == [3] * 5


@pytest.mark.parametrize(
    "make",
    [lambda x: x.chunk(2)[0], lambda x: x.unbind()[0], lambda x: torch.no_grad()(torch.Tensor.t)(x * 1).chunk(2)[0]],
    ids=["chunk_of_a_leaf", "row_of_a_leaf", "made_under_no_grad"],
)
def test_leaves_and_views_made_under_no_grad_keep_stocks_error(make):
    with safe_ops.patch():
        view = make(leaf(4, 2))
        before = view.detach().clone()
        with pytest.raises(RuntimeError, match=r"leaf Variable|is a view and|no_grad mode"):
            view.mul_(2)
    assert torch.equal(view.detach(), before)


def test_another_hooks_view_of_the_same_tensor_cannot_be_used_after_the_write():
    """Its history could no longer lead through its own hook."""
    modules = [torch.nn.Identity(), torch.nn.Identity()]
    for module in modules:
        module.register_full_backward_hook(lambda *_: None)
    with safe_ops.patch(), pytest.raises(RuntimeError, match=FORBIDDEN):
        base = leaf(4) * 1
        first, second = (module(base) for module in modules)
        first.mul_(2)
        second.sum()


@pytest.mark.parametrize("hooked", [0, 1], ids=["written", "sibling"])
def test_hooks_on_the_outputs_of_a_split_see_what_they_do_in_the_rewrite(hooked):
    x, results = leaf(6), []
    for in_place in (True, False):
        with safe_ops.patch():
            parts = (x * 1).chunk(2)
            parts[hooked].retain_grad()
            parts[hooked].register_hook(lambda dy: dy * 0.5)
            loss = parts[1].cos().sum() + F.relu(parts[0], in_place).sin().sum() + parts[1].square().sum()
        results.append((torch.autograd.grad(loss, x), parts[hooked].grad))
    assert results[0][1] is not None
    torch.testing.assert_close(*results)


def test_a_functions_backward_does_not_reach_other_uses_of_its_input():
    x = leaf(5)
    with safe_ops.patch():
        features = x.exp()
        before, reversed_ = features.sin().sum(), Reverse.apply(features)
        reversed_[1:].mul_(2)
        loss, after = before + reversed_.sum(), features.sum()
    expected = x.exp() * (x.exp().cos() - torch.tensor([1, 2, 2, 2, 2]))
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    with pytest.raises(RuntimeError, match="returned a view of this tensor"):
        after.backward()


def test_the_guard_alone_unlocks_nothing():
    with safe_ops.guard(), pytest.raises(RuntimeError, match=FORBIDDEN):
        (leaf(4) * 1).chunk(2)[0].mul_(2)


PARTS = {
    "unbind": (lambda t: t.unbind(1), lambda t: (t[:, 0], t[:, 1])),
    "chunk": (lambda t: t.chunk(2, 1), lambda t: (t[:, :1], t[:, 1:])),
    "views_of_a_split": (lambda t: [part.T for part in t.split([1, 1], 1)], lambda t: (t[:, :1].T, t[:, 1:].T)),
}
WRITES_TO_THE_BASE = {
    "elsewhere": lambda path, t, value: path.__setitem__((slice(None), t + 1), value),
    "everywhere": lambda path, t, value: path.add_(value[:, None]).relu_(),
    "no_grad": torch.no_grad()(lambda path, t, value: path[:, t + 1].copy_(value)),
    "detached": lambda path, t, value: torch.neg(value.detach(), out=path.detach()[:, t + 1]),
    "foreach": torch.no_grad()(lambda path, t, value: torch._foreach_copy_([path[:, t + 1]], [value])),
}


@pytest.mark.parametrize("write", WRITES_TO_THE_BASE)
@pytest.mark.parametrize("parts", PARTS)
def test_the_outputs_of_a_split_outlast_a_write_to_their_base_as_slices_do(parts, write):
    def gradient(take):
        torch.manual_seed(0)
        w, path, cost = leaf(2, 2), torch.zeros(3, 4, 2, dtype=torch.float64), 0
        path[:, 0] = leaf(3, 2) @ w
        for t in range(3):
            a, b = take(path[:, t])
            WRITES_TO_THE_BASE[write](path, t, torch.stack([(a + b).flatten(), (b - a).flatten()], 1) @ w)
            cost = cost + (a.sin() * b).sum()
        return torch.autograd.grad(cost + path.sum(), w)

    with pytest.raises(RuntimeError, match=FORBIDDEN):
        gradient(PARTS[parts][0])
    with safe_ops.patch():
        torch.testing.assert_close(*map(gradient, PARTS[parts]))


def test_a_write_to_the_base_does_not_part_an_output_of_a_split_from_its_hook():
    x, seen = leaf(4), []
    with safe_ops.patch():
        base = x * 1
        part = base.chunk(2)[0]
        part.register_hook(seen.append)
        loss = part.sum() + base.mul_(3).sum()
        with pytest.raises(RuntimeError, match=FORBIDDEN):
            part.sum()
    loss.backward()
    assert [each.tolist() for each in seen] == [[1, 1]] and x.grad.tolist() == [4, 4, 3, 3]


def test_a_write_to_the_base_of_a_split_harms_nobody_in_silence():
    x, module, kept = leaf(4), torch.nn.Identity(), []
    with safe_ops.patch(), pytest.raises(RuntimeError, match="autograd had not saved it"):
        base = x * 1
        part, other = base.chunk(2)[0], x[:2] * 1
        other.register_hook(lambda dy, old=part.detach(): dy * old)  # noqa: B008
        base += 1
        (part + other).sum().backward()
    module.register_forward_hook(lambda _, inputs, output: kept.append(output.detach()))
    with safe_ops.patch(), pytest.raises(RuntimeError, match=FORBIDDEN):
        base = module(x * 1)
        part = base.chunk(2)[0]
        base += 1
        part.sum()


def test_outputs_of_a_split_that_are_not_used_again_forbid_nothing():
    def gradient():
        torch.manual_seed(0)
        x = leaf(4)
        h, other = x * 1, x * 2
        other.register_hook(lambda dy: dy * h.detach())
        _parts = h.chunk(2)
        return torch.autograd.grad((h.relu_() + other).sum(), x)

    expected = gradient()
    with safe_ops.patch():
        torch.testing.assert_close(gradient(), expected)
