"""Compares each op, forward and backward, with a reference in float64 on the CPU. It leaves the RNG alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from .. import _activations
from .. import functional as F
from .._guard import patch

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# One activation for each way through the kernels: a mask with a parameter, and no mask.
_SLOPED = next(row.function for row in _activations.TABLE if row.masked and row.parameters)
_SMOOTH = next(row.function for row in _activations.TABLE if not row.masked)
# These are large enough for a channel to be summed in several parts. The first two reach the specialised CUDA kernels,
# and the odd sizes of the last leave a tail.
_SHAPES = {"NCHW": (8, 3, 47, 45), "channels_last": (7, 12, 23, 21), "NC": (301, 37)}


class Result(NamedTuple):
    case: str
    dtype: torch.dtype
    error: float  # the largest, in roundings of the largest value
    exception: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= limit(self.dtype)  # false for NaN

    def __str__(self) -> str:
        return f"{self.case} in {self.dtype}: {self.exception or f'off by {self.error:.3g} roundings'}"


def limit(dtype: torch.dtype) -> int:
    """The 16-bit types compute in float32, and round only their results."""
    return 4 if dtype.itemsize == 2 else 32


def _relative_error(actual: Tensor, expected: Tensor, extra_scale: float = 0) -> Tensor:
    return (actual.detach().cpu().double() - expected.detach()).abs().max() / (expected.abs().max() + extra_scale)


def _normalized(x: Tensor, *running: Tensor, training: bool = True) -> Tensor:
    """BatchNorm with its default options, and no weights. Stock's own sums are ten roundings out in float64."""
    rows = x.movedim(1, -1).reshape(-1, x.shape[1])
    mean, variance = (rows.mean(0), (rows - rows.mean(0)).square().mean(0)) if training else running
    if training and running:
        running[0].lerp_(mean.detach(), 0.1)
        running[1].lerp_(variance.detach() * len(rows) / (len(rows) - 1), 0.1)
    return ((x.movedim(1, -1) - mean) / (variance + 1e-5).sqrt()).movedim(-1, 1)


class _Trial:
    """Gives one case its inputs, each as a pair: a tensor on the device, and its values in float64 on the CPU."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)
        self._leaves: list[tuple[Tensor, Tensor]] = []

    def _random(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, generator=self._generator, device="cpu")

    def _pair(self, values: Tensor, trained: bool) -> tuple[Tensor, Tensor]:
        pair = values.to(self.device, copy=True), values.to(torch.float64, copy=True)
        if trained:
            self._leaves.append((pair[0].requires_grad_(), pair[1].requires_grad_()))
        return pair

    def activations(self, layout: str, compare_gradient: bool = True) -> tuple[Tensor, Tensor]:
        values = (self._random(_SHAPES[layout]) * 3 + 1).to(self.dtype)
        if layout == "channels_last":
            values = values.contiguous(memory_format=torch.channels_last)
        return self._pair(values, compare_gradient)

    def by_channel(self, layout: str, trained: bool, own: bool = False) -> tuple[Tensor, Tensor]:
        """With `own`, in the activations' dtype, however narrow that is."""
        values = self._random(_SHAPES[layout][1:2]).abs() + 0.5
        return self._pair(values.to(self.dtype if own else torch.promote_types(self.dtype, torch.float32)), trained)

    def error(self, pairs: list[tuple[Tensor, Tensor]], before: Tensor, activation: str | None) -> float:
        """Over `pairs`, of which the first is the output, and the gradients. `before` is the activation's input."""
        output, expected = pairs[0]
        eps = torch.finfo(self.dtype).eps
        dy = torch.empty_like(output, device="cpu").copy_(self._random(output.shape) + 0.5)
        kinks = _activations.BY_NAME[activation].kinks if activation else ()
        for kink in kinks:  # rounding decides which side a value next to it is on
            dy[(before - kink).abs() < 32 * eps] = 0
        ours, exact = zip(*self._leaves, strict=True)
        gradients = torch.autograd.grad(output, ours, dy.to(self.device))
        errors = [_relative_error(*pair) for pair in pairs]
        for actual, reference in zip(gradients, torch.autograd.grad(expected, exact, dy.double()), strict=True):
            # The rounding errors of a channel's sum grow as the square root of its number of terms.
            terms = dy.numel() / len(actual) if actual.dim() == 1 else 0
            errors.append(_relative_error(actual, reference, 4 * terms**0.5))
        return torch.stack(errors).max().item() / eps


def _activation(trial: _Trial, name: str, inplace: bool) -> float:
    x, exact = trial.activations("NC")
    # The view does not start on a 16-byte boundary.
    row = _activations.BY_NAME[name]
    ours, stock = (functools.partial(getattr(library, row.function), **dict(row.form)) for library in (F, TF))
    y = ours(x.clone()[1:], inplace=True) if inplace else ours(x)
    before = exact[1:] if inplace else exact
    return trial.error([(y, stock(before))], before, name)


