"""A residual network that stock PyTorch cannot train, and ways to train it, on scikit-learn's digits."""

import argparse
import sys
import time
from types import ModuleType

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from tqdm import tqdm

import safe_ops
from safe_ops._tools.cli.info import facts
from safe_ops._tools.measure import held_by, peak_memory

WIDTH, BLOCKS, BATCH = 32, 4, 128
MIB = 2**20
BUDGET = 8 * MIB
BUDGETED = f'convert(budget="{BUDGET // MIB}MiB")'


class Block(torch.nn.Module):
    def __init__(self, nn: ModuleType, clone: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.relu = nn.ReLU(inplace=True)
        self.clone = clone

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.norm(self.conv(x)))
        if self.clone:
            out = out.clone()  # the usual workaround
        out += x  # overwrites what stock's ReLU has saved
        return out


def network(nn: ModuleType, clone: bool = False) -> torch.nn.Module:
    """The same weights every time, from either `torch.nn` or `safe_ops.nn`."""
    torch.manual_seed(0)
    stem = nn.Conv2d(1, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True)
    blocks = [Block(nn, clone) for _ in range(BLOCKS)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * WIDTH, 10))


def digits() -> list[Tensor]:
    """Training images, held-out images, and their labels."""
    data = load_digits()
    images, labels = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1), torch.tensor(data.target)
    training, held_out = train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=data.target)
    return [images[training], images[held_out], labels[training], labels[held_out]]


def backpropagate(model: torch.nn.Module, images: Tensor, labels: Tensor) -> None:
    torch.nn.functional.cross_entropy(model(images), labels).backward()


def train(name: str, model: torch.nn.Module, data: list[Tensor], epochs: int) -> tuple[float, float, int]:
    """Returns the held-out accuracy, the seconds that training took, and the peak bytes of one step.

    The peak includes the weights and their gradients, as a budget does.
    """
    images, held_out, labels, held_out_labels = data
    shuffle = torch.Generator().manual_seed(0)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images), generator=shuffle).split(BATCH)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
    start = time.perf_counter()
    for batch in tqdm(batches, f"{name:26}", unit="step"):
        optimizer.zero_grad()
        backpropagate(model, images[batch], labels[batch])
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        accuracy = (model.eval()(held_out).argmax(1) == held_out_labels).float().mean().item()
    held = held_by(model)
    peak = peak_memory(lambda: backpropagate(model.train(), images[:BATCH], labels[:BATCH]), images.device)
    return accuracy, seconds, held + peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    data = digits()
    print("A residual network with ReLU followed by `+=`, on stock PyTorch:")
    try:
        backpropagate(network(torch.nn), data[0][:BATCH], data[2][:BATCH])
    except RuntimeError as error:
        print(f"  RuntimeError: {str(error).partition(':')[0]}\n", flush=True)

    models = {
        "stock, with clone()": network(torch.nn, clone=True),
        "from safe_ops import nn": network(safe_ops.nn),
        "safe_ops.convert(model)": safe_ops.convert(network(torch.nn)),
        BUDGETED: safe_ops.convert(network(torch.nn), budget=BUDGET),
    }
    results = {name: train(name, model, data, epochs) for name, model in models.items()}
    _, stock_seconds, stock_peak = results["stock, with clone()"]
    print(f"\n{'':26} accuracy {'time':>16} {'peak memory':>19}")
    for name, (accuracy, seconds, peak) in results.items():
        print(
            f"{name:26} {accuracy:8.1%} {seconds:6.1f} s ({seconds / stock_seconds:.2f}x)"
            f" {peak / MIB:7.1f} MiB ({peak / stock_peak:.2f}x)"
        )
    print(f"\nWith a budget of {BUDGET / MIB:.1f} MiB, the allocator's peak was {results[BUDGETED][2] / MIB:.1f} MiB.")
    print(f"CPU kernels: {facts()['CPU kernels']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
