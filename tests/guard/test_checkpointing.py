"""Checkpoints and other saved-tensor hooks, inside a model and round it."""

import contextlib
import functools
import inspect
import logging

import pytest
import torch
from support import CONFLICT, held_bytes, native, node_names
from support.ways import Net, assert_agree, build, each_way, images, scope, step
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import safe_ops

pytestmark = pytest.mark.filterwarnings("error")


def selective(function, x, **options):
    keep_convolutions = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    return checkpoint(function, x, use_reentrant=False, context_fn=keep_convolutions, **options)


def on_cpu(function, x):
    with save_on_cpu():
        return function(x)


def offloaded(function, x):
    """Out of the allocator's sight, as save_on_cpu takes a GPU's tensors."""
    with saved_tensors_hooks(lambda t: t.detach().clone().numpy().copy(), torch.from_numpy):
        return function(x)


SAVERS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nonreentrant": functools.partial(checkpoint, use_reentrant=False),
    "nested": functools.partial(checkpoint, functools.partial(checkpoint, use_reentrant=False), use_reentrant=False),
    "selective": selective,
    "save_on_cpu": on_cpu,
    "offloaded": offloaded,
}


class Saving(Net):
    """Runs each block through a saver: the module itself, or a method that calls its parts."""

    def __init__(self, library, saver, place):
        super().__init__(library, depth=2)
        self.saver, self.place = SAVERS[saver], place

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if self.place == "round":
                x = block(x)
            else:
                x = self.saver(block if self.place == "block" else functools.partial(type(block).forward, block), x)
        return self.head(x).mean((2, 3))

    def run(self, x):
        return self.saver(self, x) if self.place == "round" else self(x)


@each_way
@pytest.mark.parametrize("place", ["block", "method", "round"])
@pytest.mark.parametrize("saver", SAVERS)
def test_gradients_and_statistics_are_stocks(way, place, saver):
    """The stem has a conflict, and our kernels run inside the saver wherever no dispatch mode keeps them out."""
    stock, model = (build(each, Saving, saver=saver, place=place) for each in ("stock", way))
    stock.stem.extend([torch.nn.Tanh(), torch.nn.ReLU()])
    model.stem.extend([torch.nn.Tanh(), (safe_ops.nn if way == "modules" else torch.nn).ReLU(inplace=place != "round")])
    counts, norm = [], model.blocks[0].norm
    norm.register_forward_pre_hook(lambda *_: counts.append(native.kernel_calls()))
    norm.register_forward_hook(lambda *_: counts.append(native.kernel_calls()))
    for training in (True, False):
        with scope(way):
            actual = step(model.train(training), images(), model.run)
        assert_agree(actual, step(stock.train(training), images(), stock.run))
    assert counts[1] - counts[0] == (saver != "selective")


@pytest.mark.filterwarnings("ignore::UserWarning")  # the profiler's
@each_way
@pytest.mark.parametrize("place", ["block", "round"])
@pytest.mark.parametrize("saver", [name for name in SAVERS if name != "save_on_cpu"])
def test_memory_is_still_saved(way, place, saver):
    x = images(4, 32).requires_grad_()
    stock, model = (build(each, Saving, saver=saver, place=place) for each in ("stock", way))
    plain, expected = held_bytes(lambda: build("stock", depth=2)(x)), held_bytes(lambda: stock.run(x))
    with scope(way):
        assert held_bytes(lambda: model.run(x)) <= expected < 0.8 * plain


