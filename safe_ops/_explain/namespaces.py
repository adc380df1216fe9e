"""The running program's variables: what an expression stands for, and what else refers to a tensor's memory.

None of the program's code runs here, so a property or a `__getitem__` of its own hides its value.
"""

import ast
import collections
import contextlib
import functools
import gc
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from .._torch import frames
from . import syntax

_INSTALLED = (frames.TORCH, frames.PACKAGE, *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib")))
_SEARCHED_OBJECTS = 200_000  # A model has some tens for each layer. A program with more has its data set in lists.
_NEAR = 6  # Objects this many references away from a variable, about three attributes, are always searched.


class Step:
    """One of the user's frames, and the operation that it is running."""

    def __init__(self, frame: FrameType, node: ast.AST | None) -> None:
        self.frame, self.node = frame, node
        self.in_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        code, snapshot = self.frame.f_code, self.frame.f_locals
        found = dict(snapshot)
        # Before Python 3.13 the frame keeps the snapshot, which would keep alive what the program drops. The three
        # references are the frame's, ours and the call's: a fourth means that the program holds its `locals()`.
        if self.in_function and type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
        return found

    def value_of(self, path: ast.AST) -> Any:
        """That of a name, or of an attribute or an entry that one leads to. None for any other expression."""
        match path:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables[name] if name in self.variables else self.frame.f_globals.get(name)
            case ast.UnaryOp(ast.USub(), operand) if type(number := self.value_of(operand)) is int:
                return -number
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
                a, b = self.value_of(left), self.value_of(right)
                if type(a) is type(b) is int:
                    return a + b if isinstance(operator, ast.Add) else a - b
            case ast.Attribute(owner, name):
                value = self.value_of(owner)
                if issubclass(type(value), Module):
                    with contextlib.suppress(AttributeError):
                        return Module.__getattr__(value, name)
                return inspect.getattr_static(value, name, None)
            case ast.Subscript(owner, index) if type(key := self.value_of(index)) in (int, str):
                value = self.value_of(owner)
                for kind in (dict, list, tuple):
                    if issubclass(type(value), kind) and type(value).__getitem__ is kind.__getitem__:
                        with contextlib.suppress(LookupError, TypeError):
                            return dict.get(value, key) if kind is dict else value[key]
        return None

    def can_assign(self, path: ast.AST) -> bool:
        """Whether an assignment to a path would replace its value, and do no more."""
        if isinstance(path, ast.Name):
            code = self.frame.f_code
            return path.id in ((*code.co_varnames, *code.co_cellvars) if self.in_function else self.variables)
        assert isinstance(path, ast.Attribute | ast.Subscript)
        kind = type(self.value_of(path.value))
        if isinstance(path, ast.Subscript):
            return issubclass(kind, dict | list) and not inspect.isfunction(kind.__setitem__)
        is_plain = kind.__setattr__ is Module.__setattr__ or not inspect.isfunction(kind.__setattr__)
        return is_plain and inspect.getattr_static(kind, path.attr, None) is None


class Reference(NamedTuple):
    tensor: Tensor
    variable: str
    step: Step
    is_direct: bool  # The variable holds the tensor itself, not an object that leads to it.


class TooManyObjects(Exception):
    pass


def references(
    steps: Sequence[Step], is_wanted: Callable[[Tensor], bool], through: str | None, spent: Collection[ast.AST]
) -> Iterator[Reference]:
    """Each reference to a wanted tensor that the program may follow once the present operation is over.

    The innermost frame's variable `through` is searched in any case.
    """
    seen = {id(step.frame.f_globals): None for step in steps}  # These are roots, so no other way to them counts.
    for step, name, value in _roots(steps):
        pending, before = collections.deque([(value, 0)]), len(seen)
        while pending:
            each, distance = pending.popleft()
            if issubclass(type(each), Tensor):
                if is_wanted(each) and (each is not value or _is_needed(name, step, steps, spent)):
                    yield Reference(each, name, step, each is value)
            elif id(each) not in seen:
                is_temporary = each is value and type(each) in (tuple, list, dict)
                if is_temporary and (step, name) != (steps[0], through) and not _is_needed(name, step, steps, spent):
                    break
                seen[id(each)] = None
                pending += [(part, distance + 1) for part in _contents(each, seen)]
                if len(seen) - before > _SEARCHED_OBJECTS:
                    if distance <= _NEAR:
                        raise TooManyObjects
                    while len(seen) > before:  # Another variable may be nearer to what has been left half searched.
                        seen.popitem()
                    break


def _roots(steps: Sequence[Step]) -> Iterator[tuple[Step, str, Any]]:
    tables = {}
    for step in steps:
        if step.in_function or step.frame.f_locals is not step.frame.f_globals:
            yield from ((step, name, value) for name, value in step.variables.items())
        tables[id(step.frame.f_globals)] = step  # The outermost frame tells whether a global is about to be replaced.
    for step in tables.values():
        yield from ((step, name, value) for name, value in list(step.frame.f_globals.items()) if name[:2] != "__")


def _is_needed(name: str, step: Step, steps: Sequence[Step], spent: Collection[ast.AST]) -> bool:
    code = step.frame.f_code
    if step.node is None or (step.in_function and name not in (*code.co_varnames, *code.co_cellvars)):
        return True
    if step is steps[-1] and name in syntax.parameters_of(syntax.scope_of(step.node)):
        return True  # The caller, which is not searched, has it too.
    return syntax.is_read_after(name, step.node, spent)


def _contents(value: Any, seen: Collection[int]) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(kind, type | ModuleType):
        module = sys.modules.get(str(value.__module__)) if issubclass(kind, type) else value
        names = {"__file__": ""} if module is None else object.__getattribute__(module, "__dict__")
        file = names.get("__file__", "" if names.get("__name__") == "__main__" else None)
        if file is None or file.startswith(_INSTALLED) or (module is value and id(names) in seen):
            return []
        return [each for name, each in list(vars(value).items()) if name[:2] != "__"]
    if kind in (FrameType, CodeType) or str(kind.__module__).startswith(__package__):
        return []
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return [value.base]
    return [each for each in gc.get_referents(value) if type(each) not in (str, int, float)]
