"""A forward pass has the same bits with gradients and without, which DPO and PPO rely on."""

import contextlib

import pytest
import torch
from support import ACTIVATIONS, assert_same, function_of, growth, module_of, native
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.layers = nn.Sequential(
            *(nn.Conv1d(8, 8, 1), nn.GroupNorm(2, 8), module_of(nn, activation)),
            *(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8).eval(), nn.InstanceNorm1d(8)),
        )

    def forward(self, x):
        y = function_of(nn.functional, self.activation)(self.layers(x) * 3, inplace=True).clone()
        return function_of(nn.functional, self.activation)(y.add_(x, alpha=0.3).add_(x))


def frozen(model, x):
    return model.requires_grad_(False)(x)


PASSES = {
    "no_grad": torch.no_grad()(lambda model, x: model(x)),
    "inference_mode": torch.inference_mode()(lambda model, x: model(x)),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True),
    "frozen": frozen,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("way", ["patched", "converted"])
def test_every_way_to_run_a_forward_pass_gives_the_same_bits(way, activation, dtype):
    model, x = Block(activation).to(dtype), torch.randn(4, 8, 250, dtype=dtype)
    model = safe_ops.convert(model) if way == "converted" else model
    with safe_ops.patch() if way == "patched" else contextlib.nullcontext():
        expected = model(x)
        for name, run in PASSES.items():
            with growth(native.kernel_calls) as calls:
                assert_same({name: run(model, x)}, {name: expected})
            assert calls() > 0
