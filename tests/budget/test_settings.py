"""How a budget is given, kept and reported."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support import CPU, growth, native, rebuilding
from support.budgets import UNMET, spent, transformer, with_gradients

import safe_ops
from safe_ops._convert.forward import converted_forward
from safe_ops._guard import budget
from safe_ops._tools import measure

pytestmark = pytest.mark.filterwarnings(f"error:{UNMET}")
MIB = 2**20
X = torch.ones(8, 128, 64).cumsum(1).sin()  # on which a step of the transformer takes 33 MiB


def limit_of(model):
    with spent() as cost:
        measure.training_step(model, X)()
    return cost() and cost()["limit"]


@pytest.mark.parametrize(
    ("given", "count"),
    [("22GiB", 22 << 30), ("1.5 GB", 1_500_000_000), ("500mib", 500 << 20), (10**9, 10**9), (2e9, 2 * 10**9)],
)
def test_the_ways_to_write_a_size(given, count):
    assert limit_of(safe_ops.convert(transformer(1), budget=given)) == count


@pytest.mark.parametrize(
    "given", [0, -1, "0GiB", "-2GiB", 0.5, "0.5", 1.0, 22.0, "50%", "lots", "", float("nan"), float("inf"), True, [1]]
)
def test_anything_else_is_refused_before_anything_changes(given):
    model = transformer(1)
    for call in (lambda: safe_ops.convert(model, budget=given), lambda: safe_ops.patch(budget=given)):
        with pytest.raises((ValueError, TypeError), match='such as "22GiB"'):
            call()
    assert converted_forward(model) is None and safe_ops._torch.top_hooks() is None


def test_a_budget_needs_recomputation():
    with pytest.raises(ValueError, match='leave out recompute=False: for example, budget="22GiB"'):
        safe_ops.patch(budget="1GiB", recompute=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_budget(duplicate):
    model = with_gradients(duplicate(safe_ops.convert(transformer(), budget="16MiB")))
    with rebuilding():
        assert measure.held_by(model) + measure.peak_memory(measure.training_step(model, X), CPU) <= 16 * MIB
    assert len({id(each.choice) for each in map(converted_forward, model.modules()) if each}) == 1


def test_converting_again_changes_it_and_reverting_ends_it():
    model = safe_ops.convert(transformer(1), budget="1GiB")
    assert limit_of(safe_ops.convert(model, budget="2GiB")) == 2 << 30
    assert limit_of(safe_ops.convert(model)) is None
    assert b"safe_ops" not in pickle.dumps(safe_ops.revert(safe_ops.convert(model, budget="1GiB")))


def test_the_budget_of_a_patch_covers_converted_models():
    with safe_ops.patch(budget="1GiB"):
        assert limit_of(safe_ops.convert(transformer(1))) == 1 << 30
        assert limit_of(safe_ops.convert(transformer(1), budget="2GiB")) == 1 << 30
        assert limit_of(transformer(1)) == 1 << 30


def test_on_the_cpu_it_counts_what_is_allocated_after_it():
    _before = torch.empty(64 * MIB, dtype=torch.uint8)
    model = safe_ops.convert(transformer(), budget="60MiB")
    with growth(native.rebuilds) as rebuilds:
        limit_of(model)
        assert rebuilds() == 0
        del _before
        _after = torch.empty(40 * MIB, dtype=torch.uint8)
        limit_of(model)
        assert rebuilds() > 0


def test_auto_on_the_cpu_is_what_is_available(monkeypatch):
    assert limit_of(safe_ops.convert(transformer(1), budget="auto")) > 100 * MIB
    monkeypatch.setattr(budget, "_free_on_cpu", lambda: 16 * MIB)
    model = safe_ops.convert(with_gradients(transformer()), budget="auto")
    with rebuilding():
        assert 12 * MIB < measure.peak_memory(measure.training_step(model, X), CPU) < 16 * MIB


def test_auto_is_read_when_training_begins(monkeypatch):
    with safe_ops.patch(budget="auto"):
        torch.ones(999, 999).exp()
        model = with_gradients(transformer())
        monkeypatch.setattr(budget, "_free_on_cpu", lambda: 16 * MIB)  # a dataset has been loaded meanwhile
        with rebuilding():
            assert measure.peak_memory(measure.training_step(model, X), CPU) < 16 * MIB


@pytest.mark.parametrize(
    ("group", "files", "free"),
    [
        ("0::/", {}, 8192),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "a/memory.current": "3000"}, 2100),
        ("4:memory:/elsewhere", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "500"}, 450),
    ],
)
def test_a_control_group_limits_it(tmp_path, group, files, free):
    files = {**files, "a/memory.stat": "inactive_file 100", "memory/memory.stat": "total_inactive_file 50"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", "proc/self/cgroup": f"3:cpu:/\n{group}\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert budget._free_on_cpu(tmp_path) == free


def test_summary_and_memory_tell_what_it_dropped():
    model = safe_ops.convert(transformer(), budget="16MiB")
    found = safe_ops.summary(model, X)
    assert "as a budget of 16.0 MiB needs" in str(found) and "The budget of 16.0 MiB dropped" in str(found)
    assert found.share < 0.5
    model = safe_ops.convert(transformer(), budget="16MiB")
    with safe_ops.memory(quiet=True) as report, growth(native.rebuilds) as rebuilds:
        measure.training_step(model, X)()
    assert report.budget["rebuilt"] == rebuilds() > 0 and report.budget["dropped_bytes"] > 16 * MIB
    assert f"Backward ran {rebuilds()} operators again" in repr(report) and report.largest_batch() is None
    with safe_ops.memory(quiet=True, predict=False) as report:
        measure.training_step(transformer(1), X)()
    assert report.budget is None


@pytest.mark.slow
def test_the_command(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch\n"
        "model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(40)))\n"
        "model(torch.ones(4096, 64)).sum().backward()\n"
        "print(sys.modules['safe_ops._C'].budget_totals()['dropped'], *sys.argv[1:])"
    )

    def run(*words):
        command = [sys.executable, "-m", "safe_ops", "run", *words, script, "--recompute", "more"]
        return subprocess.run(command, capture_output=True, text=True)

    dropped, *arguments = run("--budget", "20MiB", "--recompute", "more").stdout.split()
    assert int(dropped) > 20 and arguments == ["--recompute", "more"]
    assert run("--budget", "auto").stdout.split()[0] == "0"
    refused = run("--budget", "0.5")
    assert refused.returncode == 2 and '"22GiB"' in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.slow
def test_a_compiled_model_recomputes_as_with_more():
    peaks = []
    for options in ({"recompute": False}, {"recompute": "more"}, {"budget": "1GiB"}):
        model = torch.compile(safe_ops.convert(transformer(2), **options), backend="inductor", fullgraph=True)
        (step := measure.training_step(model, X))()
        peaks.append(measure.peak_memory(step, CPU))
    assert peaks[0] > peaks[1] == peaks[2]
