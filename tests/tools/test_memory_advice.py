"""What `memory` advises, and that following it works."""

import json

import pytest
import torch
from support import python_in
from support.steps import measured
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._tools.memory.verdict import Step, advise

MIB = 2**20

LOOP = """
for _ in range(3):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
"""
LANGUAGE_MODEL = """
import tempfile, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=16000, hidden_size=64, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4
)
with tempfile.TemporaryDirectory() as folder:
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
optimizer, words = torch.optim.AdamW(model.parameters()), torch.randint(16000, (4, 256))
loss = lambda: model(words, labels=words).loss
"""
GRADIENT_PENALTY = """
import torch
from torch import nn
block = lambda a, b: nn.Sequential(nn.Conv2d(a, b, 4, 2, 1), nn.InstanceNorm2d(b, affine=True), nn.LeakyReLU(0.2, True))
model = nn.Sequential(block(3, 32), block(32, 64), block(64, 128), nn.Conv2d(128, 1, 4))
optimizer = torch.optim.Adam(model.parameters())
def loss():
    real, fake = torch.randn(2, 32, 3, 64, 64)
    x = ((real + fake) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return model(fake).mean() - model(real).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()
"""
U_NET = """
import torch
from monai.networks.nets import BasicUNet
model = BasicUNet(2, 1, 4)
optimizer = torch.optim.AdamW(model.parameters())
loss = lambda: torch.nn.functional.cross_entropy(model(torch.randn(8, 1, 96, 96)), torch.randint(4, (8, 96, 96)))
"""
DEEP = """
import torch
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(24)))
optimizer = torch.optim.Adam(model.parameters())
loss = lambda: model(torch.randn(rows, 64)).square().mean()
"""
ULIMIT = """
import resource
rows = 65536
torch.ones(999, 999).exp() @ torch.ones(999, 999)  # threads and their stacks come first
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 800 * 2**20,) * 2)  # the step needs 1,200 MiB
"""


@pytest.fixture
def memory_of(tmp_path):
    def run(source, *options, status=0):
        (tmp_path / "train.py").write_text(source)
        result = python_in(tmp_path, "-m", "safe_ops", "memory", "--json", *options, "train.py")
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "needs", "room"),
    [(LANGUAGE_MODEL, "transformers", 100), (GRADIENT_PENALTY, "torch", 65), (U_NET, "monai", 120)],
    ids=["language model", "gradient penalty", "U-Net"],
)
def test_the_advised_line_makes_the_step_fit(memory_of, source, needs, room):
    pytest.importorskip(needs)
    first = memory_of(source + LOOP, "--memory", f"{room}MiB")
    assert first["peak"] > 1.1 * room * MIB and "it ran and took" in first["verdict"], first["verdict"]
    second = memory_of(f"import safe_ops\n{first['line']}\n{source}{LOOP}", "--memory", f"{room}MiB")
    assert second["peak"] <= room * MIB and second["budget"]["rebuilt"] + second["budget"]["tiles"] > 0
    assert "fits" in second["verdict"] and second["line"] is None
    assert second["split"]["weights"] == first["split"]["weights"] > 0.5 * MIB


@pytest.mark.slow
def test_a_script_that_runs_out_of_memory(memory_of):
    report = memory_of(DEEP + ULIMIT + LOOP, status=1)
    assert "allocate" in report["out_of_memory"] and report["peak_phase"] == "forward"
    assert 400 * MIB < report["split"]["saved"] < report["peak"] < 800 * MIB
    assert report["line"] == 'safe_ops.patch(budget="auto")' and "it ran and took" in report["verdict"]


@pytest.mark.slow
def test_a_script_that_the_system_kills(memory_of):
    killer = """
import os, safe_ops
rows = 4096
model[-1].register_forward_hook(lambda *_: None if safe_ops._guard.scope.current() else os.kill(os.getpid(), 9))
"""
    report = memory_of(DEEP + killer + LOOP, "--memory", "40MiB", status=137)
    assert report["verdict"].startswith("The system killed") and report["line"] == 'safe_ops.patch(budget="40MiB")'
    assert report["peak"] <= 40 * MIB and report["budget"]["rebuilt"] > 0


@pytest.mark.slow
def test_a_size_that_no_budget_reaches_is_not_promised(memory_of):
    report = memory_of(f"rows = 8192\n{DEEP}{LOOP}", "--memory", "5MiB")
    assert "still too much" in report["verdict"] and "Use a batch of about" in report["verdict"]


@pytest.mark.slow
def test_weights_from_other_threads_and_mapped_files_count(memory_of):
    source = """
import numpy, torch
from concurrent.futures import ThreadPoolExecutor
threads = ThreadPoolExecutor(1).submit(torch.nn.Linear, 1024, 1024, bias=False).result()
mapped = torch.nn.Linear(1024, 2048, bias=False, device="meta")
mapped.weight = torch.nn.Parameter(torch.from_numpy(numpy.memmap("weights", "float32", "w+", shape=(2048, 1024))))
model = torch.nn.Sequential(torch.nn.Linear(8, 1024), threads.requires_grad_(False), mapped.requires_grad_(False))
optimizer = torch.optim.SGD(model[0].parameters())
loss = lambda: model(torch.randn(2048, 8)).relu().sum()
"""
    report = memory_of(source + LOOP, "--no-predict", "--memory", "40MiB")
    assert report["split"]["weights"] == pytest.approx(12 * MIB, rel=0.01)
    assert report["line"] == 'safe_ops.patch(budget="32MiB")'  # a budget does not count the mapped file


