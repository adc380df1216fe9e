"""Random training steps that stock runs with no error, for comparing peak memory and gradients."""

import contextlib
import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


def convolution(rng, trained=True):
    return nn.Conv2d(WIDTH, WIDTH, rng.choice([1, 3]), padding="same").requires_grad_(trained)


def size_of(x):
    return x.shape[2:]


# Each gives a layer and what is done with it. All keep the shape.
LAYERS = {
    "convolution": lambda rng: (convolution(rng), lambda m, x: m(x)),
    "frozen": lambda rng: (convolution(rng, trained=False), lambda m, x: m(x)),
    "linear": lambda rng: (nn.Linear(WIDTH, WIDTH), lambda m, x: m(x.movedim(1, -1)).movedim(-1, 1)),
    "batch_norm": lambda rng: (nn.BatchNorm2d(WIDTH).train(rng.random() < 0.7), lambda m, x: m(x)),
    "group_norm": lambda rng: (nn.GroupNorm(rng.choice([1, 4, WIDTH]), WIDTH), lambda m, x: m(x)),
    "activation": lambda rng: (
        rng.choice([nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Softplus, nn.PReLU])(),
        lambda m, x: m(x.float()),
    ),
    "block": lambda rng: (
        nn.Sequential(convolution(rng), nn.BatchNorm2d(WIDTH), rng.choice([nn.ReLU, nn.SiLU])(inplace=True)),
        lambda m, x: m(x) + x,
    ),
    "gate": lambda rng: (convolution(rng), lambda m, x: x * m(x).sigmoid()),
    "by_hand": lambda rng: (None, lambda m, x: x * x.float().pow(2).mean(1, keepdim=True).add(0.1).rsqrt()),
    "dropout": lambda rng: (nn.Dropout(0.2), lambda m, x: m(x)),
    "softmax": lambda rng: (None, lambda m, x: x.float().log_softmax(1)),
    "pool": lambda rng: (rng.choice([nn.MaxPool2d, nn.AvgPool2d])(3, 1, 1), lambda m, x: m(x)),
    "down_and_up": lambda rng: (convolution(rng), lambda m, x: F.interpolate(m(F.max_pool2d(x, 2)), size_of(x))),
    "up_and_down": lambda rng: (
        convolution(rng),
        lambda m, x: F.adaptive_avg_pool2d(m(F.interpolate(x, scale_factor=1.5)), size_of(x)),
    ),
    "joined": lambda rng: (nn.Conv2d(2 * WIDTH, WIDTH, 1), lambda m, x: m(torch.cat([x, x.sin()], 1))),
    "gathered": lambda rng: (None, lambda m, x: x.index_select(1, torch.arange(2 * WIDTH) % WIDTH).sin()[:, ::2] + x),
    "wide": lambda rng: (nn.Conv2d(WIDTH, 6 * WIDTH, 1), lambda m, x: logged(m(x))),
}


def logged(wide):
    size = wide.norm()
    part = (wide[:, :WIDTH] * 2).sin()
    size.item()
    return part


class Network(nn.Module):
    """After a layer it may log a statistic, start a branch that it drops later, or keep the output."""

    def __init__(self, rng):
        super().__init__()
        self.story = [
            (rng.choice(list(LAYERS)), rng.choice(["log", "branch", "keep", "keep detached", *[None] * 6]))
            for _ in range(rng.randint(3, 10))
        ]
        layers, self.calls = zip(*(LAYERS[name](rng) for name, _ in self.story), strict=True)
        self.first, self.layers = convolution(rng), nn.ModuleList(layers)

    def forward(self, x):
        kept, branch, x = [], None, self.first(x)
        for layer, call, (_, aside) in zip(self.layers, self.calls, self.story, strict=True):
            x, branch = call(layer, x), None
            if aside == "log":
                x.square().mean().item()
            elif aside == "branch":
                branch = (x * 2).cos().sum()
            elif aside:
                kept.append(x if aside == "keep" else x.detach())
        return x, kept, branch


class Training:
    def __init__(self, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.model, self.x = Network(rng), torch.randn(4, WIDTH, 32, 32, requires_grad=True)
        self.passes = rng.choice(["one", "one", "retain_graph", "create_graph"])
        self.autocast = rng.random() < 0.3

    def __repr__(self):
        return f"{self.model.story}, {self.passes}, autocast={self.autocast}"

    def step(self, model, context=contextlib.nullcontext):
        """Returns the gradients."""
        torch.manual_seed(0)
        inputs = [self.x, *(p for p in model.parameters() if p.requires_grad)]
        with context():
            with torch.autocast("cpu", enabled=self.autocast):
                y, _kept, _ = model(self.x)
                loss = y.float().sin().mean()
            del y
            if self.passes == "retain_graph":
                torch.autograd.grad(loss, self.x, retain_graph=True)
            elif self.passes == "create_graph":
                loss = loss + torch.autograd.grad(loss, self.x, create_graph=True)[0].square().sum() * 1e3
            return torch.autograd.grad(loss, inputs)
