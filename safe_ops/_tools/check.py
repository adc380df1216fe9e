"""Compares each op, forward and backward, with a reference in float64 on the CPU. It leaves the RNG alone."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from .. import _activations
from .. import functional as F
from .._guard import patch
from .._native.gpu import Use
from .._native.loader import extension

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SMOOTH = next(row.function for row in _activations.TABLE if not row.masked)
# These are large enough for a channel to be summed in several parts. The first two reach the specialised CUDA kernels,
# and the odd sizes of the last leave a tail.
_SHAPES = {"NCHW": (8, 3, 47, 45), "channels_last": (7, 12, 23, 21), "NC": (301, 37)}
# The short checks' shapes, for the specialised kernels and for the general ones. The first lead to the very kernels
# that most models go on to use. A plane of "groups" is itself summed in several parts.
_SHORT_SHAPES = {
    False: {"NCHW": (8, 3, 48, 45), "channels_last": (7, 12, 23, 21), "NC": (304, 37), "groups": (2, 2, 96, 90)},
    True: {"NCHW": (7, 3, 47, 45), "channels_last": (7, 13, 23, 21), "NC": (301, 37), "groups": (3, 3, 97, 91)},
}
_SHORT_SHAPES[True]["words"] = (5, 9001)  # a row of logits takes a whole block of threads
# These are just large enough to be fused, and so have few enough rows for one kernel to sum the columns.
_SHAPES |= {"rows": (15, 2200), "scales": (15, 1)}
_SHORT_SHAPES[True] |= {"rows": (15, 2200), "scales": (15, 1)}
# Besides torch's allocator for GPUs, NVIDIA's runtime and driver can run out, and so can the CPU.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")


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

    def __init__(self, device: torch.device, dtype: torch.dtype, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.device, self.dtype, self._shapes = device, dtype, shapes
        self._generator = torch.Generator().manual_seed(0)
        self._leaves: list[tuple[Tensor, Tensor]] = []

    def anew(self) -> "_Trial":
        return _Trial(self.device, self.dtype, self._shapes)

    def _random(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, generator=self._generator, device="cpu")

    def _pair(self, values: Tensor, trained: bool) -> tuple[Tensor, Tensor]:
        pair = values.to(self.device, copy=True), values.to(torch.float64, copy=True)
        if trained:
            self._leaves.append((pair[0].requires_grad_(), pair[1].requires_grad_()))
        return pair

    def activations(self, layout: str, compare_gradient: bool = True) -> tuple[Tensor, Tensor]:
        values = (self._random(self._shapes[layout]) * 3 + 1).to(self.dtype)
        if layout == "channels_last":
            values = values.contiguous(memory_format=torch.channels_last)
        return self._pair(values, compare_gradient)

    def by_channel(self, layout: str, trained: bool, own: bool = False) -> tuple[Tensor, Tensor]:
        """With `own`, in the activations' dtype, however narrow that is."""
        values = self._random(self._shapes[layout][1:2]).abs() + 0.5
        return self._pair(values.to(self.dtype if own else torch.promote_types(self.dtype, torch.float32)), trained)

    def error(
        self,
        pairs: list[tuple[Tensor, Tensor]],
        before: Tensor,
        activation: str | None,
        ends: tuple[Tensor, Tensor] | None = None,
    ) -> float:
        """Over `pairs`, and the gradients of `ends` or else of the first pair. `before` is the activation's input."""
        output, expected = ends or pairs[0]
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
            terms = dy.numel() / actual.numel() if actual.numel() < dy.numel() / 2 else 0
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


def _add(trial: _Trial, relu: bool, alpha: float = 0.5) -> float:
    (x, exact_x), (other, exact_other) = trial.activations("NC"), trial.activations("NC")
    before = exact_x + alpha * exact_other
    if relu:
        return trial.error([(F.add_relu(x, other, alpha), before.relu())], before, "relu")
    return trial.error([(F.add_(x.clone(), other, alpha), before)], before, None)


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


