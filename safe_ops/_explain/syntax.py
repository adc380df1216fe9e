"""The program's source: which expression a frame is running, and what that expression reads and writes."""

import ast
import functools
import itertools
import linecache
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_INLINE_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_RUN_LATER = (*_FUNCTIONS, ast.Lambda, ast.GeneratorExp)
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute, ast.AugAssign)
_REMEMBERED_FILES = 16  # A test suite may run many blocks over the same few.


class File(ast.Module):
    name: str
    lines: Sequence[str]


class Sources:
    """Parses each file once. Every node gets to know its parent."""

    def __init__(self) -> None:
        self._by_end: dict[str, dict[object, list[ast.expr | ast.stmt]]] = {}
        # A code object is held beside its node, so that its id is not used again.
        self._by_instruction: dict[tuple[int, int], tuple[CodeType, ast.AST | None]] = {}

    def running_in(self, frame: FrameType) -> ast.AST | None:
        """None if there is no source, and before Python 3.11, whose instructions have no columns."""
        key = id(frame.f_code), frame.f_lasti
        if key not in self._by_instruction:
            self._by_instruction[key] = frame.f_code, self._find(frame.f_code, frame.f_lasti)
        return self._by_instruction[key][1]

    def _find(self, code: CodeType, offset: int) -> ast.AST | None:
        positions: Iterable[Sequence[Any]] = getattr(code, "co_positions", tuple)()
        line, end_line, column, end_column = next(itertools.islice(positions, offset // 2, None), [None] * 4)
        if column is None:
            return None
        if code.co_filename not in self._by_end:
            self._by_end[code.co_filename] = _operations_by_end(code.co_filename, *linecache.getlines(code.co_filename))
        # A method call's instruction starts at the method's name, if that is on a later line than its object.
        ending = self._by_end[code.co_filename].get((end_line, end_column), [])
        node = max((each for each in ending if _start(each) <= (line, column)), key=_start, default=None)
        above = node and parent(node)
        return above if isinstance(above, ast.AugAssign) and above.target is node else node


@functools.lru_cache(_REMEMBERED_FILES)
def _operations_by_end(name: str, *lines: str) -> dict[object, list[ast.expr | ast.stmt]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it compiled the file.
            file = File(ast.parse("".join(lines)).body, [])
    except (SyntaxError, ValueError):
        return {}
    file.name, file.lines = name, lines
    found: dict[object, list[ast.expr | ast.stmt]] = {}
    for node in ast.walk(file):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr_context | ast.operator | ast.unaryop | ast.boolop | ast.cmpop):
                vars(child)["parent"] = node  # The other kinds are single objects, which all trees share.
        if isinstance(node, _OPERATIONS):
            found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return found


def _start(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def parent(node: ast.AST) -> ast.AST | None:
    return vars(node).get("parent")


def outwards(node: ast.AST | None) -> Iterator[ast.AST]:
    """A node, and all that enclose it."""
    while node is not None:
        yield node
        node = parent(node)


def file_of(node: ast.AST) -> File:
    return next(each for each in outwards(node) if isinstance(each, File))


def statement_of(node: ast.AST) -> ast.stmt:
    return next(each for each in outwards(node) if isinstance(each, ast.stmt))


def scope_of(node: ast.AST) -> ast.AST:
    return next(each for each in outwards(node) if isinstance(each, (*_FUNCTIONS, *_INLINE_SCOPES, ast.ClassDef, File)))


def is_inline(node: ast.AST) -> bool:
    """Whether it is in a lambda or a comprehension, and so runs apart from its statement."""
    return isinstance(scope_of(node), _INLINE_SCOPES)


def is_compound(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") or isinstance(statement, ast.Match)


def has_own_lines(statement: ast.stmt) -> bool:
    """Whether a statement is a simple one that shares no line with another."""
    lines = file_of(statement).lines
    before = lines[statement.lineno - 1].encode()[: statement.col_offset].strip()
    after = lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :].strip()
    return not is_compound(statement) and not before and after[:1] in (b"", b"#")


def parameters_of(scope: ast.AST) -> list[str]:
    arguments = getattr(scope, "args", ast.Pass())
    return [each.arg for each in ast.iter_child_nodes(arguments) if isinstance(each, ast.arg)]


def called_name(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


def keyword(node: ast.AST, name: str) -> ast.expr | None:
    return next((each.value for each in getattr(node, "keywords", ()) if each.arg == name), None)


def operands_of(node: ast.AST) -> Iterator[ast.AST]:
    """The expressions whose values an operation takes, with tuples and lists taken apart."""
    given: list[ast.AST | None] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        given = [getattr(node.func, "value", None), *node.args, *(each.value for each in node.keywords if each.arg)]
    elif isinstance(node, ast.AugAssign):
        given.append(getattr(node.target, "slice", None))
    elif isinstance(above := parent(node), ast.Assign) and node in above.targets:
        given.append(above.value)
    for each in given:
        if isinstance(each, ast.Tuple | ast.List | ast.IfExp):
            yield from operands_of(each)
        elif isinstance(each, ast.expr):
            yield each


def mentions(node: ast.AST, path: ast.AST) -> bool:
    text = ast.unparse(path)
    return any(ast.unparse(each) == text for each in ast.walk(node) if isinstance(each, type(path)))


def bound_by(statement: ast.AST) -> list[str]:
    """What an assignment or a `for` gives new values to, as text."""
    if isinstance(statement, ast.Assign):
        pending = list(statement.targets)
    elif isinstance(statement, ast.For) or (isinstance(statement, ast.AnnAssign) and statement.value):
        pending = [statement.target]
    else:
        return []
    for target in pending:
        pending += getattr(target, "elts", ())
    return [ast.unparse(target) for target in pending]


def _reads_of(name: str, within: Iterable[ast.AST]) -> Iterator[ast.Name]:
    for node in itertools.chain.from_iterable(map(ast.walk, within)):
        if not isinstance(node, ast.Name) or node.id not in (name, "locals", "eval"):
            continue
        if isinstance(node.ctx, ast.Load) or isinstance(parent(node), ast.AugAssign):
            yield node


def is_read_after(name: str, node: ast.AST, spent: Collection[ast.AST]) -> bool:
    """Whether the value that a variable has while `node` runs may be read once that has finished.

    A value that the statement has loaded earlier may still be waiting to be used, unless it is in a `spent` operand.
    """
    statement = statement_of(node)
    if is_inline(node) or is_compound(statement):
        return True
    for read in _reads_of(name, [statement]):
        is_earlier = isinstance(node, ast.expr) and _start(read) < _start(node)
        if not any(each is node or (is_earlier and each in spent) for each in outwards(read)):
            return True
    if name in bound_by(statement):
        return False
    scope = scope_of(statement)
    later = (each for each in ast.walk(scope) if isinstance(each, _RUN_LATER) and each is not scope)
    if not isinstance(scope, _FUNCTIONS) or any(_reads_of(name, later)):
        return True  # Anything may read a global, as the next cell of a notebook does.
    for inner, outer in itertools.pairwise(outwards(statement)):
        if inner is scope:
            break
        if hasattr(outer, "handlers") and any(_reads_of(name, [outer])):
            return True
        block = next(value for _, value in ast.iter_fields(outer) if isinstance(value, list) and inner in value)
        following = block[block.index(inner) :] if isinstance(inner, ast.stmt) else [inner]
        verdict = False if isinstance(inner, ast.Return) else _first_use(name, following[1:])
        if verdict or (verdict is False and not _has_jumps(scope)):
            return verdict
        if isinstance(outer, LOOPS):
            header = outer.test if isinstance(outer, ast.While) else outer.iter
            again = name not in bound_by(outer) and _first_use(name, outer.body)
            if again or any(_reads_of(name, [header, *outer.orelse])):
                return True
    return False


def _has_jumps(scope: ast.AST) -> bool:
    return any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(scope))


def _first_use(name: str, statements: Sequence[ast.AST]) -> bool | None:
    """True if the statements may read a variable, False if they surely drop its value first, and otherwise None."""
    for statement in statements:
        if any(_reads_of(name, [statement])):
            return True
        if isinstance(statement, ast.Return) or (not isinstance(statement, ast.For) and name in bound_by(statement)):
            return False
    return None
