"""memory(), against the allocator and against sizes that can be counted."""

import contextlib
import copy
import json

import pytest
import torch
from support import CPU, assert_same, growth, native, state_and_gradients
from support.networks import UNet
from support.steps import KINDS, LEVELS, adam_step, check_peak_and_forecast, measured
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._tools import measure

ROWS, WIDTH = 1024, 256
WIDE = ROWS * WIDTH * 4


def mlp():
    return nn.Sequential(nn.Linear(16, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "start"), list(zip(KINDS, LEVELS, strict=True)))
def test_the_peak_and_the_forecast_are_the_allocators(name, start):
    check_peak_and_forecast(name, start, CPU, autocast=name == "llama")


def test_the_split_and_what_each_module_keeps():
    model = mlp()
    weights, idle = sum(weight.nbytes for weight in model.parameters()), measured(lambda: None).split
    report = measured(adam_step(model, torch.randn(ROWS, 16)))
    assert sum(report.split.values()) == report.peak and report.peak_phase == "backward"
    assert report.split["optimizer"] - idle["optimizer"] == 2 * weights + 6 * 4
    assert report.split["weights"] == idle["weights"] >= weights
    assert 0 < report.split["gradients"] - idle["gradients"] < weights
    assert list(report.by_module.items())[:3] == [
        ("Sequential.1 (LayerNorm)", WIDE + 2 * ROWS * 4),
        ("Sequential.2 (GELU)", WIDE),
        ("Sequential.3 (Linear)", WIDE),
    ]
    assert {(kept.made_by, kept.op) for kept in report.tensors[:3]} == {
        ("linear", "native_layer_norm"),
        ("layer_norm", "gelu"),
        ("gelu", "addmm"),
    }
    assert sum(report.by_op.values()) == sum(report.by_line.values()) == sum(kept.bytes for kept in report.tensors)


@pytest.mark.parametrize("way", ["convert", "patch"])
def test_says_why_we_kept_a_tensor(way):
    model, x = safe_ops.convert(mlp()) if way == "convert" else mlp(), torch.randn(ROWS, 16)
    with safe_ops.patch() if way == "patch" else contextlib.nullcontext():
        report = measured(lambda: model(x).sum().backward())
    (kept,) = [kept for kept in report.tensors if kept.bytes >= WIDE]
    assert "the output of linear is not rebuilt at this level" in kept.why
    assert (kept.file, kept.module) == (__file__, "Sequential.1 (LayerNorm)") and "model(x)" in kept.source
    assert report.levels["recompute=True"] == report.peak < report.levels["stock"]


def test_tells_what_the_program_holds_from_what_backward_needs():
    x, held = torch.randn(ROWS, WIDTH, requires_grad=True), []

    def step():
        held.append(x + 1)
        checkpoint(lambda y: y.sin().sin().sin(), held[0] * 2, use_reentrant=False).sum().backward()

    large = [kept for kept in measured(step).tensors if kept.bytes == WIDE]
    assert {kept.made_by: "the program holds it" in kept.why for kept in large} == {"add": True, "mul": False}


def test_counts_what_frozen_layers_leave_and_the_input():
    model, x = (
        nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 1)),
        torch.ones(ROWS, WIDTH),
    )
    report = measured(lambda: model(x).sum().backward())
    assert report.by_module["Sequential.1 (Linear)"] >= WIDE
    assert report.largest_batch(report.peak + 2 * WIDE) == pytest.approx(2 * ROWS, rel=0.02)


def test_a_step_in_a_closure_after_a_trial_call():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.randn(1, 16))
        optimizer.step(lambda: model(torch.randn(ROWS, 16)).sum().backward())

    report = measured(step)
    assert report.batch == ROWS and report.split["saved"] >= 3 * WIDE


def test_sees_older_memory_go():
    older = [torch.ones(ROWS, WIDTH)]
    report = measured(lambda: (older.clear(), torch.ones(ROWS, 2 * WIDTH)))
    assert report.peak - report.before == pytest.approx(WIDE, abs=64)


