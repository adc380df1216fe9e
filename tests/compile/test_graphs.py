"""What a compiled graph keeps for backward, and what becomes of one that has a conflict."""

import copy
import inspect
import threading
import warnings

import pytest
import torch
from support import CONFLICT, held_bytes, leaf
from support.ways import assert_agree, step
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

import safe_ops

sees_our_forward = pytest.mark.skipif(torch.__version__ < "2.13", reason="this compiler traces the class's own forward")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def backend():
    """Inductor's partitioner and decompositions, without the time that its code takes to compile."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    def partition(joint, *args, **kwargs):
        remove_noop_ops(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=partition,
        decompositions=select_decomp_table(),
    )


class Stack(nn.Module):
    def __init__(self, kernel=3):
        super().__init__()
        norms = (nn.BatchNorm2d(8), nn.GroupNorm(2, 8)) * 2
        pairs = [(nn.Conv2d(8, 8, kernel, padding=kernel // 2, bias=False), norm) for norm in norms]
        self.layers = nn.Sequential(*(layer for pair in pairs for layer in (*pair, nn.ReLU(inplace=True))))

    def forward(self, x):
        return self.layers(x).sum()


def kept(call):
    """In tensors of the input's size."""
    x = leaf(4, 8, 16, 16)
    call(x).backward()
    return held_bytes(lambda: call(x)) / x.nbytes


@pytest.mark.parametrize("inlined", [False, pytest.param(True, marks=sees_our_forward)])
def test_the_saving_follows_recompute_and_leaves_other_models_alone(backend, inlined):
    """They share their class, and so the compiler's cache."""
    stock, x = Stack().double(), leaf(4, 8, 16, 16).detach()

    def compiled(model):
        return torch.compile((lambda x: model(x)) if inlined else model, backend=backend, fullgraph=True)

    models = {level: safe_ops.convert(copy.deepcopy(stock), recompute=level) for level in (True, False, "more")}
    for model in models.values():
        assert_agree(step(model, x, compiled(model)), step(copy.deepcopy(stock), x))
    sizes = {level: kept(compiled(model)) for level, model in models.items()}
    assert sizes[False] == kept(compiled(stock)) > 7
    assert sizes["more"] < 3.1 and 3.9 < sizes[True] < 4.1  # by default, the output of each convolution
    assert kept(compiled(safe_ops.convert(models["more"], recompute=False))) == sizes[False]
    assert (config.activation_memory_budget, config.aggressive_recomputation) == (1, False)


def test_by_default_only_thin_products_run_again(backend):
    """With a kernel of 3, a convolution sums over 72 terms, and all four outputs are kept."""
    stock, x = Stack(kernel=1).double(), leaf(4, 8, 16, 16).detach()
    model = safe_ops.convert(copy.deepcopy(stock))
    call = torch.compile(model, backend=backend, fullgraph=True)
    assert_agree(step(model, x, call), step(stock, x))
    assert 2.9 < kept(call) < 3.1


def test_a_batch_whose_size_varies_is_compiled_once(backend):
    stock = Stack(kernel=1).double()
    model = safe_ops.convert(copy.deepcopy(stock), recompute="more")
    call = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for batch, stance in ((4, "default"), (7, "fail_on_recompile")):
        x = leaf(batch, 8, 16, 16).detach()
        with torch.compiler.set_stance(stance):
            assert_agree(step(model, x, call), step(stock, x))


def test_the_users_own_budget_stands(backend):
    with config.patch(activation_memory_budget=0.0):
        assert kept(torch.compile(safe_ops.convert(Stack().double()), backend=backend)) < 0.1


def test_patch_alone_leaves_the_partitioner_as_it_is(backend):
    with safe_ops.patch(recompute=False):
        expected = kept(torch.compile(Stack().double(), backend=backend))
    torch.compiler.reset()
    with safe_ops.patch():
        assert kept(torch.compile(Stack().double(), backend=backend)) == expected > 7


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, x):
        return x * self.noise(x.detach()) * 2


@torch.library.custom_op("safe_ops_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


jitter.register_fake(torch.empty_like)

NOISES = {
    "dropout": lambda x: nn.functional.dropout(torch.ones_like(x)),
    "drop_path": lambda x: x.new_empty(len(x), 1).bernoulli_(0.5),
    "randn": lambda x: torch.randn(x.shape),
    "rand_like": lambda x: torch.rand_like(x) @ torch.ones(32, 32),
    "custom": jitter,
}


@pytest.mark.parametrize("level", [True, "more"])
@pytest.mark.parametrize(("noise", "inductor"), [*((name, False) for name in NOISES), ("dropout", True)])
def test_backward_never_draws_again(backend, noise, inductor, level):
    x = torch.ones(256, 32, requires_grad=True)
    model = safe_ops.convert(Noisy(NOISES[noise]), recompute=level)
    y = torch.compile(model, backend="inductor" if inductor else backend, fullgraph=True)(x)
    assert y.grad_fn.name() == "CompiledFunctionBackward" and y.std() > 0
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(32))

    def forward(self, x):
        y = x * (self.average[None].expand_as(x) * 3).sin().repeat(1, 1)
        self.average.add_(x.detach().mean(0))
        return y


