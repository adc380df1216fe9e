"""What the tests of the norms share."""

import torch

from . import KINKS, assert_near


def assert_gradients(y, inputs, expected, exact, dy, before, activation, dtype):
    """`expected` and `exact` are `y` and `inputs` in float64, and `before` is the activation's input."""
    # Rounding decides which side of a kink a value next to it falls on, so those take no gradient.
    for kink in KINKS.get(activation, []):
        dy[(before - kink).abs() < 16 * torch.finfo(dtype).eps] = 0
    gradients = torch.autograd.grad(y, [t for t in inputs if t.requires_grad], dy)
    references = torch.autograd.grad(expected, [t for t in exact if t.requires_grad], dy.double())
    for actual, reference in zip(gradients, references, strict=True):
        # A sum of n terms of size 1 has rounding errors that grow as the square root of n.
        terms = (y.numel() / y.shape[1]) ** 0.5 if actual.dim() == 1 else 1
        assert_near(actual, reference, dtype, scale=float(reference.abs().max()) + 4 * terms)
