"""The discriminator saves its weights for the generator loss; fused Adam steps them before that
backward."""

import torch
from torch import nn
from torch.nn import functional as F


def run(rewritten: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    m = nn.ModuleDict(
        dict(
            gen=nn.Sequential(nn.Linear(4, 6), nn.Tanh()),
            disc=nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1)),
        )
    )
    optimizer = torch.optim.Adam(m.disc.parameters(), lr=0.05, fused=True)
    real, fake = torch.randn(8, 6), m.gen(torch.randn(8, 4))
    disc_loss = F.softplus(-m.disc(real)).mean() + F.softplus(m.disc(fake.detach())).mean()
    loss = F.softplus(-m.disc(fake)).mean()
    disc_loss.backward(retain_graph=True)
    if rewritten:
        loss.backward(inputs=list(m.gen.parameters()))
        optimizer.step()
    else:
        optimizer.step()
        own = [p.grad.clone() for p in m.disc.parameters()]
        loss.backward()
        for p, grad in zip(m.disc.parameters(), own):
            p.grad = grad  # drop the generator loss's share, which the next zero_grad would clear
    return {
        "loss": loss.detach(),
        **{f"grad.{k}": p.grad for k, p in m.named_parameters()},
        **{f"param.{k}": p.detach() for k, p in m.named_parameters()},
    }
