"""The bench command's plumbing. Nothing here depends on how long anything takes."""

import json
import random
import statistics
from collections import Counter

import pytest
import torch
from support import CPU

from safe_ops._tools.bench import ops, race, variants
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
