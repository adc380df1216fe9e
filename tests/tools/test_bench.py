"""The bench command's plumbing. Nothing here depends on how long anything takes."""

import functools
import importlib
import itertools
import json
import random
import statistics
from collections import Counter

import pytest
import torch
from support import CPU, ROOT
from support.budgets import UNMET, transformer

from safe_ops._tools import measure
from safe_ops._tools.bench import models, ops, race, report, variants, workloads
from safe_ops._tools.cli import main


@pytest.fixture(autouse=True)
def _leave_the_allocator_alone(monkeypatch):
    monkeypatch.setattr(race, "warm_allocator", lambda: True)


def bench(capsys, *arguments):
    status = main(["bench", "--rounds", "2", *map(str, arguments)])
    return status, capsys.readouterr()


def test_ops_as_a_table_and_a_chart(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "ops.png"
    status, text = bench(capsys, "--op", *ops.PASSES, "--shape", "4,3,5,5", "--peers", "out-of-place", "--plot", chart)
    assert status == 0 and chart.read_bytes().startswith(b"\x89PNG")
    assert all(f"{op} 4x3x5x5 float32 channels_last" in text.out for op in ops.PASSES)
    assert "GB/s" in text.out and "geometric mean" in text.out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_as_json_and_a_chart(capsys, tmp_path, dtype):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "model.svg"
    model = ["--model", "support.networks:UNet", "--shape", "2x3x16x16", "--dtype", dtype]
    status, text = bench(capsys, *model, "--peers", "checkpoint", "--json", "--plot", chart)
    results = json.loads(text.out)["results"]
    assert status == 0 and "peak memory" in chart.read_text()
    assert {(r["contender"], r["allocator"]) for r in results} == {
        (contender, allocator)
        for contender in ("safe_ops", "safe_ops, more", "safe_ops, no recompute", "stock", "checkpoint")
        for allocator in ("default", "warm")
    }
    assert all(r["peak_bytes"] > 0 for r in results)


@pytest.mark.parametrize(
    "what", [["--op", "bn_relu", "bn_add_relu", "bn"], ["--model", "support.networks:UNet"]], ids=["ops", "model"]
)
def test_inplace_abn_joins_where_it_is_installed(capsys, what):
    pytest.importorskip("inplace_abn")
    status, text = bench(capsys, *what, "--shape", "2,3,16,16", "--peers", "inplace-abn")
    assert status == 0 and "inplace-abn" in text.out


@pytest.mark.parametrize(("factory", "case"), [("tagger", "8x32 float32"), ("boxes", "2x3x64x64 float32")])
def test_a_factory_gives_its_own_inputs_and_loss(capsys, factory, case):
    status, text = bench(capsys, "--model", f"support.networks:{factory}", "--json", "--peers")
    results = json.loads(text.out)["results"]
    peaks = {result["contender"]: result["peak_bytes"] for result in results}
    assert status == 0 and case in results[0]["case"] and peaks["safe_ops, more"] < peaks["stock"]


def job():
    loss, optimizer = (lambda output: output.square().mean()), functools.partial(torch.optim.AdamW, lr=0)
    return workloads.Workload(transformer(), (torch.randn(8, 128, 64),), {}, loss, optimizer)


def test_with_an_optimizer_the_peak_is_the_whole_footprint():
    def train():
        model, (x,), _, loss, make_optimizer = job()
        optimizer = make_optimizer(model.parameters())
        for _ in range(2):
            loss(model(x)).backward()
            optimizer.step()
            optimizer.zero_grad()

    peaks = models.Race("", job(), [race.STOCK]).peaks
    assert peaks[race.STOCK] == pytest.approx(measure.peak_memory(train, CPU), rel=1e-3)


@pytest.mark.filterwarnings(f"ignore:{UNMET}")
def test_a_budget_bounds_the_whole_footprint_or_is_marked():
    contest = models.Race("", job(), [race.STOCK])
    half = contest.peaks[race.STOCK] // 2
    contest.add_budgets({"half": half, "no room": contest.resting})
    stock, met, unmet = contest.run(2, "default")
    assert 0.9 * half < met.peak_bytes <= half
    assert unmet.is_over_budget and not met.is_over_budget and not stock.is_over_budget


def test_checkpointing_is_the_models_own_where_it_has_that():
    pytest.importorskip("transformers")
    from support.language_models import language_model

    assert variants.VARIANTS[race.CHECKPOINT](language_model("Qwen2")).model.gradient_checkpointing


@pytest.mark.parametrize("count", [1, 4])
def test_no_labels_of_a_chart_overlap(count):
    """Even if every contender has the same figures."""
    text = pytest.importorskip("matplotlib.text")
    cases = [
        f"package.module:a_factory_of_models_{index} 16x3x224x224 bfloat16 channels_last" for index in range(count)
    ]
    results = [race.Result(case, name, 1, 0, 1, peak_bytes=1 << 30) for case in cases for name in variants.VARIANTS]
    figure = report.chart(results)
    figure.draw_without_rendering()
    for axes in figure.axes:  # a tick beyond the limits is never drawn
        axes.set_xticks([tick for tick in axes.get_xticks() if tick <= axes.get_xlim()[1]])
    boxes = [each.get_window_extent() for each in figure.findobj(text.Text) if each.get_text() and each.get_visible()]
    assert len(boxes) > 2 * len(results) and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_only_a_whole_run_is_published(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    publish = importlib.import_module("publish")
    for name in ("DATA", "DRAFT"):
        monkeypatch.setattr(publish, name, tmp_path / name)
    monkeypatch.setattr(publish, "write_pages", lambda: None)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1")
    run = publish.Run()
    run.cases = len(publish.SECTIONS) + 1
    for section in (*publish.SECTIONS, "ops"):
        assert run.finish().startswith("Nothing") and not publish.DATA.exists()
        run.store(section, [race.Result("", race.STOCK, 1, 0, 1)])
    run.finish()
    assert list(json.loads(publish.DATA.read_text())) == ["run", *publish.SECTIONS]


@pytest.mark.parametrize("count", [6, 11, 40])
def test_the_interval_holds_the_median_19_times_in_20(count):
    samples = (1 + torch.randn(2000, count) / 50).tolist()
    margins = [race.margin_of(each) for each in samples]
    misses = sum(abs(statistics.median(each) - 1) > margin for each, margin in zip(samples, margins, strict=True))
    assert (
        misses < 100 and statistics.mean(margins) < 2 * 1.96 * 1.253 * 0.02 / count**0.5
    )  # twice that of a known deviation
    assert race.margin_of(samples[0][:5]) is None


def test_only_a_noisy_contender_gets_more_rounds(monkeypatch):
    chance, calls = random.Random(0), Counter()

    def step(name, noise):
        return lambda: calls.update([name]) or 0.5 + chance.uniform(-noise, noise)

    monkeypatch.setattr(race.measure, "seconds", lambda step, device, calls=1: step())
    steps = {name: step(name, noise) for name, noise in {"calm": 0, "noisy": 0.02, "wild": 0.4, "stock": 0}.items()}
    calm, noisy, wild, _ = race.timed("", steps, CPU, rounds=7, most_rounds=200)
    assert calls["calm"] == 8 < calls["noisy"] < calls["wild"] == calls["stock"] == 201
    assert calm.margin == 0 < noisy.margin <= race.MARGIN < wild.margin


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(ops.safe, "relu_", torch.Tensor.abs_)
    with pytest.raises(RuntimeError, match="safe_ops is wrong"):
        ops.contenders(ops.Case("relu_", (8, 8), torch.float32, "contiguous"), CPU)


def test_a_peer_that_is_wrong_or_fails_is_left_out(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: lambda *arguments: forward(*arguments) + 1)
    with pytest.warns(UserWarning, match="compile is left out .* wrong"):
        steps = ops.contenders(ops.Case("bn_relu", (8, 8), torch.bfloat16, "contiguous"), CPU, race.PEERS)
    assert "compile" not in steps and "out-of-place" in steps

    monkeypatch.setitem(variants.VARIANTS, "checkpoint", lambda model: model.missing)
    with pytest.warns(UserWarning, match="checkpoint is left out .* AttributeError"):
        status, text = bench(
            capsys, "--model", "support.networks:UNet", "--shape", "2,3,16,16", "--peers", "checkpoint"
        )
    assert status == 0 and "stock" in text.out and "checkpoint" not in text.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "no_such_net"], "no model 'no_such_net'"),
        (["--model", "builtins:dict"], "not a torch.nn.Module"),
        (["--model", "support.networks:missing"], "missing"),
        (["--model", "support.networks:double_conv"], "callable with no arguments"),
        (["--model", "support.networks:UNet", "--shape", "2,5,8,8"], "Give another --shape"),
        (["--model", "support.networks:tagger", "--shape", "2,5"], "--shape does not apply"),
        (["--plot", "chart.doc"], "cannot write .doc"),
        (["--device", "abacus"], "cannot use --device"),
        (["--inference"], "needs --model"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    status, text = bench(capsys, *arguments)
    assert status == 2 and message in text.err
