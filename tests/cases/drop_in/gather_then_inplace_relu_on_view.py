"""A row lookup saves the conv output; an in-place ReLU on a flat view overwrites it. x[rows] no
longer saves x, so the lookup here is gather, which does."""

import torch
from torch import nn


def run(rewritten: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    m = nn.ModuleDict(
        dict(
            fuse=nn.Conv2d(3, 4, 1),
            pair=nn.Conv2d(8, 2, 1),
            head=nn.Sequential(nn.ReLU(inplace=not rewritten), nn.Linear(36, 5)),
        )
    )
    objects = m.fuse(torch.randn(3, 3, 3, 3))
    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    ends = [objects.gather(0, rows.view(9, 1, 1, 1).expand(9, 4, 3, 3)) for rows in pairs.T]
    relations = m.pair(torch.cat(ends, 1))
    loss = m.head(objects.view(3, -1)).square().mean() + relations.square().mean()
    loss.backward()
    return {
        "loss": loss.detach(),
        **{f"grad.{k}": p.grad for k, p in m.named_parameters()},
    }