@pytest.mark.parametrize("level", [True, "more"])
def test_backward_never_reads_a_buffer_that_forward_has_updated(backend, level):
    x = torch.ones(256, 32, requires_grad=True)
    call = torch.compile(safe_ops.convert(Averaging(), recompute=level), backend=backend, fullgraph=True)
    y = call(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def product(x, y):
    return (x @ y.flatten(0, -2).T).sin().sum()


def convolved(x, first, second):
    return nn.functional.conv1d(nn.functional.conv1d(x, first).sin(), second).sin().sum()


# Each takes `x`, which needs a gradient, and `held`. Stock's backward does not read `held[32:]`, and ours could.
REREADS = {
    "cat": lambda x, held: product(x, torch.cat([x.detach(), held])),
    "bias": lambda x, held: product(x, x.sin()[:, None] + held[32:]),
    "other part": lambda x, held: product(x, held[:32]) + product(x, torch.cat([x.detach(), held[32:]])),
    "strided": lambda x, held: product(x, torch.cat([x.detach(), held[32:].as_strided((30, 8), (7, 1), 260)])),
    "first weight": lambda x, held: convolved(torch.ones(4, 8, 99).double(), held[..., None], x.T[..., None]),
}

WRITES = {
    "data": lambda held: held.data,
    "numpy": lambda held: torch.from_numpy(held.detach().numpy()),
    "dlpack": lambda held: torch.from_dlpack(held.detach()),
    "ordinary": lambda held: held.detach(),
}


class Rereading(nn.Module):
    def __init__(self, compute, held, kind):
        super().__init__()
        self.compute = compute
        kinds = {"buffer": nn.Buffer, "parameter": nn.Parameter, "attribute": lambda held: held}
        self.held = kinds[kind](held) if kind in kinds else None

    def forward(self, x, held):
        return self.compute(x, held if self.held is None else self.held)


@pytest.mark.parametrize(
    ("name", "kind", "inductor"),
    [
        *((name, "buffer", False) for name in REREADS),
        *(("bias", kind, False) for kind in ("parameter", "attribute", "input")),
        ("cat", "buffer", True),
    ],
)
def test_a_later_write_harms_nothing_that_stock_does_not_read(backend, name, kind, inductor):
    x, held = leaf(64, 8), torch.randn(64, 8, dtype=torch.float64)
    model = Rereading(REREADS[name], held, kind)
    held, backend = held if model.held is None else model.held, "inductor" if inductor else backend

    def outcome(call, write):
        target = WRITES[write](held)[32:]
        expected, loss = torch.autograd.grad(REREADS[name](x, held), x), call(x, held)
        target.copy_(torch.randn_like(target))
        try:
            return torch.allclose(*torch.autograd.grad(loss, x), *expected)
        except RuntimeError as error:
            return CONFLICT in str(error) and "raises"

    def outcomes():
        call = torch.compile(lambda *inputs: model(*inputs), backend=backend, fullgraph=True)  # it opens no guard
        return [outcome(call, write) for write in WRITES]

    stock = outcomes()
    assert stock[:3] == [True] * 3
    safe_ops.convert(model)
    assert outcomes() in (stock, [True] * 4)


@sees_our_forward
def test_a_result_may_be_written_and_is_still_a_view(backend):
    class Returning(nn.Module):
        def forward(self, x, held):
            total, part = x.detach().cumsum(0), held[8:]
            return product(x, torch.cat([total, total * 2, part, part * 2])), total, part

    x, held, model = leaf(64, 8), torch.randn(64, 8, dtype=torch.float64), safe_ops.convert(Returning())
    expected = torch.autograd.grad(Returning()(x, held)[0], x)
    loss, total, part = torch.compile(lambda *inputs: model(*inputs), backend=backend, fullgraph=True)(x, held)
    total.zero_(), part.zero_()
    assert held[8:].abs().sum() == 0 < held[:8].abs().min()
    assert_agree(torch.autograd.grad(loss, x), expected)


def test_a_copy_is_made_only_where_it_is_smaller_than_what_it_replaces(backend):
    def kept_by(compute):
        torch.compiler.reset()
        model = safe_ops.convert(Rereading(compute, torch.randn(4096, 16, dtype=torch.float64), "buffer"))
        call = torch.compile(model, backend=backend, fullgraph=True)
        return kept(lambda x: call(x, None))

    weight = leaf(16, 16)
    assert kept_by(lambda x, held: ((x + held[0]) @ weight + (x - held[1]) @ weight).sum()) < 1.1  # stock keeps 2
    assert kept_by(lambda x, held: (held[x.detach().argmax(-1)] @ weight).sum()) < 1.1  # the buffer would be 8


def test_the_cache_on_disk_keeps_the_levels_apart():
    class Wave(nn.Module):
        def forward(self, x):
            return (torch.cat([x, x + 1]).sin() @ torch.ones(16, 1, dtype=x.dtype)).sum() * torch.cat(
                [x, x]
            ).exp().sum()

    def kept_by(model):
        torch.compiler.reset()
        return kept(torch.compile(model))

    stock = kept_by(Wave())
    assert kept_by(safe_ops.convert(Wave())) < stock - 1
    assert kept_by(Wave()) == stock


class Decode(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        harmless = self.first(x).add_(1)
        y = torch.nn.functional.dropout(harmless).sigmoid()
        y[0] *= 2  # the conflict
        return self.last(y).mul_(3)


def conflicting_line():
    lines, first = inspect.getsourcelines(Decode)
    return first + next(index for index, line in enumerate(lines) if "# the conflict" in line)


WAYS = ["converted", "patched", "guarded", pytest.param("inlined", marks=sees_our_forward)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["aot_eager", "inductor"])
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_with_a_conflict_runs_uncompiled_after_one_warning(way, name, dynamic):
    stock = Decode().double()
    model, x = copy.deepcopy(stock), leaf(4, 3).detach()
    if way in ("converted", "inlined"):
        safe_ops.convert(model)
    call = torch.compile((lambda x: model(x)) if way == "inlined" else model, backend=name, dynamic=dynamic)
    scope = {"patched": safe_ops.patch, "guarded": safe_ops.guard}.get(way, torch.enable_grad)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        for seed in range(2):
            with scope():
                torch.manual_seed(seed)
                actual = step(model, x, call)
            with safe_ops.guard():
                torch.manual_seed(seed)
                assert_agree(actual, step(stock, x))
    (warning,) = caught
    assert f"{__file__}:{conflicting_line()} " in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, conflicting_line())


def test_only_the_graph_with_the_conflict_is_left_uncompiled(backend):
    def call(x):
        y = x.exp().add_(1)
        torch._dynamo.graph_break()
        return y.sin()

    x = leaf(3)
    with safe_ops.patch(), pytest.warns(UserWarning, match="runs uncompiled"):
        y = torch.compile(call, backend=backend)(x)
    assert y.grad_fn.name() == "CompiledFunctionBackward"
    assert_agree(torch.autograd.grad(y.sum(), x), torch.autograd.grad((x.exp() + 1).sin().sum(), x))


def test_the_search_for_the_write_leaves_autocast_as_it_was():
    layer = nn.Linear(3, 3)

    def call(x):
        with torch.autocast("cpu"):
            return layer(x).sigmoid().mul_(2)

    with safe_ops.guard(), pytest.warns(UserWarning, match="runs uncompiled"):
        call, x = torch.compile(call, backend="aot_eager"), torch.ones(2, 3)
        before = call(x)
    with torch.no_grad():
        layer.weight += 1
    assert (call(x) > before).all()  # an autocast that was left open would still hold the old weight's cast


def test_an_uncompiled_graph_follows_the_scope_of_each_call():
    layer, x = nn.Linear(3, 3), torch.ones(2, 3, requires_grad=True)
    call = torch.compile(lambda x: layer(x).exp().add_(1).sum(), backend="aot_eager")
    with safe_ops.guard(parameters="allow"), pytest.warns(UserWarning, match="runs uncompiled"):
        call(x)
    with safe_ops.guard(parameters="raise"), pytest.raises(RuntimeError, match="parameter"):
        loss = call(x)
        with torch.no_grad():
            layer.weight += 1
        loss.backward()


def test_a_converted_model_runs_while_another_thread_compiles():
    model, results = safe_ops.convert(Stack()), []

    def waiting(graph, inputs):
        thread = threading.Thread(target=lambda: results.append(model(torch.ones(2, 8, 3, 3))))
        thread.start()
        thread.join()
        return graph

    torch.compile(lambda x: x + 1, backend=waiting)(torch.ones(1))
    assert results[0].requires_grad


def test_a_stock_model_still_raises():
    with pytest.warns(UserWarning, match="runs uncompiled"):
        torch.compile(safe_ops.convert(Decode()), backend="aot_eager")(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match=CONFLICT):
        torch.compile(Decode(), backend="aot_eager")(torch.ones(2, 3))


def test_other_failures_and_warnings_of_the_back_end_pass_through():
    def failing(graph, inputs):
        warnings.warn("about to fail", FutureWarning, stacklevel=1)
        raise ValueError("no such device")

    with pytest.warns(FutureWarning, match="about to fail"), pytest.raises(RuntimeError, match="no such device"):
        torch.compile(safe_ops.convert(Stack()), backend=failing)(torch.ones(2, 8, 3, 3))


def test_a_converted_model_is_compiled_once():
    counter, model = CompileCounterWithBackend("aot_eager"), safe_ops.convert(Stack())
    call = torch.compile(model, backend=counter)
    for _ in range(3):
        call(torch.ones(2, 8, 3, 3)).backward()
    assert counter.frame_count == 1
