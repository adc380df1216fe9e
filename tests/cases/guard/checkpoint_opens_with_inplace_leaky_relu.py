"""Non-reentrant checkpoint saves its input for the replay; the segment's first op, an in-place
LeakyReLU, overwrites it."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def run(rewritten: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    m = nn.ModuleDict(
        dict(
            stem=nn.Linear(4, 6),
            segment=nn.Sequential(nn.LeakyReLU(0.2, inplace=not rewritten), nn.Linear(6, 3)),
        )
    )
    loss = checkpoint(m.segment, m.stem(torch.randn(5, 4)), use_reentrant=False).square().mean()
    loss.backward()
    return {
        "loss": loss.detach(),
        **{f"grad.{k}": p.grad for k, p in m.named_parameters()},
    }
