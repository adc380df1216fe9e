"""torch.compile, and the ops in torch.ops.safe_ops."""

import copy

import pytest
import torch
from support import CONFLICT, leaf
from support.ways import Block, assert_agree, build, each_way, images, randomized, scope, step
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops import nn
from safe_ops._activations import TABLE

sees_our_forward = pytest.mark.skipif(torch.__version__ < "2.13", reason="this compiler traces the class's own forward")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


@pytest.mark.slow
@each_way
def test_one_graph_serves_every_shape(way):
    stock, model = build("stock"), build(way)
    call = compiled(model, dynamic=True)
    for x, stance in ((images(5, 9), "default"), (images(7, 8), "fail_on_recompile")):
        with scope(way), torch.compiler.set_stance(stance):
            actual = step(model, x, call)
        assert_agree(actual, step(stock, x))


@pytest.mark.slow
def test_inductor():
    model = build("converted")
    assert_agree(step(model, images(), compiled(model, backend="inductor")), step(build("stock"), images()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()),
        lambda: torch.nn.BatchNorm2d(3),
    ],
    ids=["sequential", "leaf"],
)
@pytest.mark.parametrize("in_place", [False, True], ids=["torch.compile", "Module.compile"])
def test_a_model_of_torchs_own_class_is_compiled(make, in_place):
    def run(model):
        backend = CompileCounterWithBackend("aot_eager")
        call = model.compile(backend=backend) if in_place else compiled(model, backend=backend)
        return step(model, images(), call), backend.frame_count

    (actual, graphs), (expected, stock_graphs) = run(safe_ops.convert(randomized(make()))), run(randomized(make()))
    assert_agree(actual, expected)
    assert stock_graphs <= graphs <= 1  # before torch 2.14, Module.compile skips torch's own classes


def test_a_model_converted_after_it_was_compiled():
    model = safe_ops.convert(compiled(build("stock")))
    assert_agree(step(model, images())["input.grad"], step(build("stock"), images())["input.grad"])
    assert_agree(copy.deepcopy(model)(images()), model(images()))


def test_a_model_inside_a_compiled_function():
    model = build("converted").eval()
    expected = step(build("stock").eval(), images())
    assert_agree(step(model, images(), compiled(lambda x: model(x))), expected)
    assert_agree(step(model, images(), compiled(model.forward)), expected)


@pytest.mark.parametrize(("way", "graphs"), [("modules", 1), ("converted", 2)])
def test_blocks_compiled_one_by_one(way, graphs):
    """The compiler tells the converted Sequentials inside the blocks apart."""
    model, backend = build(way, depth=2), CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    assert_agree(step(model, images()), step(build("stock", depth=2), images()))
    assert backend.frame_count == graphs


def test_unrelated_models_do_not_use_up_one_anothers_graphs():
    for power in range(10):
        namespace = {}
        exec(f"def forward(self, x): return x ** {power}", namespace)
        model = safe_ops.convert(type("Power", (torch.nn.Module,), {"forward": namespace["forward"]})())
        assert compiled(model, backend="eager")(torch.tensor(2.0)) == 2**power


@each_way
def test_a_checkpoint_inside_compiled_code(way):
    model = build(way).eval()
    with scope(way):
        actual = step(model, images(), compiled(lambda x: checkpoint(model, x, use_reentrant=False)))
    assert_agree(actual, step(build("stock").eval(), images()))


@each_way
def test_a_checkpoint_round_compiled_code(way):
    model = build(way).eval()
    call = compiled(model)
    with scope(way):
        actual = step(model, images(), lambda x: checkpoint(call, x, use_reentrant=False))
    assert_agree(actual, step(build("stock").eval(), images()))


@each_way
def test_a_compiled_func_transform(way):
    stock, model = build("stock").eval(), build(way).eval()
    with scope(way):
        actual = compiled(torch.func.grad(lambda x: model(x).sum()))(images())
    assert_agree(actual, torch.func.grad(lambda x: stock(x).sum())(images()))


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet"])
def test_timms_models(name):
    stock = pytest.importorskip("timm").create_model(name).double()
    model = safe_ops.convert(copy.deepcopy(stock))
    assert_agree(step(model, images(size=32), compiled(model, backend="eager")), step(stock, images(size=32)))


