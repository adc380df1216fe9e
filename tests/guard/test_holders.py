"""Code that holds a tensor without saving it. After a write that stock refuses, it is right or there is an error."""

import contextlib
import copy
import dataclasses
import gc
import pickle

import pytest
import torch
from support import CONFLICT, assert_same, growth, leaf, native
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import safe_ops

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

DETACHED = {
    "detach": torch.Tensor.detach,
    "data": lambda t: t.data,
    "parameter": lambda t: nn.Parameter(t.detach()),
    "part": lambda t: t.detach()[1:, ::2],
}
ATTACHED = {
    "itself": lambda t: t,
    "view": lambda t: t[1:],
    "in_a_tuple": lambda t: (t,),
    "numpy": lambda t: t.detach().numpy(),
    "dlpack": lambda t: torch.from_dlpack(t.detach()),
}
WRITES = {
    "add_": lambda t: t.add_(t.new_ones(t.shape)),
    "relu_": lambda t: t.sub_(0.5).relu_(),
    "assignment": lambda t: t.__setitem__((1, 0), 7),
    "index_put_": lambda t: t.__setitem__(torch.tensor([1]), 7),
    "no_grad": torch.no_grad()(lambda t: t.zero_()),
    "out": lambda t: torch.neg(t.data, out=t.detach()),
}


def hook_and_write(module, keep, write, which="input"):
    """What the hook has kept, what that was at the time, and a loss."""
    x, kept = leaf(3, 4) * 1, []

    def hook(_, inputs, output):
        tensor = inputs[0] if which == "input" else output
        kept.extend([keep(tensor), keep(tensor.detach().clone())])

    module.register_forward_hook(hook)
    y = module(x)
    write(x if which == "input" else y)
    return *kept, x.sum() + y.sum()


# In each, stock saves the tensor. We keep a watch, a mask or a recipe.
REFUSED = {
    "linear_input": (lambda: nn.Linear(4, 4).double(), "input"),
    "tanh_output": (nn.Tanh, "output"),
    "relu_output": (nn.ReLU, "output"),
    "leaky_relu_input": (nn.LeakyReLU, "input"),
    "batch_norm_input": (lambda: nn.BatchNorm1d(4).double(), "input"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("keep", DETACHED)
@pytest.mark.parametrize("case", REFUSED)
def test_a_detached_tensor_that_a_hook_kept_keeps_its_values(case, keep, write):
    make, which = REFUSED[case]
    with pytest.raises(RuntimeError, match=CONFLICT):
        hook_and_write(make(), DETACHED[keep], WRITES[write], which)[2].backward()
    with safe_ops.patch():
        kept, expected, loss = hook_and_write(make(), DETACHED[keep], WRITES[write], which)
    loss.backward()
    assert_same(kept, expected)


@pytest.mark.parametrize("keep", ATTACHED)
@pytest.mark.parametrize("case", REFUSED)
def test_stocks_error_stands_where_a_hook_kept_the_tensor_itself(case, keep):
    make, which = REFUSED[case]
    with safe_ops.patch():
        *_kept, loss = hook_and_write(make(), ATTACHED[keep], WRITES["add_"], which)
    with pytest.raises(RuntimeError, match=f"{CONFLICT}.*a forward hook has kept"):
        loss.backward()


def test_a_write_that_is_not_seen_coming_is_loud():
    with safe_ops.guard():
        *_kept, loss = hook_and_write(nn.Tanh(), DETACHED["detach"], torch.inference_mode()(torch.zero_), "output")
    with pytest.raises(RuntimeError, match="a forward hook has kept"):
        loss.backward()


@pytest.mark.parametrize("keep", [*DETACHED.values(), ATTACHED["itself"]])
def test_a_write_that_stock_allows_reaches_the_hooks_tensor_as_on_stock(keep):
    results = []
    for context in (contextlib.nullcontext, safe_ops.patch):
        torch.manual_seed(0)
        with context():
            kept, before, loss = hook_and_write(nn.BatchNorm1d(4).double(), keep, torch.relu_, "output")
        loss.backward()
        assert not torch.allclose(kept, before)
        results.append(kept)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, inputs, output: None,
        lambda _, inputs, output: output,
        lambda _, inputs, output: output[:, :3],
        lambda _, inputs, output: output.detach().mean().item() and None,
        lambda module, inputs, output: setattr(module, "penalty", output.square().mean()),
        lambda _, inputs, output: (cycle := [output]).append(cycle),
    ],
    ids=["nothing", "returned", "returned_view", "statistic", "saved", "garbage"],
)
def test_a_hook_that_keeps_nothing_forbids_nothing(hook):
    x, module = leaf(3, 4), nn.Tanh()
    module.register_forward_hook(hook)
    with safe_ops.patch():
        y = module(x).mul_(2)
    expected = torch.autograd.grad(2 * x.tanh()[:, : y.shape[1]].sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
    assert gc.isenabled() and next(iter(module._forward_hooks.values())) is hook


def test_a_hook_that_keeps_and_returns_its_output_is_noticed():
    module, kept = nn.Tanh(), []
    module.register_forward_hook(lambda _, inputs, output: kept.append(output) or output)
    with safe_ops.patch(), pytest.raises(RuntimeError, match="a forward hook has kept"):
        module(leaf(3)).mul_(2).sum().backward()


@pytest.mark.parametrize("place", ["pre", "global", "kwargs"])
def test_every_kind_of_forward_hook(place):
    module, kept, x = nn.Linear(4, 4).double(), [], leaf(3, 4) * 1
    register = {
        "pre": module.register_forward_pre_hook,
        "global": nn.modules.module.register_module_forward_hook,
        "kwargs": lambda hook: module.register_forward_hook(hook, with_kwargs=True),
    }[place]
    expected = x.detach().clone()
    with (
        register(lambda _, args, *rest: kept.append((args[0] if args else rest[0]["input"]).detach())),
        safe_ops.patch(),
    ):
        x += module(input=x) if place == "kwargs" else module(x)
    assert_same(kept[0], expected)


@pytest.mark.parametrize("library", [nn, safe_ops.nn], ids=["patched", "ours"])
@pytest.mark.parametrize("refused", [False, True])
def test_a_forward_hook_on_an_in_place_module_sees_its_input_as_the_rewrite_would(library, refused):
    module, seen, x = library.ReLU(inplace=True), [], leaf(20)
    module.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].detach().clone()))
    if refused:
        module.register_full_backward_hook(lambda *_: None)
    with safe_ops.patch() if library is nn else contextlib.nullcontext():
        module(x * 1).sum().backward()
    assert_same(seen[0], x.detach() if refused else x.detach().relu())


