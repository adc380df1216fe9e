"""Arithmetic as models spell it. Each takes two tensors of one shape, and a weight for their last dimension."""

import random

import torch
import torch.nn.functional as F


def rms_norm(x, other, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, other, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).sum(-1, keepdim=True) / x.shape[-1] + 1e-5).sqrt() * (1 + weight)


def tanh_gelu(x, other, weight):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))


CHAINS = {
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "tanh_gelu": tanh_gelu,
    "quick_gelu": lambda x, other, weight: x * torch.sigmoid(1.702 * x),
    "swiglu": lambda x, other, weight: F.silu(x) * other,
    "geglu": lambda x, other, weight: F.gelu(x, approximate="tanh") * other * weight,
    "layer_scale": lambda x, other, weight: x * weight + other,
    "quotient": lambda x, other, weight: -(x * 2) / (other.pow(2) + 1) - x,
    "prelu": lambda x, other, weight: F.prelu(x, weight[:1]),
    "masked": lambda x, other, weight: x * (other.detach() > 0) * weight.detach(),
    "broadcast": lambda x, other, weight: x * other[:1] * other[..., :1] * other.flatten()[0],
}

STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a / (b * b + 1),
    lambda a, b: -a * 0.75,
    lambda a, b: a.tanh() ** 3,
    lambda a, b: torch.sigmoid(a),
    lambda a, b: F.silu(a) * b,
    lambda a, b: (a.pow(2) + 1).rsqrt(),
    lambda a, b: (a * a + 1).sqrt(),
    lambda a, b: a.mean(-1, keepdim=True),
    lambda a, b: (a * b).sum(-1, keepdim=True) / 8,
    lambda a, b: a.sin(),
]


def random_chain(seed, *given):
    """Returns a result, and some of the values on the way to it."""
    chance, values = random.Random(seed), list(given)
    for _ in range(chance.randint(2, 24)):
        values.append(chance.choice(STEPS)(chance.choice(values[-2:]), chance.choice(values)))
    return values[-1] * given[0], [value for value in values[len(given) :] if chance.random() < 0.15]
