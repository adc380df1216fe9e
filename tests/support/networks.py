"""Networks for the tests of convert() that neither torchvision nor timm has."""

import torch
import torch.nn.functional as F
from torch import nn


def double_conv(inputs, outputs):
    first = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    second = [nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*first, *second)


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.down = nn.ModuleList(map(double_conv, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(double_conv(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(layer(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, layer in zip(self.grow, self.up, strict=True):
            x = layer(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def dcgan():
    """A generator followed by its discriminator, for input of shape (N, 16, 1, 1)."""
    layers = []
    for inputs, outputs in [(16, 64), (64, 32), (32, 16), (16, 8)]:
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
    layers += [nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh(), nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for inputs in (8, 16, 32):
        layers += [nn.Conv2d(inputs, 2 * inputs, 4, 2, 1), nn.BatchNorm2d(2 * inputs), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(64, 1, 2), nn.Sigmoid())


class Awkward(nn.Module):
    """A 1-D network with a pre-activation block, a BatchNorm output that has two users, and control flow."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(4, 4, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x, scale=1.0):
        x = x + self.convs[0](F.relu(self.norms[0](x)))
        shared = self.norms[1](x)
        x = self.convs[1](torch.relu(shared)) * shared
        for _ in range(1 if x.mean() > 0 else 2):
            out = self.norms[2](self.convs[2](x))
            out += x
            x = self.relu(out)
        return x * scale


class Tagger(nn.Module):
    """It takes keywords, and gives a dictionary."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 32)
        self.body = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 5))

    def forward(self, tokens, mask):
        return {"scores": self.body(self.words(tokens) * mask.unsqueeze(-1))}


def tagger():
    inputs, tags = {"tokens": torch.randint(50, (8, 32)), "mask": torch.ones(8, 32)}, torch.randint(5, (8, 32))
    return Tagger(), inputs, lambda output: F.cross_entropy(output["scores"].mT, tags)


def boxes():
    from torchvision.models import detection

    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)
    target = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}
    return model, ([torch.rand(3, 64, 64), torch.rand(3, 64, 64)], [target, target])