def test_a_locked_view_is_not_written_while_a_hook_holds_its_base():
    module, kept = nn.Linear(4, 4), []
    module.register_forward_hook(lambda _, inputs, output: kept.extend([output, output.clone()]))
    module.register_full_backward_hook(lambda *_: None)
    with safe_ops.patch(), pytest.raises(RuntimeError, match="a forward hook has kept"):
        module(torch.randn(3, 4)).relu_()
    assert_same(*kept)


def test_hooks_cost_no_copy_without_a_conflict():
    model, kept = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 4)), []
    for module in model:
        module.register_forward_hook(lambda _, inputs, output: kept.extend([inputs[0].detach(), output]))
    with growth(native.bytes_copied) as copied:
        safe_ops.convert(model)(torch.randn(5, 4)).sum().backward()
    assert copied() == 0


def test_a_hook_that_replaces_its_own_earlier_alias():
    module, x = nn.Linear(4, 4).double(), leaf(3, 4) * 1
    module.register_forward_hook(lambda module, inputs, _: setattr(module, "kept", inputs[0].detach()))
    expected = x.detach().clone()
    with safe_ops.patch():
        x += module(x) + module(x)
    assert_same(module.kept, expected)


def test_a_hook_inside_a_reentrant_checkpoint():
    module, x, kept = nn.Tanh(), leaf(3) * 1, []
    module.register_forward_hook(lambda _, inputs, output: kept.append(inputs[0].detach()))
    expected = x.detach().clone()
    with safe_ops.patch():
        x += checkpoint(module, x, use_reentrant=True)
    assert_same(kept[0], expected)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor


def test_an_output_inside_a_dataclass():
    module, x, kept = nn.Module(), leaf(3), []
    module.forward = lambda x: Output(x.tanh())
    module.register_forward_hook(lambda _, inputs, output: kept.append(output.hidden.detach()))
    with safe_ops.patch():
        module(x).hidden.mul_(2)
    assert_same(kept[0], x.detach().tanh())


