"""Random programs of views, writes, hooks, custom Functions, checkpoints and differentiable ops.

A program can be run as written, or as its own oracle. The oracle runs on stock PyTorch, and clones whatever is saved or
kept. Where stock forbids writing to a view, it makes an equivalent tensor that may be written.
"""

import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from . import ACTIVATIONS, function_of, seeded
from .rules import CHEAP, PRODUCTS

SHAPES = [(4, 4), (4, 4), (2, 4, 1), (1, 2, 4), (4, 1, 2), (2, 4, 1, 1), (1, 2, 1, 4)]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x / 4

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0] / 2


class KeepsOnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, clone):
        ctx.x = x.detach().clone() if clone else x.detach()
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.x.cos(), None


class ReturnsItsOwnView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, clone):
        view = (x / 2).flatten().view(x.shape)
        return view.clone() if clone else view

    @staticmethod
    def backward(ctx, dy):
        return dy * 0.7, None  # not the true derivative, so that skipping this node shows


class Sine(torch.nn.Module):
    def forward(self, x):
        return x.sin()


def batch_norm(a, b):
    # Stock's own gradient is wrong for some 4-D strides with dimensions of size 1, so it is no oracle there.
    # test_batch_norm_contract.py holds ours to the formula, and test_activations.py to stock's strides.
    rows = a if a.dim() < 4 and a.numel() > a.shape[1] else a.reshape(-1, 1).repeat(1 + (a.numel() == 1), 1)
    weight = b.flatten()[:1].cos().expand(rows.shape[1]) * 1
    bias = torch.full_like(weight, 0.1)  # or rounding would decide which side of a kink a constant channel is on
    normalized = F.batch_norm(rows, None, None, weight, bias, training=True, eps=0.1)
    return normalized if rows is a else normalized[: a.numel()].view(a.shape)


def aliased(a, b):
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