@each_way
@pytest.mark.parametrize("saver", [name for name in SAVERS if name != "selective"])  # stock allows one backward there
def test_backward_twice_after_the_scope_has_ended(way, saver):
    results = []
    for each in ("stock", way):
        model = build(each, Saving, saver=saver, place="method")
        with scope(each):
            loss = model(images()).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_agree(results[1], results[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_sequential(reentrant):
    results = []
    for way in ("stock", "converted"):
        layers = build(way, depth=4).blocks
        call = functools.partial(checkpoint_sequential, layers, 2, use_reentrant=reentrant)
        results.append(step(layers, torch.cat([images(), images()[:, :1]], 1), call))
    assert_agree(results[1], results[0])


@pytest.mark.parametrize("saver", ["reentrant", "nonreentrant", "nested", "save_on_cpu"])
def test_a_conflict_inside_is_harmless(saver):
    class Gate(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x).mul_(2)

    model = safe_ops.convert(Gate(torch.nn.Sigmoid()))
    assert_agree(
        step(model, images(), lambda x: SAVERS[saver](model, x)), step(model, images(), lambda x: x.sigmoid() * 2)
    )


class Clipped(torch.nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.3, 0.3)
        return super().forward(x).tanh()


class Tied(torch.nn.Embedding):
    def __init__(self, *sizes):
        super().__init__(*sizes, max_norm=0.5)

    def forward(self, x):
        return ((x + super().forward(torch.arange(2))) @ self.weight).tanh()


class Noisy(torch.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("noise", torch.zeros(2, 3))

    def forward(self, x):
        return (super().forward(x) * self.noise.normal_()).tanh()


@pytest.mark.parametrize("way", ["converted", "patched"])
@pytest.mark.parametrize("kind", [Clipped, Tied, Noisy])
def test_a_forward_pass_may_write_to_its_own_state(kind, way):
    results = []
    for each in ("stock", way):
        torch.manual_seed(0)
        layer, x = kind(3, 3), torch.randn(2, 3, requires_grad=True)
        layer, h = safe_ops.convert(layer) if each == "converted" else layer, x
        with scope(each):
            for _ in range(2):
                h = checkpoint(layer, h, use_reentrant=False)
        results.append(torch.autograd.grad(h.sum(), (x, layer.weight)))
    torch.testing.assert_close(*results)


def test_a_replay_that_writes_to_an_activation_again_raises():
    h = images().requires_grad_() * 1
    with safe_ops.guard(), pytest.raises(RuntimeError, match=CONFLICT):
        checkpoint(lambda hidden: hidden.mul_(2).sin(), hidden=h, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("patched_in_backward", [False, True])
@pytest.mark.parametrize("place", ["block", "method", "round"])
@pytest.mark.parametrize("saver", ["nonreentrant", "nested"])
def test_a_converted_model_runs_our_kernels_under_a_checkpoint(saver, place, patched_in_backward):
    model, stock = (build(each, Saving, saver=saver, place=place) for each in ("converted", "stock"))
    losses = [each.run(images()).relu().square().sum() for each in (model, stock)]
    assert not any(name.startswith("NativeBatchNorm") for name in node_names(losses[0]))
    with scope("patched" if patched_in_backward else "stock"):
        assert_agree(
            *(torch.autograd.grad(loss, [*m.parameters()]) for loss, m in zip(losses, (model, stock), strict=True))
        )


def debugged(function, x):
    return checkpoint(function, x, use_reentrant=False, debug=True)


@pytest.mark.parametrize("way", ["converted", "patched"])
@pytest.mark.parametrize("outer", [selective, debugged])
@pytest.mark.parametrize("place", ["block", "method"])
def test_a_checkpoint_inside_one_that_has_a_dispatch_mode(way, outer, place, monkeypatch):
    monkeypatch.setattr(logging.getLogger("LoggingTensor"), "handlers", [])  # pytest's cannot format debug's records
    stock, model = (build(each, Saving, saver="nonreentrant", place=place) for each in ("stock", way))
    with scope(way):
        actual = step(model, images(), functools.partial(outer, model))
    assert_agree(actual, step(stock, images(), functools.partial(outer, stock)))


@pytest.mark.parametrize("way", ["converted", "patched"])
@pytest.mark.parametrize("counted", ["forward", "backward"])
@pytest.mark.parametrize("place", ["block", "round"])
def test_a_dispatch_mode_round_only_one_pass_of_a_checkpoint(way, counted, place):
    results = []
    for each in ("stock", way):
        model, counter = build(each, Saving, saver="nonreentrant", place=place), FlopCounterMode(display=False)
        with scope(each):
            with counter if counted == "forward" else contextlib.nullcontext():
                loss = model.run(images()).square().sum()
            with counter if counted == "backward" else contextlib.nullcontext():
                loss.backward()
        results.append((counter.get_total_flops(), [parameter.grad for parameter in model.parameters()]))
    assert_agree(results[1], results[0])


@pytest.mark.skipif("respect_saved_tensors_hooks" not in inspect.signature(checkpoint).parameters, reason="too old")
@each_way
@pytest.mark.parametrize(("respect", "hooked"), [(None, False), (True, False), (True, True), (False, True)])
@pytest.mark.parametrize("place", ["block", "round"])
def test_selective_checkpointing_respects_the_users_hooks_and_never_asks_about_ours(
    way, respect, hooked, place, monkeypatch
):
    monkeypatch.setitem(SAVERS, "selective", functools.partial(selective, respect_saved_tensors_hooks=respect))
    results = []
    for each in ("stock", way):
        model, shapes = build(each, Saving, saver="selective", place=place), []
        hooks = saved_tensors_hooks(lambda t, shapes=shapes: shapes.append(t.shape) or t.detach().clone(), lambda t: t)

        def saver(function, x, hooks=hooks):
            with hooks if hooked else contextlib.nullcontext():
                return SAVERS["selective"](function, x)

        model.saver = saver
        with scope(each):
            results.append((step(model, images(), model.run), [list(shape) for shape in shapes]))
    assert_agree(results[1], results[0])