def test_a_hook_that_overwrites_what_it_has_just_kept_is_loud():
    module, kept = nn.Tanh(), []
    module.register_forward_hook(lambda _, inputs, output: kept.append(output.detach()) or output.mul_(2))
    with safe_ops.patch(), pytest.raises(RuntimeError, match="a forward hook has kept"):
        module(leaf(3)).sum().backward()


def test_torchs_own_hooks_are_recognised_during_a_call():
    module, seen = prune.identity(nn.Linear(3, 3), "weight"), []

    def hook(module, inputs, output):
        seen.extend([prune.is_pruned(module), hook in module._forward_hooks.values()])
        prune.remove(module, "weight")

    module.register_forward_hook(hook)
    with safe_ops.guard():
        module(torch.randn(2, 3))
    assert seen == [True, True] and not module._forward_pre_hooks


def copy_self(module, inputs):
    module.copies += [pickle.dumps(module._forward_pre_hooks), copy.deepcopy(module._forward_pre_hooks)]


def test_a_copy_made_during_a_call_has_the_users_hooks():
    module = nn.Tanh()
    module.copies = []
    module.register_forward_pre_hook(copy_self)
    with safe_ops.guard():
        module(leaf(3))
    assert b"safe_ops" not in module.copies[0] and list(module.copies[1].values()) == [copy_self]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = {"x": x}
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return dy * 3 * torch.stack([ctx.kept["x"]]).sum(0) ** 2


def with_tensor_hook(h):
    z, kept = h * 2, h.detach()
    z.register_hook(lambda dy: dy * kept)
    return z


READERS = {
    "ctx": Cube.apply,
    "keyword": lambda h: checkpoint(lambda hidden: (hidden + 1).sin(), hidden=h, use_reentrant=False),
    "closure": lambda h: checkpoint(lambda t: (t + h).sin(), leaf(4), use_reentrant=False),
    "reentrant": lambda h: checkpoint(lambda t: (t + h.detach()).sin(), leaf(4), use_reentrant=True),
    "tensor_hook": with_tensor_hook,
}
PRODUCERS = {"watch": torch.tanh, "mask": torch.relu, "locked": lambda x: torch.cat([x, x]).chunk(2)[0]}


@pytest.mark.parametrize("write", ["add_", "no_grad"])
@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("reader", READERS)
def test_reading_an_overwritten_tensor_in_backward_is_loud(reader, producer, write):
    with safe_ops.patch(), pytest.raises(RuntimeError, match=r"autograd had not saved it|is a view and"):
        h = PRODUCERS[producer](leaf(4))
        z = READERS[reader](h)
        WRITES[write](h)
        (z + h).sum().backward()


@pytest.mark.parametrize("passes", ["one", "saver_first", "reader_first"])
@pytest.mark.parametrize("reader", READERS)
def test_a_late_read_is_loud_when_the_saver_is_newer_than_the_reader(reader, passes):
    with safe_ops.patch(), pytest.raises(RuntimeError, match="autograd had not saved it"):
        h = leaf(4) + 1
        read, saved = READERS[reader](h).sum(), h.sin().sum()
        h += 1
        for loss in {"one": [read + saved], "saver_first": [saved, read], "reader_first": [read, saved]}[passes]:
            loss.backward()


@pytest.mark.parametrize("reader", READERS)
def test_a_saver_that_backward_never_reaches_makes_no_error(reader):
    results = []
    for context in (safe_ops.patch, contextlib.nullcontext):
        torch.manual_seed(0)
        x = leaf(4)
        with context():
            h = x + 1
            z, _logged = READERS[reader](h), h.norm()
            h += 1
            z.sum().backward()
        results.append(x.grad)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reader", READERS)
def test_those_who_read_only_after_the_write_are_left_alone(reader):
    results = []
    for in_place in (True, False):
        torch.manual_seed(0)
        x = leaf(4)
        with safe_ops.patch():
            h = x.tanh().mul_(2) if in_place else x.tanh() * 2
            (READERS[reader](h) + h).sum().backward()
        results.append(x.grad)
    torch.testing.assert_close(*results)