def test_fused_modules_and_functions():
    norm, add = randomized(nn.BatchNormAct(3, activation="leaky_relu")), nn.Add(inplace=True, alpha=2)
    stock = randomized(torch.nn.BatchNorm2d(3))

    def ours(x):
        return safe_ops.functional.add_relu(add(norm(x, x.sin()), x), x.cos())

    def theirs(x):
        return (torch.nn.functional.leaky_relu(stock(x) + x.sin()) + 2 * x + x.cos()).relu()

    assert_agree(step(norm, images(), compiled(ours)), step(stock, images(), theirs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((row.module, dict(row.form)) for row in TABLE),
        ("ReLU", {"inplace": True}),
        ("LeakyReLU", {"inplace": True}),
        ("ELU", {"inplace": True}),
        ("BatchNorm2d", {"num_features": 3}),
        ("GroupNorm", {"num_groups": 1, "num_channels": 3}),
        ("InstanceNorm2d", {"num_features": 3, "affine": True}),
    ],
)
@pytest.mark.parametrize("way", ["ours", "converted", pytest.param("inlined", marks=sees_our_forward)])
def test_our_layers_have_no_conflict_inside_a_graph(name, options, way):
    def overwriting(layer):
        def call(x):
            before = x * 4
            after = layer(before)
            after += 1
            before *= 2
            return before * after

        return call

    ours, stock = (randomized(getattr(library, name)(**options)) for library in (nn, torch.nn))
    with pytest.raises(RuntimeError, match=CONFLICT):
        step(stock, images(), compiled(overwriting(stock)))
    stock = randomized(getattr(torch.nn, name)(**options))
    with safe_ops.guard():
        expected = step(stock, images(), overwriting(stock))
    if way == "ours":
        return assert_agree(step(ours, images(), compiled(overwriting(ours))), expected)

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return overwriting(self[0])(x)

    model = safe_ops.convert(Model(layer := randomized(getattr(torch.nn, name)(**options))))
    assert_agree(step(layer, images(), compiled(model if way == "converted" else lambda x: model(x))), expected)


class Decode(torch.nn.Module):
    def forward(self, x):
        y = x.sigmoid()
        torch._dynamo.graph_break()
        y[0] *= 2
        return y


@pytest.mark.parametrize("way", ["converted", "patched"])
def test_a_conflict_between_graphs_is_guarded(way):
    x, model = leaf(3), Decode()
    with pytest.raises(RuntimeError, match=CONFLICT):
        compiled(model, fullgraph=False)(x).sum().backward()
    with scope(way):
        y = compiled(safe_ops.convert(model) if way == "converted" else model, fullgraph=False)(x)
    expected = x.sigmoid() * torch.tensor([2, 1, 1])
    assert_agree(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_layers_may_be_registered_inside_a_graph():
    """Our hook on the registration of modules is then traced."""
    model = build("converted")
    expected = build("stock").stem[:2](images())
    assert_agree(compiled(lambda x: torch.nn.Sequential(model.stem[0], model.stem[1])(x))(images()), expected)


def test_a_guard_opened_by_compiled_code():
    def call(x):
        with safe_ops.guard():
            y = x.exp()
        return y

    x = leaf(3)
    y = compiled(call, fullgraph=False)(x)
    y.mul_(2).sum().backward()
    assert_agree(x.grad, 2 * x.exp())


def test_a_graph_break_inside_a_block():
    class Broken(Block):
        def forward(self, x):
            x = self.body(x)
            torch._dynamo.graph_break()
            return self.relu(self.norm(x))

    def make():
        return randomized(torch.nn.Sequential(Broken(torch.nn, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU()))

    model = safe_ops.convert(make())
    assert_agree(step(model, images(), compiled(model, fullgraph=False)), step(make(), images()))


def _norm(training, *rest):
    statistics = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    return (*statistics, leaf(3), leaf(3), training, 0.1, 1e-5, *rest)


# Each op's arguments after the first.
SAMPLES = {
    **{row.kind: lambda row=row: [(0.2, 0.7)[: len(row.parameters)]] for row in TABLE},
    "add": lambda: [(leaf(2, 3, 4), 2), (leaf(4),)],
    "add_relu": lambda: [(leaf(2, 3, 4), 2), (leaf(4),)],
    "batch_norm_act": lambda: [_norm(True), _norm(False, leaf(2, 3, 4), "silu")],
}
OPS = [name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if name.startswith("safe_ops::")]


@pytest.mark.parametrize("name", sorted(OPS))
def test_opcheck(name):
    for rest in SAMPLES[name.removesuffix("_")]():
        torch.library.opcheck(getattr(torch.ops.safe_ops, name).default, (leaf(2, 3, 4) * 1, *rest))
