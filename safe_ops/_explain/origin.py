"""Where in the program something is happening."""

import contextlib
import itertools
import linecache
import os
import traceback
import weakref
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from types import FrameType

from torch import Tensor, nn
from torch.nn import Module

from .. import _torch
from .._guard import scope
from .._torch import backward, frames
from .._torch import explain as private
from .report import Site

_OPTIMIZERS = os.path.join(frames.TORCH, "optim", "")
_CHECKPOINT = os.path.join(frames.TORCH, "utils", "checkpoint.py")
_OVERRIDES = os.path.join(frames.TORCH, "overrides.py")
_EXPLAIN = os.path.dirname(__file__) + os.sep
_SAFE_OPS = tuple(os.path.join(frames.PACKAGE, name) for name in ("functional.py", "_ops" + os.sep, "nn" + os.sep))
_INPLACE_LAYERS = {name for name, kind in vars(nn).items() if "inplace" in getattr(kind, "__constants__", ())}

Place = tuple[str, int]
_traced: ContextVar[tuple[Place | None, tuple[str, str] | None, str | None] | None] = ContextVar("traced", default=None)


@contextlib.contextmanager
def traced_at(place: Place | None, module: tuple[str, str] | None, op: str | None) -> Iterator[None]:
    """While a node of a compiled graph runs, origins name the line, and the module's path and class, of its trace."""
    token = _traced.set((place, module, op))
    try:
        yield
    finally:
        _traced.reset(token)


def is_traced() -> bool:
    return _traced.get() is not None


def _lines(error: BaseException | None) -> Iterator[tuple[FrameType, int]]:
    """Innermost first."""
    unwound = list(traceback.walk_tb(error.__traceback__)) if error else []
    seen = {frame for frame, _ in unwound}
    return itertools.chain(
        reversed(unwound), ((frame, frame.f_lineno) for frame in frames.stack() if frame not in seen)
    )


class Origin:
    """A summary of the present stack, or an error's. It holds no frame or module, so that it keeps nothing alive."""

    def __init__(self, error: BaseException | None = None) -> None:
        self.settings = scope.current()  # of the guard, patch or converted model in force
        self.place: Place | None = None
        self._modules: list[tuple[weakref.ref[Module], str]] = []  # those being called, innermost first
        self._below = 0  # how many of them the user's line led to
        files = []
        for frame, line in _lines(error):
            if frame.f_code is private.MODULE_CALL:
                module = frame.f_locals["self"]
                self._modules.append((weakref.ref(module), type(module).__name__))
            elif self.place is None and frames.is_users(frame):
                self.place, self._below = (frame.f_code.co_filename, line), len(self._modules)
            elif self.place is None and not frame.f_code.co_filename.startswith((_EXPLAIN, _OVERRIDES)):
                files.append(frame.f_code.co_filename)
        self.in_optimizer = any(file.startswith(_OPTIMIZERS) for file in files)
        self.in_checkpoint = _CHECKPOINT in files[:3] and not self._below
        self.in_safe_op = any(file.startswith(_SAFE_OPS) for file in files)
        self.in_inplace_module = bool(self._below and getattr(self._modules[0][0](), "inplace", False))
        self.in_transform = private.is_in_transform()
        self.in_backward = error is not None and any(frame.f_code is backward.ENGINE for frame, _ in _lines(error))
        place, self._traced_module, self.traced_op = _traced.get() or (None, None, None)
        self.place = place or self.place
        if self._traced_module:
            self.in_inplace_module = self._traced_module[1] in _INPLACE_LAYERS

    def innermost_module(self) -> Module | None:
        """The one that the user's line led to, if it did."""
        return self._modules[0][0]() if self._below else None

    def calls_observed_module(self) -> bool:
        """Whether one of the modules that the user's line led to has hooks."""
        modules = (reference() for reference, _ in self._modules[: self._below])
        return any(module is not None and _torch.is_observed(module) for module in modules)

    def name_of(self, tensor: Tensor) -> str | None:
        """That of a parameter or buffer of a module that was being called."""
        for reference, kind in reversed(self._modules):
            module = reference()
            for name, each in () if module is None else (*module.named_parameters(), *module.named_buffers()):
                if each is tensor:
                    return f"{kind}.{name}"
        return None

    def site(self, op: str) -> Site:
        file, line = self.place or (None, None)
        source = linecache.getline(*self.place).strip() if self.place else ""
        return Site(op, file, line, source, self._module_name(len(self._modules)))

    def identity(self) -> Hashable:
        """The same for each block that runs one line, but not for two layers of a Sequential."""
        return self.place, self._module_name(self._below)

    def _module_name(self, depth: int) -> str | None:
        """The innermost module, by its path from the outermost of `depth` callers that owns it."""
        if self._traced_module:
            return "{} ({})".format(*self._traced_module).lstrip()
        if not depth:
            return None
        innermost, kind = self._modules[0][0](), self._modules[0][1]
        for reference, owner_kind in reversed(self._modules[1:depth]):
            owner = reference()
            for name, module in () if owner is None else owner.named_modules():
                if name and module is innermost:
                    return f"{owner_kind}.{name} ({kind})"
        return kind