def test_a_function_may_keep_what_it_has_overwritten_itself():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.result = x.detach()
            return x

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.result

    x = leaf(4)
    with safe_ops.guard():
        y = Exp.apply(x.tanh())
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, x.tanh().exp())))


class Inner(torch.autograd.Function):
    """Differentiates a graph of its own, and returns the saved leaf's gradient."""

    @staticmethod
    def forward(ctx, x, weight):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            y = x.sin()
        ctx.save_for_backward(x, None, y, weight)
        return y.detach()

    @staticmethod
    def backward(ctx, dy):
        x, _, y, weight = ctx.saved_tensors
        y.backward(dy)
        weight.main_grad += 1
        return x.grad, None


def test_a_function_gets_back_the_objects_that_it_saved():
    x, weight = leaf(3), nn.Parameter(torch.ones(1))
    weight.main_grad = 0
    with safe_ops.guard():
        y = Inner.apply(x, weight)
    assert y.grad_fn.saved_tensors[3] is weight
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())
    assert weight.main_grad == 1


class ExpInPlace(torch.autograd.Function):
    """Works in its input's memory, and returns that as the gradient, as fused losses do."""

    @staticmethod
    def forward(ctx, x, form):
        ctx.form, ctx.result = form, x.exp_()
        ctx.save_for_backward(x)
        return x.sum()

    @staticmethod
    def backward(ctx, dy):
        return GRADIENTS[ctx.form](ctx, dy), None


GRADIENTS = {
    "written": lambda ctx, dy: ctx.saved_tensors[0].mul_(dy),
    "as_it_is": lambda ctx, dy: ctx.saved_tensors[0],
    "view": lambda ctx, dy: ctx.saved_tensors[0][None][0],
    "attribute": lambda ctx, dy: ctx.result,
}


def with_hook_on_its_gradient(h):
    z = h * 2
    z.register_hook(lambda dy: dy * 3)
    return z


@pytest.mark.parametrize("beside", [True, False], ids=["accumulated", "alone"])
@pytest.mark.parametrize("producer", [lambda x: x * 2, Cube.apply, with_hook_on_its_gradient])
@pytest.mark.parametrize("form", GRADIENTS)
def test_a_function_may_return_what_it_has_overwritten_as_a_gradient(form, producer, beside):
    def gradient(exp):
        torch.manual_seed(0)
        x = leaf(4)
        h = producer(x)
        other = h.sin().sum() if beside else (h.detach() * x).sum()
        return torch.autograd.grad(other + exp(h), x)

    expected = gradient(lambda h: h.exp().sum())
    with safe_ops.patch():
        torch.testing.assert_close(gradient(lambda h: ExpInPlace.apply(h, form)), expected)


@pytest.mark.parametrize("reader", READERS)
def test_a_late_read_is_loud_though_that_memory_has_become_a_gradient(reader):
    with safe_ops.patch(), pytest.raises(RuntimeError, match="autograd had not saved it"):
        h = leaf(4) + 1
        (READERS[reader](h).sum() + h.sin().sum() + ExpInPlace.apply(h, "written")).backward()


@pytest.mark.parametrize("collects", ["never", "before", "after", "often"])
def test_hooks_run_with_the_collector_on_and_may_set_it_off(collects):
    module, kept, thresholds = nn.Tanh(), [], gc.get_threshold()

    def hook(_, inputs, output):
        assert gc.isenabled()
        if collects == "before":
            gc.collect(0)
        kept.append(output.detach())
        if collects == "after":
            gc.collect(0)

    module.register_forward_hook(hook)
    x, callbacks = leaf(3), list(gc.callbacks)
    with safe_ops.patch():
        gc.set_threshold(1 if collects == "often" else thresholds[0], 1 << 20)
        try:
            y = module(x)
        finally:
            gc.set_threshold(*thresholds)
        y.mul_(2).sum().backward()
    assert_same(kept, [x.detach().tanh()])
    assert gc.callbacks == callbacks


def test_a_workspace_that_a_function_returns_does_not_become_a_parameters_grad():
    workspace = torch.zeros(3)

    class InWorkspace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return workspace.copy_(dy)

    weight = torch.ones(3, requires_grad=True)
    with safe_ops.guard():
        _never_differentiated = weight * workspace
        for scale in (1, 10):
            (InWorkspace.apply(weight) * scale).sum().backward()
    assert weight.grad.tolist() == [11] * 3
