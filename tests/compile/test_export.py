"""torch.export, ONNX, TorchScript, fx and quantization."""

import copy
import functools
import io
import subprocess
import sys
import types

import pytest
import torch
from support import ACTIVATIONS, HAS_TORCHSCRIPT, assert_same, needs_torchscript, node_names
from support.ways import assert_agree, build, each_way, images, on_kernels, randomized, scope, step

import safe_ops
from safe_ops import functional as F
from safe_ops import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Fused(torch.nn.Module):
    """What only safe_ops has, or the same program in stock modules."""

    def __init__(self, library):
        super().__init__()
        self.norm = nn.BatchNormAct(3, activation="relu6") if library is nn else StockNormAct(3)
        self.add = nn.Add(inplace=True) if library is nn else StockAdd()
        self.last = nn.SyncBatchNorm(3) if library is nn else torch.nn.BatchNorm2d(3)

    def forward(self, x):
        return self.last(self.add(self.norm(x, x.sin()), x)).mean((2, 3))


class StockNormAct(torch.nn.BatchNorm2d):
    def forward(self, x, residual):
        return torch.nn.functional.relu6(super().forward(x) + residual)


class StockAdd(torch.nn.Module):
    def forward(self, x, other):
        return x + other


each_model = pytest.mark.parametrize("way", ["modules", "converted", "patched", "fused"])


def pair(way, dtype=torch.float64):
    """A stock model and ours, in eval mode, with running statistics that have moved."""
    ways, options = (("stock", "modules"), {"kind": Fused}) if way == "fused" else (("stock", way), {})
    models = [build(each, dtype=dtype, **options) for each in ways]
    for model in models:
        model(images(dtype=dtype))
    return [model.eval() for model in models]


def operators(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@each_way
@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_gives_stocks_training_graph(way, strict):
    options = {"dynamic_shapes": {"x": {0: torch.export.Dim.DYNAMIC}}, "strict": strict}
    expected = torch.export.export(build("stock"), (images(),), **options)
    with scope(way):
        actual = torch.export.export(build(way), (images(),), **options)
    assert operators(actual) == operators(expected)
    assert_agree(step(actual.module(), images(7)), step(build("stock"), images(7)))


def doubled(module, x):
    return 2 * type(module).forward(module, x)


@pytest.mark.parametrize("bind", [functools.partial, types.MethodType, lambda function, m: lambda x: function(m, x)])
def test_a_forward_replaced_on_the_instance_is_exported_and_compiled(bind):
    stock, model = build("stock").eval(), build("stock").eval()
    model.forward = bind(doubled, model)
    safe_ops.convert(model)
    for call in (
        torch.export.export(model, (images(),)).module(),
        torch.compile(model, backend="eager", fullgraph=True),
    ):
        assert_agree(call(images()), 2 * stock(images()))


def test_exported_modules_can_be_unflattened():
    stock, model = pair("converted")
    unflattened = torch.export.unflatten(torch.export.export(model, (images(),)))
    assert_agree(unflattened.stem(images()), stock.stem(images()))


LOAD = """
import pathlib, sys, torch
sys.modules["safe_ops"] = None
for folder in pathlib.Path(sys.argv[1]).iterdir():
    x, expected = torch.load(folder / "data.pt")
    torch.testing.assert_close(torch.export.load(folder / "program.pt2").module()(x), expected)
    for name in ("script.pt", "trace.pt") if hasattr(torch.jit, "script") else ():
        torch.testing.assert_close(torch.jit.load(folder / name)(x), expected)
    print(folder.name)
"""


@pytest.mark.slow
def test_exported_files_load_without_safe_ops(tmp_path):
    ways = ["converted", "fused", "modules", "patched"]
    for way in ways:
        (stock, model), folder = pair(way), tmp_path / way
        folder.mkdir()
        torch.save((images(seed=3), stock(images(seed=3)).detach()), folder / "data.pt")
        with scope(way):
            torch.export.save(torch.export.export(model, (images(),)), folder / "program.pt2")
            if HAS_TORCHSCRIPT:
                torch.jit.script(model).save(folder / "script.pt")
                torch.jit.trace(model, images()).save(folder / "trace.pt")
    result = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True, timeout=120)
    assert sorted(result.stdout.split()) == ways, result.stderr


@each_model
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.slow
def test_onnx(way, dynamo, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    (stock, model), path = pair(way, torch.float32), str(tmp_path / "model.onnx")
    with scope(way):
        torch.onnx.export(model, (images(dtype=torch.float32),), path, input_names=["x"], dynamo=dynamo, verbose=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    x = images(dtype=torch.float32, seed=3)
    (output,) = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), stock(x))


