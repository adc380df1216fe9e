"""Telling where each step of someone else's training loop ends, and stopping the loop there."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from .._torch import backward

T = TypeVar("T")

# Searching all objects for an optimizer takes a while, so only this many backward passes do it.
MOST_SEARCHES = 8


class Enough(BaseException):
    """Ends the script. It is no Exception, so that a trainer does not catch it and go on."""


def instances(*kinds: type[T]) -> list[T]:
    """All in the process. `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


class Steps:
    """A step ends when the first optimizer to have stepped steps again, or with no optimizer, when backward ends."""

    def __init__(self, last: int | None = None, on_end: Callable[[], None] = lambda: None) -> None:
        """`Enough` is raised at the end of step number `last`."""
        self._last, self._on_end = last, on_end
        self._pacer: weakref.ref[Any] | None = None
        self._has_optimizer = False
        self._passes = self._depth = self._count = 0

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        with backward.surrounded(self._round_backward), register_optimizer_step_post_hook(self._after_optimizer):
            yield

    @contextlib.contextmanager
    def _round_backward(self, _roots: Sequence[Any], creates_graph: bool) -> Iterator[None]:
        self._depth += 1  # a reentrant checkpoint runs one pass inside another
        try:
            yield
        finally:
            self._depth -= 1
        if self._depth or creates_graph or self._has_optimizer:
            return
        self._passes += 1
        self._has_optimizer = self._passes <= MOST_SEARCHES and bool(instances(torch.optim.Optimizer))
        if not self._has_optimizer:
            self._end()

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._pacer is None:
            self._pacer, self._count = weakref.ref(optimizer), 0  # any earlier passes were trials
            self._has_optimizer = True
        if self._pacer() is optimizer:
            self._end()

    def _end(self) -> None:
        self._count += 1
        self._on_end()
        if self._last is not None and self._count >= self._last:
            raise Enough


_torch.never_compile(Steps._after_optimizer, nor_callees=True)
