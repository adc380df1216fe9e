"""The commands that run a script."""

import argparse
import functools
import json
import socket
import sys

import pytest
from support import python_in

from safe_ops._tools import cli
from safe_ops._tools.cli import explain, run

pytestmark = pytest.mark.slow  # most of these start Python and import torch

CONFLICT = """
import torch
x = torch.zeros(2, requires_grad=True)
y = x.exp()
y += 1
y.sum().backward()
print("gradient", x.grad.tolist())
"""

SELF_PORTRAIT = """
import atexit, pickle, sys

class Thing: pass

def fail():
    raise ValueError("the script's own")

print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
atexit.register(lambda: print(pickle.loads(pickle.dumps(Thing())).__class__))
fail()
"""
FLAGS = ["--parameters", "x", "--", "-h", "-m", "--no-rec", "--json", "a b", ""]


@pytest.fixture
def python(tmp_path):
    return functools.partial(python_in, tmp_path)


def parse(command, *arguments):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    return parser.parse_args(arguments)


@pytest.mark.parametrize("command", [run, explain])
def test_the_scripts_flags_are_its_own(command):
    arguments = parse(command, "--", __file__, *FLAGS)
    assert arguments.program == [__file__, *FLAGS]
    assert vars(arguments) == {**vars(parse(command, __file__)), "program": arguments.program}


