"""Trains a transformer on stock PyTorch, and again in half that memory, with whichever safe_ops is installed.

It fails unless each step's peak is within the budget, tensors were rebuilt, and each step's gradients are stock's.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import safe_ops
from safe_ops._native.loader import native
from safe_ops._tools import measure

STEPS, MIB = 3, 2**20


def transformer() -> nn.Module:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 8), nn.Linear(64, 10))


def train(model: nn.Module, batches: Tensor) -> Iterator[int]:
    """Yields each step's peak, with the weights, while the model holds that step's gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        yield measure.held_by(model) + measure.peak_memory(measure.training_step(model, batch), batch.device)
        optimizer.step()


def main() -> None:
    stock, ours, batches = transformer(), transformer(), torch.randn(STEPS, 8, 128, 64)
    expected = [(peak, [weight.grad for weight in stock.parameters()]) for peak in train(stock, batches)]
    stock_peak = min(peak for peak, _ in expected)
    budget, peaks = stock_peak // 2, []
    safe_ops.convert(ours, budget=budget)
    for peak, (_, gradients) in zip(train(ours, batches), expected, strict=True):
        torch.testing.assert_close([weight.grad for weight in ours.parameters()], gradients)
        peaks.append(peak)
    report = (
        f"torch {torch.__version__}: a peak of {max(peaks) / MIB:.1f} MiB in a budget of {budget / MIB:.1f}, "
        f"where stock takes {stock_peak / MIB:.1f}, with {native.rebuilds()} rebuilds and stock's gradients"
    )
    if max(peaks) > budget or not native.rebuilds():
        raise SystemExit(f"The budget did not do its work. {report}")
    print(report)


if __name__ == "__main__":
    main()