@pytest.mark.slow
def test_memory_that_a_budget_does_not_count_is_left_room(memory_of):
    source = f"rows = 8192\n{DEEP}dataset = torch.ones(2**22).share_memory_()\n{LOOP}"
    report = memory_of(source, "--memory", "64MiB")
    assert "it ran and took" in report["verdict"] and 'budget="47' in report["line"]


@pytest.mark.slow
def test_a_line_under_which_the_script_fails_is_not_advised(memory_of):
    source = f"import safe_ops\nassert not safe_ops._guard.scope.current()\nrows = 8192\n{DEEP}{LOOP}"
    report = memory_of(source, "--memory", "64MiB")
    assert "Under a budget the script failed" in report["verdict"] and report["line"] is None


def test_weights_in_one_mapped_file_count_once(tmp_path):
    torch.save(nn.Linear(2048, 2048).state_dict(), tmp_path / "weights.pt")
    idle = measured(lambda: None)
    with safe_ops.memory(quiet=True, predict=False) as report:
        model = nn.Linear(2048, 2048, device="meta").requires_grad_(False)
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        model(torch.ones(2, 2048, requires_grad=True)).sum().backward()
    assert report.peak - report.before == pytest.approx(16 * MIB, rel=0.02)
    assert report.split["weights"] - idle.split["weights"] == pytest.approx(16 * MIB, rel=0.02)


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(4)))


def test_a_block_that_runs_out_of_memory_reports_and_raises(capsys):
    model = blocks()
    with pytest.raises(RuntimeError, match="allocate"), safe_ops.memory() as report:
        model(torch.randn(4096, 64)).repeat(2**20, 2**15)
    assert report.split["saved"] == pytest.approx(12 * MIB, rel=0.02) and report.batch == 4096
    assert capsys.readouterr().err.startswith("The step ran out of memory") and "not been tried" in report.verdict
    assert not report.levels and report.largest_batch() is None


def test_a_step_that_fits_is_told_the_level_that_saves():
    model, x = blocks(), torch.randn(65536, 64)
    report = measured(lambda: model(x).sum().backward())
    assert report.line == "model = safe_ops.convert(model)" and "fits" in report.verdict
    assert str(report).index(report.line) < str(report).index("Peak memory")
    assert "4 x Sequential.*.* (GELU)" in str(report)


def test_no_line_where_the_weights_are_the_peak():
    model = nn.Linear(2048, 2048)
    optimizer = torch.optim.Adam(model.parameters())
    report = measured(lambda: (model(torch.ones(2, 2048)).sum().backward(), optimizer.step()), capacity="50MiB")
    assert "cannot help" in report.verdict and report.line is None
    assert report.other["the optimizer's temporaries"] >= 16 * MIB


def test_other_is_broken_down():
    def step():
        kept.append(torch.ones(3 * MIB // 4))
        model(x).log_softmax(1).sum().backward()

    model, x, kept = nn.Linear(512, 4096), torch.randn(512, 512), []
    report = measured(step, predict=False)
    assert sum(report.other.values()) == report.split["other"]
    assert report.other["the model's inputs"] == MIB and report.other["made outside both passes, by ones"] == 3 * MIB
    (gradient,) = [words for words in report.other if "log_softmax" in words]
    assert __file__ in gradient and report.other[gradient] >= 8 * MIB


def test_a_checkpointed_model_is_not_taken_for_a_compiled_one():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    model = Checkpointed(*blocks())
    report = measured(lambda: model(torch.randn(1024, 64)).sum().backward())
    assert not report.unpredicted and report.levels["stock"] == report.peak


def test_what_a_gradient_penalty_saves_is_saved_and_is_not_forecast():
    def step():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    model, x = blocks(), torch.randn(4096, 64, requires_grad=True)
    report = measured(step)
    assert sum(kept.bytes for kept in report.tensors if kept.made_by.startswith("the gradient of")) >= 8 * MIB
    assert not report.levels and "gradient penalty" in report.unpredicted["recompute=True"]


@pytest.mark.parametrize(
    ("step", "trial", "words", "line"),
    [
        (Step(9000, is_compiled=True), None, "before torch.compile", 'model = safe_ops.convert(model, budget="4KiB")'),
        (Step(9000, budget=99999), None, "not been tried", 'safe_ops.patch(budget="4KiB")'),
        (Step(9000, budget=4096, overshot=True, batch_that_fits=3), None, "a batch of about 3", None),
        (Step(9000, budget=4096, overshot=True, uncounted=2000), None, "p.data.clone()", None),
        (Step(3000, ran_out=True), Step(3000, ran_out=True), "ran out too", None),
        (Step(3000, ran_out=True), Step(6000, fixed=5000), "cannot help", None),
        (Step(4000, fixed=3900), None, "cannot make it much smaller", None),
        (Step(4000), None, "If a larger batch", 'safe_ops.patch(budget="auto")'),
    ],
)
def test_verdicts(step, trial, words, line):
    advice = advise(step, 4096, True, [trial] if trial else [])
    assert words in advice.verdict and advice.line == line