def _add(trial: _Trial, relu: bool) -> float:
    (x, exact_x), (other, exact_other) = trial.activations("NC"), trial.activations("NC")
    before = exact_x + 0.5 * exact_other
    if relu:
        return trial.error([(F.add_relu(x, other, 0.5), before.relu())], before, "relu")
    return trial.error([(F.add_(x.clone(), other, 0.5), before)], before, None)


def _batch_norm(trial: _Trial, layout: str, training: bool, residual: bool, activation: str | None) -> float:
    mean, variance, weight, bias = (trial.by_channel(layout, trained) for trained in (False, False, True, True))
    x, exact = trial.activations(layout)
    skip, exact_skip = trial.activations(layout) if residual else (None, 0)
    y = F.batch_norm_act(x, mean[0], variance[0], weight[0], bias[0], training, residual=skip, activation=activation)
    normalized = _normalized(exact, mean[1], variance[1], training=training)
    before = (normalized.movedim(1, -1) * weight[1] + bias[1]).movedim(-1, 1) + exact_skip
    expected = getattr(TF, activation)(before) if activation else before
    return trial.error([(y, expected), mean, variance], before, activation)


def _group_norm(trial: _Trial, layout: str, groups: int) -> float:
    (x, exact), weight, bias = trial.activations(layout), *(trial.by_channel(layout, True, own=True) for _ in range(2))
    y = getattr(F, _SMOOTH)(F.group_norm(x, groups, weight[0], bias[0]))
    normalized = _normalized(exact.reshape(1, len(exact) * groups, -1)).reshape(exact.shape)
    before = (normalized.movedim(1, -1) * weight[1] + bias[1]).movedim(-1, 1)
    return trial.error([(y, getattr(TF, _SMOOTH)(before))], before, _SMOOTH)


def _recomputed(trial: _Trial) -> float:
    """The product saves a chain of two residual blocks, which backward rebuilds."""

    def blocks(norm: Callable[[Tensor], Tensor], x: Tensor, skip: Tensor, factor: Tensor) -> Tensor:
        return factor * norm(skip.requires_grad_()).add_(norm(x.requires_grad_()).relu_()).relu_()

    ours, exact = zip(*(trial.activations("NCHW", compared) for compared in (False, False, True)), strict=True)
    expected = blocks(_normalized, *exact)
    with patch():
        output = blocks(lambda x: TF.batch_norm(x, None, None, training=True), *ours)
    return trial.error([(output, expected)], expected, None)


def _overwritten(trial: _Trial) -> float:
    """Stock PyTorch raises a version conflict here."""
    x, exact = trial.activations("NCHW")
    hidden = x.clone()
    y = F.batch_norm_act(hidden, None, None, training=True).mul_(2)
    hidden.detach().zero_()
    before = _normalized(exact)
    return trial.error([(y, 2 * before.relu())], before, "relu")


def _cases() -> dict[str, Callable[[_Trial], float]]:
    cases: dict[str, Callable[[_Trial], float]] = {}
    for name, row in _activations.BY_NAME.items():
        cases[name] = functools.partial(_activation, name=name, inplace=False)
        if row.has_inplace:
            cases[f"{name}, in place"] = functools.partial(_activation, name=name, inplace=True)
    cases["add_"] = functools.partial(_add, relu=False)
    cases["add_relu"] = functools.partial(_add, relu=True)
    for layout in _SHAPES:
        for name, training, residual, activation in [
            ("batch_norm", True, False, None),
            (f"batch_norm+{_SMOOTH}", True, False, _SMOOTH),
            ("batch_norm+add+relu", True, True, "relu"),
            ("eval batch_norm+relu", False, False, "relu"),
        ]:
            cases[f"{name}, {layout}"] = functools.partial(
                _batch_norm, layout=layout, training=training, residual=residual, activation=activation
            )
    for layout, groups in (("NCHW", 3), ("channels_last", 2)):
        cases[f"group_norm+{_SMOOTH}, {layout}"] = functools.partial(_group_norm, layout=layout, groups=groups)
    return cases | {"overwritten input and output": _overwritten, "patch()": _recomputed}


def _run(device: torch.device, trials: Iterable[tuple[str, torch.dtype]]) -> Iterator[Result]:
    cases = _cases()
    for name, dtype in trials:
        try:
            yield Result(name, dtype, cases[name](_Trial(device, dtype)))
        except RuntimeError as error:
            yield Result(name, dtype, float("nan"), str(error).partition("\n")[0])


def full(device: torch.device) -> Iterator[Result]:
    return _run(device, itertools.product(_cases(), DTYPES))


def quick(device: torch.device) -> Iterator[Result]:
    """Few cases, since each CUDA kernel that they launch has to be compiled. They cover every kind and dtype."""
    names = ["batch_norm+add+relu, NCHW", _SLOPED, f"batch_norm+{_SMOOTH}, channels_last", "batch_norm, NC"]
    return _run(device, [*zip(names, DTYPES, strict=True), (f"group_norm+{_SMOOTH}, NCHW", torch.float32)])


def first_failure(device: torch.device) -> str | None:
    """The self-check of a GPU's first use."""
    return next((str(result) for result in quick(device) if not result.passed), None)