@pytest.mark.parametrize(("arguments", "message"), [([], "expected a script"), (["absent.py"], "can't open file")])
def test_a_missing_script_is_a_usage_error(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(run, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("target", [["folder/train.py"], ["-m", "folder.train"], ["folder"]], ids=" ".join)
def test_run_is_as_plain_python(target, python, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in "train.py", "__main__.py":
        (tmp_path / "folder" / name).write_text(SELF_PORTRAIT)
    plain, ours = python(*target, *FLAGS), python("-m", "safe_ops", "run", *target, *FLAGS)
    assert "the script's own" in plain.stderr and "__main__.Thing" in plain.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


def test_run_patches_with_its_options_and_keeps_the_exit_status(python, tmp_path):
    ending = "import safe_ops\nnow = safe_ops._guard.scope.current()\nprint(now.recompute, now.parameters)\nexit(7)"
    (tmp_path / "train.py").write_text(CONFLICT + ending)
    result = python("-m", "safe_ops", "run", "--no-recompute", "--parameters", "raise", "train.py")
    assert (result.returncode, result.stdout) == (7, "gradient [1.0, 1.0]\nFalse raise\n")


@pytest.mark.parametrize(
    ("words", "level", "program"),
    [
        ("--recompute=more train.py", "more", "train.py"),
        ("--parameters warn --recompute more train.py", "more", "train.py"),
        ("--recompute train.py --recompute more", True, "train.py --recompute more"),
        ("--recompute -m more", True, "more"),
    ],
)
def test_run_takes_a_level_and_leaves_the_scripts_words_alone(words, level, program, tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("safe_ops._tools.cli.run.main", lambda arguments: (arguments.recompute, arguments.program))
    assert cli.main(["run", *words.split()]) == (level, program.split())


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_run_under_torchrun(python, tmp_path):
    ending = """
import pathlib, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x.grad)
pathlib.Path(f"rank{dist.get_rank()}").write_text(f"{x.grad.tolist()} {sys.argv}")
dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(CONFLICT + ending)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    result = python("-m", "torch.distributed.run", *launcher, "-m", "safe_ops", "run", "train.py", "--lr", "1")
    assert result.returncode == 0, result.stderr
    for rank in 0, 1:
        assert (tmp_path / f"rank{rank}").read_text() == "[2.0, 2.0] ['train.py', '--lr', '1']"


def test_explain_prints_json_alone_and_fails_on_a_finding(python, tmp_path):
    (tmp_path / "train.py").write_text(CONFLICT + "raise SystemExit(0)")
    result = python("-m", "safe_ops", "explain", "--json", "train.py")
    report = json.loads(result.stdout)
    assert (result.returncode, report["completed"], report["checked"]) == (1, True, 1)
    assert "gradient [1.0, 1.0]" in result.stderr
    (conflict,) = report["conflicts"]
    assert (conflict["kind"], conflict["shape"], conflict["dtype"]) == ("version", [2], "float32")
    file = str(tmp_path / "train.py")
    assert conflict["saved"] == {"op": "exp", "file": file, "line": 4, "source": "y = x.exp()", "module": None}
    assert conflict["written"] == {"op": "add_", "file": file, "line": 5, "source": "y += 1", "module": None}


def test_explain_reports_what_it_found_before_the_script_failed(python, tmp_path):
    (tmp_path / "train.py").write_text(CONFLICT + "raise SystemExit(7)")
    result = python("-m", "safe_ops", "explain", "-m", "train")
    assert result.returncode == 7
    assert result.stdout.startswith("gradient")
    assert "train.py:5: y += 1" in result.stdout and "stopped early" in result.stdout


def test_explain_reports_the_error_that_ended_the_script(python, tmp_path):
    (tmp_path / "train.py").write_text("import torch\nx = torch.ones(2, requires_grad=True)\nx += 1")
    result = python("-m", "safe_ops", "explain", "--json", "train.py")
    (conflict,) = json.loads(result.stdout)["conflicts"]
    assert result.returncode == 1 and "RuntimeError: a leaf Variable" in result.stderr
    assert (conflict["kind"], conflict["saved"]["line"], conflict["written"]["line"]) == ("leaf", 2, 3)


ENDLESS = """
import itertools, torch
from torch import nn
torch.autograd.set_detect_anomaly(False)  # as trainers do
model = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 8))
model(torch.randn(2, 64)).sum().backward()  # a trial
optimizer = torch.optim.Adam(model.parameters())
for step in itertools.count():
    print("step", step)
    optimizer.zero_grad()
    for _ in range(3):
        model(torch.randn(512, 64)).square().mean().backward()
    optimizer.step()
"""


def test_memory_measures_the_second_step_and_stops_the_script(python, tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    result = python("-m", "safe_ops", "memory", "--json", "--memory", "1GiB", "--plot", "step.png", "train.py")
    assert result.returncode == 0 and "step 1" in result.stderr and "step 2" not in result.stderr, result.stderr
    report = json.loads(result.stdout)
    assert report["split"]["optimizer"] == pytest.approx(2 * report["split"]["weights"], rel=0.01)
    assert next(iter(report["by_line"])) == f"{tmp_path / 'train.py'}:12"
    assert report["levels"]["recompute=True"] < report["levels"]["stock"] == report["peak"]
    assert (report["batch"], report["capacity"]) == (512, 2**30) and report["largest_batch"]["as run"] > 512
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


def test_memory_needs_no_optimizer_but_a_backward_pass(python, tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS.replace("optimizer", "# optimizer"))
    result = python("-m", "safe_ops", "memory", "train.py")
    assert result.returncode == 0 and "Sequential.2 (GELU)" in result.stdout, result.stderr
    (tmp_path / "train.py").write_text("import torch; torch.ones(9).exp()")
    result = python("-m", "safe_ops", "memory", "train.py")
    assert result.returncode == 1 and "No backward pass" in result.stdout


@pytest.mark.parametrize("flags", [["--memory", "lots"], ["--step", "0"], ["--batch", "0"], ["--device", "abacus"]])
def test_memory_checks_its_options_first(flags, capsys):
    assert cli.main(["memory", *flags, __file__]) == 2
    assert flags[0][2:] in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", ["optimizer", "# optimizer"])
def test_explain_stops_after_some_steps(python, tmp_path, optimizer):
    source = ENDLESS.replace("optimizer", optimizer).replace(".square()", ".exp().add_(1)")
    (tmp_path / "train.py").write_text(source)
    result = python("-m", "safe_ops", "explain", "--json", "--steps", "5", "train.py")
    last = 4 if optimizer == "optimizer" else 1  # with no optimizer, each backward pass is a step
    assert result.returncode == 1 and f"step {last}" in result.stderr and f"step {last + 1}" not in result.stderr
    report = json.loads(result.stdout)
    assert report["completed"] and len(report["conflicts"]) == 1
    assert cli.main(["explain", "--steps", "0", __file__]) == 2


def test_explain_passes_a_script_that_handles_its_conflicts(python, tmp_path):
    (tmp_path / "train.py").write_text("import safe_ops; safe_ops.patch()" + CONFLICT)
    result = python("-m", "safe_ops", "explain", "train.py")
    assert result.returncode == 0, result.stderr
    assert "1 of them handled" in result.stdout
