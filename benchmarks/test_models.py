"""Inference, resident memory and scaling, against stock."""

import copy
import subprocess
import sys

import pytest
import torch

import safe_ops
from safe_ops._tools import measure
from safe_ops._tools.bench import models, workloads
from safe_ops._tools.bench.race import OURS, STOCK

CPU, IMAGES = torch.device("cpu"), (16, 3, 224, 224)
CLASSIFIERS = ("resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121")


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_inference(time_against_stock, report, name, batch):
    race = models.Race(name, workloads.load(name, (batch, *IMAGES[1:])), [OURS, STOCK], training=False)
    shares = time_against_stock(race.steps, rounds=101 if batch == 1 else 11)
    report(f"{name}: inference time at batch {batch}", shares[OURS], "at most 1")


@pytest.mark.parametrize(("name", "target"), [("resnet50", 0.85), ("mobilenet_v2", 0.45)])
def test_patch_alone(require, name, target):
    step = measure.training_step(workloads.load(name, None).model, torch.randn(IMAGES))
    step()
    stock = measure.peak_memory(step, CPU)
    with safe_ops.patch():
        require({f"{name} under patch(): peak memory": (measure.peak_memory(step, CPU) / stock, target)})


RESIDENT = """
import re, sys, torch, safe_ops
from safe_ops._tools.bench import workloads
def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
model = workloads.load(sys.argv[1], None).model
model = safe_ops.convert(model) if sys.argv[2] == "converted" else model
model(torch.randn(2, 3, 32, 32)).sum().backward()
before = status("VmRSS")
for _ in range(2):
    model(torch.randn(16, 3, 224, 224)).square().mean().backward()
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_resident_memory(report, name):
    ours, stock = (
        int(subprocess.check_output([sys.executable, "-c", RESIDENT, name, kind])) for kind in ("converted", "stock")
    )
    report(f"{name}: growth of resident memory, default allocator", ours / stock, "none")


def test_ten_times_the_layers(time_against_stock, report):
    block = workloads.load("resnet18", None).model.layer1[0]
    x = torch.randn(4, 64, 14, 14)

    def step(depth):
        return measure.training_step(safe_ops.convert(torch.nn.Sequential(*map(copy.deepcopy, [block] * depth))), x)

    shares = time_against_stock({OURS: step(200), STOCK: step(20)})
    report("200 residual blocks against 20: time for each", shares[OURS] / 10, "1")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "channels_last"])
def test_ten_times_the_elements(time_against_stock, report, layout):
    layer = safe_ops.nn.BatchNormAct(64)

    def step(batch):
        x = torch.randn(batch, 64, 112, 112).contiguous(memory_format=layout).requires_grad_()
        return lambda: torch.autograd.grad(layer(x), x, x.detach())

    shares = time_against_stock({OURS: step(160), STOCK: step(16)})
    report(f"514 MB of BatchNorm + ReLU against 51 MB, {layout}: time for each byte", shares[OURS] / 10, "1")