@each_way
@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_trains(way, how):
    models = [build("stock"), build(way)]
    record = torch.jit.script if how == "script" else lambda model: torch.jit.trace(model, images(), check_trace=False)
    expected = step(record(models[0]), images(seed=3))
    with scope(way):
        assert_agree(step(record(models[1]), images(seed=3)), expected)
    with on_kernels(way):  # the original is none the worse
        assert any(name.startswith("Safe") for name in node_names(models[1](images())))


each_recorder = pytest.mark.parametrize(
    "record",
    [
        pytest.param(lambda program: torch.jit.script(program), id="script", marks=needs_torchscript),
        pytest.param(torch.fx.symbolic_trace, id="fx"),
    ],
)


def every_function(x: torch.Tensor) -> torch.Tensor:
    y = F.relu(x) + F.leaky_relu(x) + F.relu6(x) + F.silu(x) + F.hardswish(x) + F.relu_(-x) + F.leaky_relu_(-x)
    y = F.add_relu(F.add_(y, x), F.batch_norm(x, None, None, training=True), 2.0)
    return y + F.softplus(x)


@each_recorder
def test_the_functions_can_be_recorded(record):
    assert_agree(record(every_function)(images()), every_function(images()))


@needs_torchscript
@pytest.mark.parametrize("name", [None, *ACTIVATIONS])
def test_every_fused_activation_can_be_scripted(name):
    module = nn.BatchNormAct(3, activation=name, negative_slope=0.3).double()
    module.weight.detach().fill_(5)
    assert_agree(torch.jit.script(module)(images()), module(images()))


@each_recorder
def test_timms_fused_layers_can_be_recorded(record):
    stock = pytest.importorskip("timm").create_model("test_efficientnet", scriptable=True).double().eval()
    assert_agree(record(safe_ops.convert(copy.deepcopy(stock)))(images(size=32)), stock(images(size=32)))


@needs_torchscript
def test_a_scripted_sync_batch_norm_refuses_to_train():
    with pytest.raises(torch.jit.Error, match="cannot synchronize"):
        torch.jit.script(nn.SyncBatchNorm(3))(torch.randn(4, 3))


@each_way
def test_fx_gives_stocks_graph(way):
    stock = torch.fx.symbolic_trace(build("stock"))
    with scope(way):
        traced = torch.fx.symbolic_trace(build(way))
    assert traced.code == stock.code
    traced = safe_ops.convert(traced) if way == "converted" else traced
    for training in (True, False):
        with on_kernels(way):
            actual = step(traced.train(training), images())
        assert_agree(actual, step(stock.train(training), images()))


def test_fx_takes_the_fused_modules_and_function():
    def function(x):
        return F.batch_norm_act(x, None, None, training=True, residual=x, activation="silu")

    assert_agree(torch.fx.symbolic_trace(function)(images()), function(images()))
    stock, model = pair("fused")
    assert_agree(torch.fx.symbolic_trace(model)(images()), stock(images()))


def test_a_graph_module_can_be_converted_and_saved():
    buffer = io.BytesIO()
    torch.save(safe_ops.convert(torch.fx.symbolic_trace(build("stock"))), buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert_agree(step(loaded, images()), step(build("stock"), images()))
    assert safe_ops._convert.forward.converted_forward(loaded)
    assert "SafeAddBackward" in node_names(loaded(images()))  # a converted forward routes `+` to carry a recipe on


@pytest.mark.parametrize("way", ["converted", "patched"])
def test_torchvisions_feature_extractor(way):
    torchvision = pytest.importorskip("torchvision")
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    stock = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).double()
    model = safe_ops.convert(copy.deepcopy(stock)) if way == "converted" else copy.deepcopy(stock)
    nodes, names = ["layer1.0.bn2", "layer1.0.relu_1", "layer2"], get_graph_node_names(stock)
    expected = create_feature_extractor(stock, nodes)(images(size=16))
    with on_kernels(way):
        assert get_graph_node_names(model) == names
        extractor = create_feature_extractor(model, nodes)
        assert_agree((safe_ops.convert(extractor) if way == "converted" else extractor)(images(size=16)), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["modules", "converted"])
def test_quantization(way):
    quantization = pytest.importorskip("torch.ao.quantization")

    def make(library):
        layers = library.Conv2d(3, 4, 3), library.BatchNorm2d(4), library.ReLU()
        return library.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())

    def quantized(model):
        model = quantization.fuse_modules(model.eval(), [["1", "2", "3"]])
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        model = quantization.prepare(model)
        model(x)
        return quantization.convert(model)

    x = images(dtype=torch.float32)
    model = build(way, make, torch.float32)
    actual = quantized(model if way == "converted" else safe_ops.revert(model))
    expected = quantized(randomized(make(torch.nn), torch.float32))
    assert type(actual[1]) is torch.ao.nn.intrinsic.quantized.ConvReLU2d
    assert_same(actual(x), expected(x))
