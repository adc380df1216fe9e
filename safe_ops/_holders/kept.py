"""Finds out which of its arguments a function has kept, and tells the extension. See csrc/saved/holders.h.

An object that is kept has gained a reference. An alias that is kept has added a user to the storage, and is among the
objects that the garbage collector has met since the call began.
"""

import dataclasses
import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .._native.interface import Extension

_DEPTH = 3  # of the containers that are looked into
_REFERENCES, _STORAGE_USERS, _VERSION = range(3)  # what `Extension.references` gives


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    is_record = isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    return getattr(value, "__dict__", {}).values() if is_record else ()


def reachable(values: Iterable[object], depth: int = _DEPTH) -> dict[int, object]:
    """The tensors among `values` or inside them, and the containers that lead to any, by id."""
    found: dict[int, object] = {}
    for value in values:
        inside = reachable(_parts(value), depth - 1) if depth and not isinstance(value, Tensor) else {}
        if inside or isinstance(value, Tensor):
            found |= {id(value): value, **inside}
    return found


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    return [value for value in reachable(values).values() if isinstance(value, Tensor)]


def _mentions(value: object, known: dict[int, object], depth: int = _DEPTH) -> Counter[int]:
    """How many references to each known object a new value accounts for."""
    if id(value) in known or not depth:
        return Counter([id(value)])
    return sum((_mentions(part, known, depth - 1) for part in _parts(value)), Counter())


class _Census:
    """What has become of some objects since this was made. The garbage collector must call `on_collection`."""

    def __init__(self, extension: Extension, known: dict[int, object]) -> None:
        self._extension, self.known = extension, known
        self._marker: list[object] = []
        self._aged: list[weakref.ref[Tensor]] = []  # new tensors that a collection has mixed with the old objects
        self.has_aged = False
        self.before = self.counts()

    def counts(self) -> list[tuple[int, int, int]]:
        return [self._extension.references(value) for value in self.known.values()]

    def risen(self, count: int, allowed: Counter[int]) -> list[object]:
        """The objects for which that one of the counts has risen by more than is allowed."""
        rows = zip(self.known, self.counts(), self.before, strict=True)
        return [self.known[key] for key, new, old in rows if new[count] - allowed[key] > old[count]]

    def new_tensors(self) -> list[Tensor]:
        young = itertools.takewhile(lambda each: each is not self._marker, reversed(gc.get_objects(0)))
        found: list[Any] = [*young, *(reference() for reference in self._aged)]
        return [each for each in found if issubclass(type(each), Tensor)]

    def on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self.has_aged = True
            self._aged = [weakref.ref(tensor) for tensor in self.new_tensors()]
        else:  # older garbage that has just let go of an object must not hide a new reference to it
            pairs = zip(self.before, self.counts(), strict=True)
            self.before = [(min(old[0], new[0]), min(old[1], new[1]), old[2]) for old, new in pairs]


def call_and_note(extension: Extension, function: Callable[..., Any], first: object, *arguments: object) -> Any:
    """`function(first, *arguments)`. What it returns is passed on, and does not count as kept."""
    census = _Census(extension, reachable(arguments))
    gc.callbacks.append(census.on_collection)
    try:
        box = [function(first, *arguments)]  # so that no variable adds a reference to the result
        if census.counts() != census.before:
            _note_aliases(extension, census, tensors_in(box))
            _note_objects(extension, census, _mentions(box, census.known, _DEPTH + 1))
        return box[0]
    finally:
        gc.callbacks.remove(census.on_collection)


def _note_aliases(extension: Extension, census: _Census, returned: list[Tensor]) -> None:
    shared = tensors_in(census.risen(_STORAGE_USERS, Counter()))
    aliases = [
        each
        for each in (census.new_tensors() if shared else ())
        if any(extension.shares_storage(each, tensor) for tensor in shared) and not any(each is t for t in returned)
    ]
    for alias in aliases:
        extension.add_holder(alias, alias.grad_fn is None)
    # A write that the function made itself came before we knew of its alias, which so has not been moved.
    versions = {key: old[_VERSION] for key, old in zip(census.known, census.before, strict=True)}
    for tensor in shared if aliases else ():
        if extension.references(tensor)[_VERSION] != versions[id(tensor)]:
            extension.note_held(tensor, versions[id(tensor)])


def _note_objects(extension: Extension, census: _Census, returned: Counter[int]) -> None:
    if census.risen(_REFERENCES, returned):
        gc.collect(1 if census.has_aged else 0)  # what only the function's own garbage refers to is not kept
        for tensor in tensors_in(census.risen(_REFERENCES, returned)):
            extension.add_holder(tensor, False)
