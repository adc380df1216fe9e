"""A strided shortcut conv saves the block input; the branch opens with an in-place ReLU on it."""

import torch
from torch import nn


def run(rewritten: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    m = nn.ModuleDict(
        dict(
            stem=nn.Conv2d(3, 4, 1),
            shortcut=nn.Sequential(nn.Conv2d(4, 6, 1, stride=2, bias=False), nn.BatchNorm2d(6)),
            branch=nn.Sequential(nn.ReLU(inplace=not rewritten), nn.Conv2d(4, 6, 3, stride=2, padding=1)),
        )
    )
    x = m.stem(torch.randn(2, 3, 6, 6))
    loss = (m.shortcut(x) + m.branch(x)).square().mean()
    loss.backward()
    return {
        "loss": loss.detach(),
        **{f"grad.{k}": p.grad for k, p in m.named_parameters()},
        **{f"buffer.{k}": b for k, b in m.named_buffers()},
    }