def _cross_entropy(trial: _Trial, layout: str) -> float:
    """With autocast, no mean, and weights or else smoothing, the result depends on no kernel of stock's."""
    (x, exact), is_smoothed = trial.activations(layout), layout != "NCHW"
    weight = (None, None) if is_smoothed else trial.by_channel(layout, False)
    target = torch.arange(x[:, 0].numel(), device="cpu").view(x[:, 0].shape) * 7 % x.shape[1]
    options: dict[str, Any] = {"ignore_index": 1, "reduction": "none", "label_smoothing": 0.125 * is_smoothed}
    surprises = exact.logsumexp(1, keepdim=True) - exact  # the sums in stock's `log_softmax` lose too much in float64
    expected = TF.nll_loss(-surprises, target, weight[1], ignore_index=1, reduction="none")
    expected = expected.lerp(surprises.mean(1) * (target != 1), options["label_smoothing"])
    with torch.autocast(x.device.type):
        loss = F.cross_entropy(x, target.to(x.device), weight[0], **options)
    return trial.error([(loss, expected)], expected, None)


def _fused(trial: _Trial) -> float:
    """One program gives the whole gradient and both kinds of sums. It reads no result of a stock kernel."""
    (x, exact), weight = trial.activations("rows"), trial.by_channel("rows", True, own=True)
    scale = trial.activations("scales")

    def chain(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        curve = x.tanh()
        return curve * weight + curve * scale

    expected = chain(exact, weight[1], scale[1])
    with patch():
        output, curve = chain(x, weight[0], scale[0]), x.detach().tanh()
    return trial.error([(curve, exact.tanh())], expected, None, ends=(output, expected))


def _packed(trial: _Trial) -> float:
    assert extension
    cells = torch.rand((2, 3, 41, 37), generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    given = [TF.max_pool2d(cells, 3, 1, 1, return_indices=True)[1], cells > 0.5, cells.round().to(trial.dtype)]
    back = [extension.packed_and_unpacked(each.to(trial.device), 3).cpu() for each in given]
    return 0 if all(map(torch.equal, given, back)) else float("inf")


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
    for layout in ("NCHW", "channels_last", "NC"):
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
    for layout in ("NCHW", "NC"):
        cases[f"cross_entropy, {layout}"] = functools.partial(_cross_entropy, layout=layout)
    if extension:
        cases |= {"fused arithmetic": _fused, "packing": _packed}
    return cases | {"overwritten input and output": _overwritten, "patch()": _recomputed}


def _worst(errors: Iterator[float]) -> float:
    return torch.tensor([*errors], device="cpu").max().item()  # which lets NaN through


def _short_case(use: Use) -> Callable[[_Trial], float]:
    if use.family == "none":
        return functools.partial(_add, relu=False, alpha=1)
    if use.family in _activations.BY_KIND:
        return functools.partial(_activation, name=_activations.BY_KIND[use.family].name, inplace=False)
    if use.family == "losses":  # one layout after the other, in a trial each
        return lambda trial: _worst(_cross_entropy(trial.anew(), layout) for layout in ("NCHW", "words"))
    if use.family == "programs":
        return lambda trial: _worst(case(trial.anew()) for case in (_fused, _packed))
    if use.family == "groups":
        return functools.partial(_group_norm, layout="groups", groups=1)
    layout = {"planes": "NCHW", "columns": "channels_last"}[use.family]
    return functools.partial(_batch_norm, layout=layout, training=True, residual=True, activation="relu")


def _run(name: str, case: Callable[[_Trial], float], trial: _Trial) -> Result:
    """Too little memory says nothing about the kernels, so that is raised."""
    try:
        return Result(name, trial.dtype, case(trial))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(reason):
            raise torch.OutOfMemoryError(reason) from error
        return Result(name, trial.dtype, float("nan"), reason)


def full(device: torch.device) -> Iterator[Result]:
    for (name, case), dtype in itertools.product(_cases().items(), DTYPES):
        if dtype != torch.float64 or case not in (_fused, _packed):  # those have no such kernels
            yield _run(name, case, _Trial(device, dtype, _SHAPES))


def first_failure(use: Use) -> str | None:
    """The self-check that comes before a GPU's first use of a family of kernels."""
    name = {"none": "add"}.get(use.family, use.family) + (", general" if use.general else "")
    result = _run(name, _short_case(use), _Trial(use.device, use.dtype, _SHORT_SHAPES[use.general]))
    return None if result.passed else str(result)
