"""ReLU saves its output; a fusion step assigns new values to the rows of each sample."""

import torch
from torch import nn


def run(rewritten: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    m = nn.ModuleDict(
        dict(
            stem=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU()),
            image=nn.Linear(3, 8),
            head=nn.Linear(8, 2),
        )
    )
    points = m.stem(torch.randn(12, 4))
    if rewritten:
        points = points.clone()
    owner = torch.arange(12) % 2
    for sample in range(2):
        rows = owner == sample
        points[rows] = points[rows] + m.image(torch.randn(6, 3))
    loss = m.head(points).square().mean()
    loss.backward()
    return {
        "loss": loss.detach(),
        **{f"grad.{k}": p.grad for k, p in m.named_parameters()},
        **{f"buffer.{k}": b for k, b in m.named_buffers()},
    }