def test_changes_nothing_in_the_step():
    def run(context):
        model = safe_ops.convert(copy.deepcopy(original))
        torch.manual_seed(1)
        with context, growth(native.kernel_calls) as calls, growth(native.bytes_copied) as copied:
            adam_step(model, torch.randn(2, 3, 16, 16))
            model(torch.randn(2, 3, 16, 16)).sum().backward()
            counts = calls(), copied()
        assert counts[0] > 0
        return state_and_gradients(model), torch.get_rng_state(), counts, torch.is_anomaly_enabled()

    original = nn.Sequential(UNet(), nn.Dropout())
    assert_same(run(safe_ops.memory(quiet=True)), run(contextlib.nullcontext()))


def test_forecasts_a_model_that_is_called_twice_with_a_large_loss():
    def step_of(model):
        return lambda: (model(x) @ model(x).T).logsumexp(1).sum().backward()

    model, x = mlp(), torch.randn(ROWS // 2, 16)
    step_of(model)()
    report = measured(step_of(model))
    actual = measure.peak_memory(step_of(safe_ops.convert(model)), CPU)
    assert report.levels["recompute=True"] - report.before == pytest.approx(actual, rel=0.05)
    assert actual < 0.8 * (report.peak - report.before)


@pytest.mark.parametrize("level", ["stock", "recompute=True"])
def test_the_largest_batch_just_fits(level):
    model = UNet()
    report = measured(adam_step(model, torch.randn(4, 3, 32, 32)))
    room = 6 * (report.peak - report.before)
    batch = report.largest_batch(report.before + room, level)
    step = adam_step(model if level == "stock" else safe_ops.convert(model), torch.randn(batch, 3, 32, 32))
    assert report.batch == 4 and 0.85 * room < measure.peak_memory(step, CPU) <= room
    assert report.largest_batch("1kB") == 0 and report.largest_batch("1GiB") == report.largest_batch(2**30)


def test_says_why_it_made_no_forecast():
    torch.compiler.reset()
    model = torch.compile(mlp(), backend="aot_eager", fullgraph=True)
    report = measured(lambda: model(torch.randn(ROWS, 16)).sum().backward())
    assert report.by_op["compiled_function"] >= WIDE and not report.levels
    assert "the model is compiled" in str(report)


class Closure(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4))
        self.body = lambda x: self[0](x)

    def forward(self, x):
        return self.body(x)

    def parameters(self):
        return self[0].parameters()


def test_a_copy_that_leads_back_to_the_model_does_not_train_it():
    model, x = Closure(), torch.randn(8, 4)
    report = measured(lambda: (model(x).square().sum().backward(), model[0].zero_grad()))
    assert "still calls the original" in report.unpredicted["stock"]
    assert "still calls the original" in str(safe_ops.summary(model, x))
    assert model[0].weight.grad is None and model[0].num_batches_tracked == 1


def test_inputs_with_a_structure_of_their_own():
    model, packed = nn.LSTM(4, 4), nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    report = measured(lambda: model(packed)[0].data.sum().backward())
    assert report.levels["stock"] == report.peak


def test_its_forms(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    with safe_ops.memory() as report:
        assert "no memory yet" in repr(report)
        adam_step(mlp(), torch.randn(ROWS, 16))
    assert capsys.readouterr().err == f"{report}\n" and "Sequential.2 (GELU)" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["peak"] == report.peak
    assert "<table>" in report._repr_html_() and "data:image/png" in report._repr_html_()
    report.plot(tmp_path / "step.svg")
    assert "saved tensors" in (tmp_path / "step.svg").read_text()


def test_bad_input_and_errors_leave_nothing_behind():
    def state():
        return torch.set_anomaly_enabled, torch.autograd._engine_run_backward, torch.autograd._profiler_enabled()

    before = state()
    with pytest.raises(KeyError), safe_ops.memory():
        with pytest.raises(RuntimeError, match="running already"), safe_ops.memory():
            pass
        raise KeyError
    assert state() == before and not torch.is_anomaly_enabled()
    with pytest.raises(ValueError, match="batch must be"):
        measured(print, batch=0)
    with pytest.raises(ValueError, match="such as 24GiB"):
        measured(print).largest_batch("much")
