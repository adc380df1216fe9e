"""Changes to the program's source, and the sentences that give them to the user."""

import ast
import enum
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import syntax


class Change(enum.IntEnum):
    """Several changes to one node are made in this order."""

    OUT_OF_PLACE = enum.auto()  # The node computes a new tensor.
    KEEP_DTYPE = enum.auto()  # Its result is cast to the dtype of `other`.
    ON_A_COPY = enum.auto()  # It works on a copy of `other`, to which the result is then written.
    CLONE = enum.auto()  # Its value is copied.
    ASSIGN = enum.auto()  # The statement's value is assigned to `other`.
    CLONE_BEFORE = enum.auto()  # `other` is replaced by a copy before the statement.


class Edit(NamedTuple):
    node: ast.AST
    change: Change
    other: ast.AST | None = None


def sentences(own: Iterable[Edit], everyones: list[Edit], write: ast.AST) -> Iterator[str]:
    """One for each place that the `own` edits touch. It shows all the edits there, so that none undoes another."""
    for edit in sorted(own, key=lambda edit: (syntax.statement_of(edit.node).lineno, -edit.change)):
        statement = syntax.statement_of(edit.node)
        is_the_write = statement is syntax.statement_of(write)
        if edit.change is Change.CLONE_BEFORE:
            where = "the assignment" if isinstance(statement, ast.Assign | ast.AugAssign) else "the write"
            if not is_the_write or statement.lineno != statement.end_lineno:
                where = f"the {'statement' if is_the_write else 'loop'} on line {statement.lineno}"
            yield "Put `{0} = {0}.clone()` before {1}.".format(_text(edit.other), where)
        elif not syntax.has_own_lines(statement):
            part = next(each for each in syntax.outwards(edit.node) if _is_whole(each))
            old = _as_written(part) or _text(part)
            yield f"On {_lines(part, write)}, replace `{old}` with `{_text(part, everyones)}`."
        elif is_the_write and statement.lineno == statement.end_lineno:
            yield f"Write `{_text(statement, everyones)}`."
        else:
            yield f"Change {_lines(statement, write)} to `{_text(statement, everyones)}`."


def _is_whole(node: ast.AST) -> bool:
    """Whether it is a simple statement, or an outermost expression in the head of a compound one."""
    if isinstance(node, ast.stmt):
        return True
    is_outermost = not any(isinstance(each, ast.expr) for each in syntax.outwards(syntax.parent(node)))
    return is_outermost and syntax.is_compound(syntax.statement_of(node))


def _lines(node: Any, write: ast.AST) -> str:
    is_one = node.lineno == node.end_lineno
    lines = f"line {node.lineno}" if is_one else f"lines {node.lineno} to {node.end_lineno}"
    file = syntax.file_of(node)
    return lines if file is syntax.file_of(write) else f"{lines} of {file.name.removeprefix(os.getcwd() + os.sep)}"


def _as_written(node: Any) -> str | None:
    """The author's own text, if it is on one line. Positions inside an f-string cannot be trusted."""
    if node.lineno != node.end_lineno or any(isinstance(each, ast.JoinedStr) for each in syntax.outwards(node)):
        return None
    return syntax.file_of(node).lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()


def _text(node: ast.AST | None, edits: Iterable[Edit] = ()) -> str:
    return ast.unparse(ast.fix_missing_locations(_edited(node, list(edits))))


def _edited(node: Any, edits: list[Edit]) -> Any:
    if isinstance(node, list):
        return [_edited(each, edits) for each in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Constant) and (spelling := _as_written(node)):
        return ast.Name(spelling)
    changes = {edit.change: edit.other for edit in edits if edit.node is node}
    if Change.ON_A_COPY in changes and Change.OUT_OF_PLACE in changes:  # There is no write left to move.
        changes[Change.CLONE] = changes.pop(Change.ON_A_COPY)
    elif target := changes.get(Change.ON_A_COPY):
        edits = [*edits, Edit(target, Change.CLONE)]
    new = type(node)(**{name: _edited(value, edits) for name, value in ast.iter_fields(node)})
    for change, other in sorted(changes.items()):
        new = _changed(new, change, _edited(other, []))
    return new


def _changed(node: Any, change: Change, other: Any) -> Any:
    match change:
        case Change.OUT_OF_PLACE:
            return _out_of_place(node)
        case Change.KEEP_DTYPE:
            return _call(node, "to", ast.Attribute(other, "dtype"))
        case Change.ON_A_COPY:
            return _call(other, "copy_", node)
        case Change.CLONE:
            return _call(node, "clone")
        case Change.ASSIGN:
            return ast.Assign([other], node.value if isinstance(node, ast.Expr) else node)
    return node


def _call(receiver: ast.expr, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(receiver, method), list(arguments), [])


def _out_of_place(node: Any) -> ast.expr:
    if isinstance(node, ast.AugAssign):
        return ast.BinOp(node.target, node.op, node.value)
    if syntax.keyword(node, "out"):
        node.keywords = [each for each in node.keywords if each.arg != "out"]
    elif syntax.called_name(node).endswith("_"):
        node.func.attr = node.func.attr.removesuffix("_")
    elif syntax.keyword(node, "inplace"):
        next(each for each in node.keywords if each.arg == "inplace").value = ast.Constant(False)
    else:
        node.args[-1] = ast.Constant(False)
    return node
