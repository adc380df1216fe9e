"""The ways to start several processes that docs/recipes.md and docs/distributed.md name, over gloo on the loopback."""

import json
import socket
import sys

import pytest
from support import python_in

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")]

# Each rank writes down what its training step met. One that stock runs cannot take the gradient of the conflict.
LIGHTNING = """
import json, pathlib, sys
import lightning, torch, safe_ops

strategy, where = sys.argv[1:]

def survives_a_conflict():
    x = torch.zeros(2, requires_grad=True)
    try:
        return torch.autograd.grad(x.exp().add_(1).sum(), x)[0].tolist() == [1, 1]
    except RuntimeError:
        return False

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=1), torch.nn.ReLU(), torch.nn.Linear(3, 1))

    def setup(self, stage):
        if where == "setup":
            safe_ops.patch()

    def training_step(self, batch):
        loss = self.net(batch + self.global_rank).square().mean()
        met = {"patched": survives_a_conflict(), "mean": self.net[0].running_mean[0].item()}
        pathlib.Path(f"rank{self.global_rank}.json").write_text(json.dumps(met))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

if __name__ == "__main__":
    module = Module()
    if where in ("main", "synchronized"):
        safe_ops.patch()
    if where == "synchronized":
        safe_ops.convert(module)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, sync_batchnorm=where == "synchronized", max_epochs=1, **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.zeros(16, 3), batch_size=4))
"""

ACCELERATE = """
import json
import accelerate, torch
from safe_ops._tools import measure

accelerator = accelerate.Accelerator(cpu=True)
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(32, 2, 128, dropout=0.0, batch_first=True)
model = accelerator.prepare(torch.nn.Sequential(torch.nn.TransformerEncoder(layer, 8), torch.nn.Linear(32, 4)))
torch.manual_seed(accelerator.process_index)
step = measure.training_step(model, torch.randn(16, 128, 32))
peak = measure.held_by(model) + max(measure.peak_memory(step, accelerator.device) for _ in range(2))
gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()]).tolist()
with open(f"rank{accelerator.process_index}.json", "w") as file:
    json.dump({"peak": peak, "gradients": gradients}, file)
accelerator.end_training()
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs Python with these arguments beside a train.py, and gives what its two ranks wrote."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def call(script, *arguments):
        (tmp_path / "train.py").write_text(script)
        result = python_in(tmp_path, *arguments)
        assert result.returncode == 0, result.stderr
        return [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]

    return call


@pytest.mark.parametrize(
    ("command", "patched"),
    [
        ("train.py ddp_spawn setup", [True, True]),
        ("train.py ddp_notebook setup", [True, True]),
        ("train.py ddp_spawn main", [False, False]),
        ("-m safe_ops run train.py ddp nowhere", [True, False]),
    ],
)
def test_which_of_lightnings_ranks_are_patched(launch, command, patched):
    pytest.importorskip("lightning")
    ranks = launch(LIGHTNING, *command.split())
    assert ranks == [{"patched": patched[rank], "mean": rank} for rank in (0, 1)]


def test_lightnings_ddp_patches_every_rank_and_synchronizes_a_converted_module(launch):
    pytest.importorskip("lightning")
    assert launch(LIGHTNING, "train.py", "ddp", "synchronized") == [{"patched": True, "mean": 0.5}] * 2


def test_each_of_torchruns_ranks_keeps_the_budget_under_accelerate(launch):
    pytest.importorskip("accelerate")

    def torchrun(*words):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        return launch(ACCELERATE, "-m", "torch.distributed.run", *options, *words, "train.py")

    stock = torchrun()[0]
    budget = stock["peak"] // 2
    for rank in torchrun("-m", "safe_ops", "run", f"--budget={budget}"):
        assert rank["peak"] <= budget
        assert rank["gradients"] == pytest.approx(stock["gradients"], rel=1e-5, abs=1e-6)