class Program:
    """Each step takes two tensors of one shape, and gives a tensor or a list of them."""

    def __init__(self, seed, oracle=False):
        self.choices, self.oracle = random.Random(seed), oracle
        generator, shape = torch.Generator().manual_seed(seed), self.choices.choice(SHAPES)
        self.leaves = [seeded(shape, generator).requires_grad_() for _ in range(2)]
        self.seen = []  # a list for each hook, of all that it was shown
        self.views = []  # of custom Functions and backward hooks, or the oracle's stand-ins
        self.hooked_modules = []
        self.used = set()  # the names of the steps

    def forward(self, steps):
        self.pool = pool = [x * 1 for x in self.leaves]
        if pool[0].dim() == 4 and self.choices.random() < 0.5:
            pool[0] = pool[0].to(memory_format=torch.channels_last)
        for _ in range(self.choices.randint(2, 14)):
            a = self.choices.choice(pool[-3:] if self.choices.random() < 0.6 else pool)
            b = self.choices.choice([tensor for tensor in pool if tensor.shape == a.shape])
            step = self.choices.choice(self.choices.choice(steps))
            self.used.add(step.__name__)
            result = step(self, a, b)
            pool += [each for each in (result if isinstance(result, list) else [result]) if each is not a]
        return sum((tensor * 0.3).cos().sum() for tensor in pool)

    def backward(self, loss):
        """Every value and derivative, and the strides of the values."""
        grad = torch.autograd.grad
        first = grad(loss, self.leaves, retain_graph=True)
        again = grad(loss, self.leaves, create_graph=True)
        second = grad(sum(g.sin().sum() for g in again), self.leaves, retain_graph=True, materialize_grads=True)
        # A partial pass frees only the nodes that it runs.
        last = [*grad(loss, self.leaves[1])]
        # Reshaping a Function's view adds a detour, whose node is freed as that of any write to a view is.
        candidates = self.leaves[:1] if self.views and "reshaped_in_place" in self.used else self.pool
        try:
            last += grad(self.choices.choice(candidates).sum(), self.leaves[0], allow_unused=True)
        except RuntimeError as error:
            if "second time" not in str(error) and "does not require grad" not in str(error):
                raise
            last.append(None)
        tensors = [*self.pool, *first, *again, *second, *last, *(each for shown in self.seen for each in shown)]
        present = [tensor.detach().flatten() for tensor in tensors if tensor is not None]
        layout = [tensor is None for tensor in tensors], [(t.shape, t.stride()) for t in self.pool]
        return torch.cat(present), layout

    def recorder(self):
        self.seen.append(shown := [])
        return lambda *tensors: shown.extend(None if t is None else t.detach().clone() for t in tensors)

    def maybe_hooked(self, y):
        """Half of the time, puts a hook on a new tensor or its node. The hook records a gradient and changes it."""
        kind = self.choices.randrange(8)
        if kind > 3 or y.grad_fn is None or y._base is not None:
            return y
        record = self.recorder()

        def halved(gradients):
            return tuple(None if g is None else g * 0.5 for g in gradients)

        if kind == 0:
            y.register_hook(lambda g: record(g) or halved([g])[0])
        elif kind == 1:
            y.grad_fn.register_prehook(lambda gs: record(*gs) or halved(gs))
        elif kind == 2:
            y.grad_fn.register_hook(lambda inputs, outputs: record(*inputs, *outputs) or halved(inputs))
        else:
            y.retain_grad()
        return y

    # Views.
    def transposed(self, a, b):
        return a.transpose(0, -1)

    def sliced(self, a, b):
        return self.choices.choice([a[..., 2:], a[..., ::2], a[..., :1]]) if a.shape[-1] > 2 else a[:]

    def detached(self, a, b):
        return a.detach()

    def reshaped_in_place(self, a, b):
        return a.view_as(a).unsqueeze_(0).squeeze_(0)

    # Views that stock forbids writing to.
    def split(self, a, b):
        dim = self.choices.randrange(a.dim())
        size, unbinds = a.shape[dim], self.choices.random() < 0.3 and a.dim() > 2
        if unbinds:
            return [a.select(dim, i) for i in range(size)] if self.oracle else list(a.unbind(dim))
        half = (size + 1) // 2
        parts = [a.narrow(dim, start, min(half, size - start)) for start in range(0, size, half)]
        return parts if self.oracle else list(a.chunk(2, dim))

    def function_view(self, a, b):
        y = ReturnsItsOwnView.apply(a, self.oracle)
        self.views.append(y[...] if self.oracle else y)
        return self.views[-1]

    def full_backward_hook(self, a, b):
        module, record = Sine(), self.recorder()
        module.register_full_backward_hook(lambda _, inputs, outputs: record(*inputs, *outputs))
        self.views.append(module(a).clone()[...] if self.oracle else module(a))
        return self.views[-1]

    # Ops with a new result.
    def product(self, a, b):
        return a * b

    def total(self, a, b):
        return self.maybe_hooked(a + b)

    def smooth(self, a, b):
        return self.choices.choice([torch.tanh, torch.sin, Square.apply, lambda x: x.softmax(-1)])(a)

    def activation(self, a, b):
        return self.maybe_hooked(function_of(F, self.choices.choice(ACTIVATIONS))(a))

    def matrices(self, a, b):
        return (a @ b.mT).tanh() @ a

    def norm(self, a, b):
        return self.maybe_hooked(batch_norm(a, b))

    def block(self, a, b):
        y = self.maybe_hooked(batch_norm(a, a))
        if self.choices.random() < 0.5:
            y = self.maybe_hooked(y.add_(b))
        module = getattr(torch.nn, self.choices.choice(["ReLU", "ReLU", "ReLU6", "SiLU"]))(inplace=True)
        if self.choices.random() < 0.2 and y._base is None:
            record = self.recorder()
            self.hooked_modules.append(module)  # which its hook holds only weakly
            module.register_backward_hook(lambda _, inputs, outputs: record(*inputs, *outputs))
        return self.maybe_hooked(module(y))

    def ruled(self, a, b):
        """Any row of the table of rules, on a tensor of the shape that its call needs."""
        row, call = self.choices.choice([*CHEAP.items(), *PRODUCTS.items()])
        self.used.add(row)
        if a.shape == (2, 4, 2, 4):
            return call(a)
        picks = [self.choices.randrange(a.numel()) for _ in range(64)]
        x = (a.flatten()[picks] + torch.linspace(-1, 1.1, 64, dtype=a.dtype)).view(2, 4, 2, 4).cumsum(0) / 2
        return [x.sin(), x, call(x)] if self.choices.random() < 0.7 else [x, call(x)]

    def scaled(self, a, b):
        return self.choices.choice([a.neg, lambda: a * 0.7, lambda: a - b, lambda: a.clone().mul_(0.5).sub_(b)])()

    def checkpointed(self, a, b):
        def segment(x, y):
            return batch_norm(x.sin(), y).relu_() * y

        return segment(a, b) if self.oracle else checkpoint(segment, a, b, use_reentrant=False)

    def partial_backward(self, a, b):
        # A detour changes which uses of the base count towards the gradient of a Function's view.
        # The outputs of a split share one node, and the oracle's slices do not.
        is_comparable = not any(aliased(b, view) for view in self.views) and not (
            "split" in self.used and b._base is not None
        )
        if a.requires_grad and b.requires_grad and is_comparable:
            self.recorder()(*torch.autograd.grad(a.square().sum(), b, retain_graph=True, allow_unused=True))
        return a

    # Those who hold a tensor without saving it. The sine saves it too, so that stock would refuse a write.
    def forward_hook(self, a, b):
        module = Sine()
        self.seen.append(kept := [])
        register = self.choices.choice([module.register_forward_hook, module.register_forward_pre_hook])
        if a.requires_grad:
            register(lambda _, inputs, *rest: kept.append(inputs[0].clone() if self.oracle else inputs[0].detach()))
        return module(a)

    def ctx_attribute(self, a, b):
        return a.sin() + KeepsOnCtx.apply(a, self.oracle)

    def captured_by_checkpoint(self, a, b):
        def segment(x):
            return (x + a).sin()

        if self.oracle or not a.requires_grad:
            return a.sin() + segment(b)
        return a.sin() + checkpoint(segment, b, use_reentrant=False)

    # Writes.
    def add_(self, a, b):
        return a.add_(b if not aliased(a, b) else 1)

    def mul_(self, a, b):
        return a.mul_(b if not aliased(a, b) else -1)

    def copy_(self, a, b):
        return a.copy_(b * 1)

    def activation_(self, a, b):
        return function_of(F, self.choices.choice(["relu", *ACTIVATIONS]))(a, inplace=True)

    def sigmoid_(self, a, b):
        return a.sigmoid_()

    def assign(self, a, b):
        a[..., 0] = b[..., -1] * 0.5
        return a

    def without_history(self, a, b):
        with torch.no_grad():
            a.add_(0.25)
        return a


VIEWS = [Program.transposed, Program.sliced, Program.detached, Program.reshaped_in_place]
LOCKED = [Program.split, Program.function_view, Program.full_backward_hook]
OPS = [
    *(Program.product, Program.total, Program.smooth, Program.smooth, Program.activation, Program.matrices),
    *(Program.norm, Program.block, Program.block, Program.checkpointed, Program.partial_backward, Program.forward_hook),
]
REPLAYED = [Program.ruled, Program.ruled, Program.ruled, Program.scaled]
UNSAVED = [Program.ctx_attribute, Program.captured_by_checkpoint]
WRITES = [
    *(Program.add_, Program.mul_, Program.copy_, Program.activation_, Program.activation_, Program.sigmoid_),
    *(Program.assign, Program.without_history),
]
