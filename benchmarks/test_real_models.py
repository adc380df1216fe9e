"""Whole training steps of real models, with their heads, losses and optimizer. All but the U-Net are downloaded."""

import functools
import operator
from pydoc_data.topics import topics

import monai
import peft
import pytest
import timm
import torch
import transformers
from publish import AS_CHECKPOINT, TIGHTER
from support.budgets import UNMET

from safe_ops._tools.bench.models import Race
from safe_ops._tools.bench.race import CHECKPOINT, OURS, STOCK
from safe_ops._tools.bench.workloads import Workload

ADAMW = functools.partial(torch.optim.AdamW, lr=0, fused=True)  # it does the same work at any learning rate
OWN_LOSS = operator.attrgetter("loss")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def text(name, batch, length):
    """Some of Python's reference manual, since English is what these weights were trained on."""
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenize(" ".join(topics["specialnames"].split()), verbose=False).input_ids
    return torch.tensor(tokens[: batch * length]).view(batch, length)


def language_model(name, lora=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05))
    tokens = text(name, 4, 512)
    return Workload(model, (), {"input_ids": tokens, "labels": tokens}, OWN_LOSS, ADAMW)


def bert(name="google-bert/bert-base-uncased"):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Workload(model, (), {"input_ids": text(name, 16, 128), "labels": torch.randint(2, (16,))}, OWN_LOSS, ADAMW)


def resnet():
    loss = functools.partial(torch.nn.functional.cross_entropy, target=torch.randint(1000, (32,)))
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return Workload(model, (torch.randn(32, 3, 224, 224),), {}, loss, ADAMW)


def unet():
    """A network for segmenting CT scans, on eight patches with a Dice loss."""
    model = monai.networks.nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    scans, masks = torch.randn(8, 1, 96, 96, 96), torch.randint(2, (8, 1, 96, 96, 96), dtype=torch.uint8)
    loss = functools.partial(monai.losses.DiceLoss(to_onehot_y=True, softmax=True), target=masks)
    return Workload(model, (scans,), {}, loss, ADAMW)


JOBS = {
    "smollm2": ("SmolLM2-135M", functools.partial(language_model, SMOLLM2)),
    "smollm2_lora": ("SmolLM2-135M with LoRA", functools.partial(language_model, SMOLLM2, lora=True)),
    "gpt2": ("GPT-2", functools.partial(language_model, "openai-community/gpt2")),
    "bert": ("BERT-base", bert),
    "resnet50": ("ResNet-50", resnet),
    "unet": ("3-D U-Net", unet),
}


@pytest.mark.published("real")
@pytest.mark.filterwarnings(f"ignore:{UNMET}")
@pytest.mark.parametrize("name", JOBS)
def test_real_model(report, record, rounds, name):
    title, make = JOBS[name]
    torch.manual_seed(0)
    race = Race(title, make(), [STOCK, OURS, CHECKPOINT])
    floor = race.resting + sum(weight.nbytes for weight in race.trained)  # with the gradients: no budget can go lower
    race.add_budgets({AS_CHECKPOINT: race.peaks[CHECKPOINT], TIGHTER: (race.peaks[CHECKPOINT] + floor) // 2})
    _, _, checkpointed, budgeted, _ = results = race.run(rounds, "warm")
    record(results)
    report(
        "real models: a budget's time against checkpointing", checkpointed.speedup / budgeted.speedup, "at most 0.95"
    )
    assert not budgeted.is_over_budget
