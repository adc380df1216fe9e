"""An out-of-place ReLU saves its output; += of a position code overwrites it."""

import torch
from torch import nn


def run(rewritten: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    m = nn.ModuleDict(
        dict(
            stem=nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
            head=nn.Conv2d(4, 2, 1),
        )
    )
    features = m.stem(torch.randn(2, 3, 4, 5))
    code = torch.arange(80.0).view(1, 4, 4, 5).sin()
    if rewritten:
        features = features + code
    else:
        features += code
    loss = m.head(features).square().mean()
    loss.backward()
    return {
        "loss": loss.detach(),
        **{f"grad.{k}": p.grad for k, p in m.named_parameters()},
        **{f"buffer.{k}": b for k, b in m.named_buffers()},
    }
