"""Bytes and work grow linearly with the number of steps, and what is only read is never copied."""

import subprocess
import sys

import pytest
import torch
from support import CPU, growth, held_bytes, leaf, native

import safe_ops
from safe_ops import functional as F
from safe_ops._tools import measure


def stepwise_lstm(steps):
    lstm, state, x, loss = safe_ops.convert(torch.nn.LSTM(32, 32)), None, torch.randn(1, 2, 32), 0
    for _ in range(steps):
        out, state = lstm(x, state)
        loss = loss + out.sum()
    return loss


class Rows(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.linear, self.act = library.Linear(16, 16), library.ReLU6(inplace=True)

    def forward(self, steps):
        buffer, previous = torch.zeros(steps, 4, 16), torch.zeros(4, 16)
        for t in range(steps):
            buffer[t] = self.linear(previous.clone())
            previous = self.act(buffer[t])
        return buffer.sum()


def rows_that_feed_the_next(steps):
    buffer = leaf(steps, 16) * 1
    for t in range(1, steps):
        F.add_(buffer[t], buffer[t - 1].sin())
    return buffer.sum()


def residual_stream(steps):
    h = leaf(16) * 1
    for _ in range(steps):
        F.add_(h, h.sin(), 0.01)
    return h.sum()


@safe_ops.guard()
def weight_clipped_through_data(steps):
    weight, h = leaf(16, 16), leaf(1, 16)
    for _ in range(steps):
        weight.data.clamp_(-0.2, 0.2)
        h = h @ weight
    return h.sum()


@safe_ops.guard()
def rows_written_through_data(steps):
    buffer, weight, loss = torch.zeros(steps, 16), leaf(16), 0
    for t in range(steps):
        buffer.data[t] = t
        loss = loss + (buffer[t] * weight).sum()
    return loss


def writes_beside_live_graphs(steps):
    kept, other = [F.relu_(leaf(4).tanh()) for _ in range(steps)], torch.zeros(4)
    for _ in range(steps):
        other[torch.tensor([0])] = 1.0
        other.unsqueeze_(0).squeeze_(0)
    return torch.stack(kept).sum()


LOOPS = {
    "converted_rows": lambda steps: safe_ops.convert(Rows(torch.nn))(steps),
    "our_rows": lambda steps: Rows(safe_ops.nn)(steps),
    **{
        loop.__name__: loop
        for loop in (
            *(stepwise_lstm, rows_that_feed_the_next, residual_stream, writes_beside_live_graphs),
            *(weight_clipped_through_data, rows_written_through_data),
        )
    },
}


@pytest.mark.parametrize("loop", LOOPS)
def test_ten_times_the_steps_cost_ten_times_as_much(loop, monkeypatch):
    visits, listing = [], safe_ops._torch.raw_saved_tensors
    monkeypatch.setattr(safe_ops._torch, "raw_saved_tensors", lambda node: visits.append(1) or listing(node))

    def cost(steps):
        losses = []
        with growth(native.bytes_copied) as copied, growth(visits.__len__) as visited:
            held = held_bytes(lambda: losses.append(LOOPS[loop](steps)))
            losses[0].backward()
        return {"held": held, "copied": copied(), "nodes visited": visited()}

    small, large = cost(40), cost(400)
    assert all(large[name] <= 12 * small[name] for name in small), (small, large)


def test_a_stepwise_lstm_copies_nothing_and_takes_stocks_memory(monkeypatch):
    with growth(native.bytes_copied) as copied:
        ours = measure.peak_memory(lambda: stepwise_lstm(50).backward(), CPU)
    monkeypatch.setattr(safe_ops, "convert", lambda model: model)
    assert copied() == 0 and ours <= measure.peak_memory(lambda: stepwise_lstm(50).backward(), CPU)


def test_a_converted_model_copies_no_buffer_for_a_write_to_one_row():
    with growth(native.bytes_copied) as copied:
        LOOPS["converted_rows"](50).backward()
    assert copied() == 0


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_the_saving_does_not_depend_on_which_convolution_kernel_runs(threads):
    """On one thread and below batch 16, a 1x1 convolution runs a kernel that takes a mutable pointer to its input."""
    model = safe_ops.convert(pytest.importorskip("torchvision.models.resnet").Bottleneck(32, 8))
    model = safe_ops.convert(torch.nn.Sequential(torch.nn.BatchNorm2d(32), torch.nn.ReLU(), model, model))
    with growth(native.bytes_copied) as copied:
        each = [held_bytes(lambda x=torch.randn(n, 32, 16, 16): model(x)) / n for n in (15, 16)]  # noqa: B008
    assert each[0] < 1.01 * each[1] and copied() == 0


DEEP = """
import threading, torch, safe_ops, safe_ops.functional as F
from torch.nn.functional import batch_norm

def chain(step):
    h = torch.randn(4, 2, requires_grad=True) * 1
    for _ in range(20_000):
        h = step(h)

def main():
    chain(lambda h: F.relu_(h.tanh()))
    chain(lambda h: (F.relu_((y := h.tanh())[:1]), y)[1])
    with safe_ops.patch():
        chain(lambda h: h.tanh().mul_(2))
        chain(lambda h: batch_norm(h, None, None, training=True).add_(h).relu_())
        chain(lambda h: torch.cat([h, h]).chunk(2)[0].mul_(0.5))
    print("freed")

threading.stack_size(1 << 20)
threading.Thread(target=main).start()
"""


@pytest.mark.slow
def test_freeing_a_long_graph_needs_no_deep_stack():
    result = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "freed\n"), result.stderr
