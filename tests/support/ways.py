"""A small network in each of the ways that safe_ops can reach it, to be compared with its stock twin."""

import contextlib

import pytest
import torch

import safe_ops
from support import native, seeded, state_and_gradients

each_way = pytest.mark.parametrize("way", ["modules", "converted", "patched"])


class Block(torch.nn.Module):
    def __init__(self, nn, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU6(inplace=True)
        )
        self.conv = nn.Conv2d(width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm(self.conv(self.body(x)))
        out += x
        return self.relu(out)


class Net(torch.nn.Module):
    def __init__(self, nn=torch.nn, width=4, depth=1):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.SiLU())
        self.blocks = nn.Sequential(*[Block(nn, width) for _ in range(depth)])
        self.head = nn.Sequential(nn.LeakyReLU(0.2), nn.Conv2d(width, 2, 1), nn.Hardswish())

    def forward(self, x):
        return self.head(self.blocks(self.stem(x))).mean((2, 3))


def randomized(model, dtype=torch.float64):
    """The same weights on every call, with gammas of both signs."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(seeded(parameter.shape, generator, torch.float32) / 2)
    return model.to(dtype)


def build(way, kind=Net, dtype=torch.float64, **options):
    model = randomized(kind(safe_ops.nn if way == "modules" else torch.nn, **options), dtype)
    return safe_ops.convert(model) if way == "converted" else model


def scope(way):
    return safe_ops.patch() if way == "patched" else contextlib.nullcontext()


@contextlib.contextmanager
def on_kernels(way):
    """`scope`, for code that must reach a native kernel."""
    before = native.kernel_calls()
    with scope(way):
        yield
    assert way == "stock" or native.kernel_calls() > before, "no native kernel ran"


def images(count=4, size=6, dtype=torch.float64, seed=2):
    return seeded((count, 3, size, size), torch.Generator().manual_seed(seed), dtype)


def step(model, x, call=None):
    """Forward and backward. Returns all that they produce."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    output = (model if call is None else call)(x)
    output.square().sum().backward()
    results = {"output": output, "input.grad": x.grad, **state_and_gradients(model)}
    return {name: value.detach().clone() for name, value in results.items()}


def assert_agree(actual, expected):
    """For float64 results."""
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
