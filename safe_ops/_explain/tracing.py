"""Ties saves and writes to the expressions behind them, and notes which edits would keep the program's meaning."""

import ast
import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._torch import explain as private
from .._torch import frames
from . import namespaces, origin, syntax
from .edits import Change, Edit
from .namespaces import Step
from .origin import Origin

_REPEATING_VIEWS = ("expand", "expand_as", "broadcast_to", "unfold")  # A copy of one is larger than its source.
_FALSE_TWINS = ("bernoulli", "resize", "resize_as")  # Each means something else than the method with an underscore.


@dataclasses.dataclass
class Memory:
    """What the program's operations have done to one storage."""

    size: int  # in elements, like every size here
    maker: ast.AST | None = None  # None if it is older than the block
    writers: set[ast.AST | None] = dataclasses.field(default_factory=set)  # with all that called them
    saved_operands: set[ast.AST] = dataclasses.field(default_factory=set)
    needed: collections.Counter[ast.AST] = dataclasses.field(default_factory=collections.Counter)  # size, by saver


class _Extent(NamedTuple):
    memory: Memory
    offset: int
    size: int


class Reading(NamedTuple):
    """How a saved tensor reached the operator that saved it."""

    nodes: list[ast.AST | None]  # what each of the user's frames was running, innermost first
    extent: _Extent
    operands: list[list[ast.AST]]  # those that stand for it, in as many of the frames as it was handed down through
    target: ast.AST | None  # what the innermost operation writes to, if it is this tensor
    knows_target: bool  # That operation writes to nothing but its target.
    is_new: bool  # No call had returned its memory yet.


class Freedom(NamedTuple):
    """What could be changed at one run of a write."""

    path: ast.AST | None = None  # the name, attribute or entry that it goes through, if that could be given a copy
    twin: tuple[Edit, ...] | None = None  # what makes it out of place. Empty if that is a module's setting.
    keeps_type: bool = True  # The twin's result has the dtype and shape that the write leaves.
    gives_view: bool = False  # The twin's result shares the memory, as that of `unsqueeze` does.
    size: int = 0
    sharer: str | None = None  # something else that refers to the memory
    onlooker: str | None = None  # likewise, to the very elements that are written


@dataclasses.dataclass(eq=False)
class Writer:
    """One operation in the source that writes, over all its runs."""

    node: ast.AST
    runs: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)  # by its callers
    layers: set[int] = dataclasses.field(default_factory=set)  # the ids of the modules that do the writing
    freedoms: list[Freedom] = dataclasses.field(default_factory=list)
    overlapping: list[ast.AST] = dataclasses.field(default_factory=list)  # its other operands on the same memory


class Call(NamedTuple):
    op: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    records_gradients: bool


class Tracer:
    def __init__(self, part_of: Callable[[Tensor], Tensor | None]) -> None:
        self._part_of = part_of
        self._sources = syntax.Sources()
        self._outside = {(id(frame), id(frame.f_code)) for frame in frames.stack() if frames.is_users(frame)}
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        self._results: dict[ast.AST, _Extent] = {}  # the latest of each expression that PyTorch computes
        self.give_several: set[ast.AST] = set()  # Their value may be a tuple.
        self._writers: dict[Hashable, Writer] = {}
        self._can_search = True

    def _steps(self) -> list[Step]:
        """The user's frames, out to the one that began the block. A compiled graph has none."""
        steps = []
        for frame in () if origin.is_traced() else filter(frames.is_users, frames.stack()):
            steps.append(Step(frame, self._sources.running_in(frame)))
            if (id(frame), id(frame.f_code)) in self._outside:
                break
        return steps

    def _extent(self, value: object) -> _Extent | None:
        part = self._part_of(value) if isinstance(value, Tensor) else None
        if part is None:
            return None
        storage = part.untyped_storage()
        memory = self._memories.setdefault(storage, Memory(storage.nbytes() // part.element_size()))
        size = math.prod(size for size, stride in zip(part.shape, part.stride(), strict=True) if stride)
        return _Extent(memory, int(part.storage_offset()), min(size, memory.size))

    def _is_on(self, memory: Memory, value: object) -> bool:
        return (extent := self._extent(value)) is not None and extent.memory is memory

    def note_result(self, result: object, given: Sequence[Tensor]) -> None:
        frame = None if origin.is_traced() else frames.user_frame()
        if frame is None or (node := self._sources.running_in(frame)) is None:
            return
        is_several = isinstance(result, tuple | list)
        for extent in filter(None, map(self._extent, result if isinstance(result, tuple | list) else [result])):
            if extent.memory.maker is None and not any(self._is_on(extent.memory, each) for each in given):
                extent.memory.maker = node
            if is_several:
                self.give_several.add(node)
            else:
                self._results[node] = extent

    def _operands_on(self, memory: Memory, step: Step) -> dict[ast.AST, _Extent]:
        found = {}
        for operand in syntax.operands_of(step.node) if step.node else ():
            while syntax.called_name(operand) in _REPEATING_VIEWS:
                operand = _first_argument(operand, step) or ast.Pass()
            extent = self._extent(step.value_of(operand)) or self._results.get(operand)
            if extent and extent.memory is memory and operand not in self.give_several:
                found[operand] = extent
        return found

    def reading_of(self, tensor: Tensor) -> Reading | None:
        steps, extent = self._steps(), self._extent(tensor)
        if extent is None or not steps or steps[0].node is None:
            return None
        memory, target = extent.memory, _target_of(steps[0])
        found = self._operands_on(memory, steps[0])
        exact = [operand for operand, each in found.items() if each.offset == extent.offset] or list(found)
        levels = [[operand for operand in exact if operand is not target]]
        if levels[0]:
            extent = max((found[operand] for operand in levels[0]), key=lambda each: each.size)
        for outer in steps[1:]:
            if not levels[-1] or not all(map(_is_parameter, levels[-1])):
                break
            levels.append([operand for operand, each in self._operands_on(memory, outer).items() if each == extent])
        memory.saved_operands.update(*levels)
        operands, nodes = [level for level in levels if level], [step.node for step in steps]
        return Reading(nodes, extent, operands, target if target in exact else None, bool(target), memory.maker is None)

    def writer_of(self, tensor: Tensor | None, where: Origin) -> Writer | None:
        """Notes that the present operation writes to a tensor."""
        nodes = [step.node for step in self._steps()]
        if extent := self._extent(tensor):
            extent.memory.writers.update(nodes)
        if not nodes or nodes[0] is None:
            return None
        writer = self._writers.setdefault((nodes[0], where.identity()), Writer(nodes[0]))
        if where.in_inplace_module and private.current_node() is None:  # A checkpoint's replay is no other caller.
            writer.layers.add(id(where.innermost_module()))
        return writer

    def sharing_layers_with(self, writer: Writer) -> list[Writer]:
        """Itself, and the other calls that a change to its modules' `inplace` would reach."""
        return [each for each in self._writers.values() if each.layers & writer.layers]

    def note_write(self, tensor: Tensor, call: Call, where: Origin, refused: bool) -> Writer | None:
        """Call while the writing line is still on the stack. An edit must suit all its runs, with a conflict or not."""
        writer, steps, extent = self.writer_of(tensor, where), self._steps(), self._extent(tensor)
        if writer is None or extent is None:
            return None
        node, step = writer.node, steps[0]
        target = node.target if isinstance(node, ast.AugAssign) and call.op != "__setitem__" else None
        if isinstance(target, ast.Subscript) and step.value_of(target) is not tensor and not refused:
            return writer  # The same statement goes on to assign to the slice.
        callers = tuple(each.node for each in steps)
        writer.runs[callers] += 1
        if writer.runs[callers].bit_count() == 1:  # The search is slow, so a loop is examined ever less often.
            writer.freedoms.append(self._freedom(tensor, extent, call, where, steps))
            writer.overlapping = [
                each for each in self._operands_on(extent.memory, step) if each is not _target_of(step)
            ]
        return writer

    def _freedom(self, tensor: Tensor, extent: _Extent, call: Call, where: Origin, steps: list[Step]) -> Freedom:
        step, memory = steps[0], extent.memory
        assert step.node
        is_state = where.in_optimizer or isinstance(_torch.root(tensor), torch.nn.Parameter)
        if memory.maker is None or is_state or not self._can_search:
            return Freedom()  # Anything may refer to it.
        within = ast.walk(_target_of(step) or step.node)
        paths = {ast.unparse(each): each for each in within if self._is_on(memory, step.value_of(each))}
        path = next(iter(paths.values())) if len(paths) == 1 else None
        held = step.value_of(path) if path else tensor
        try:
            is_leaf = held.is_leaf and held.requires_grad
        except RuntimeError:  # It is a locked view whose base has been written, so it may not even be read.
            return Freedom()
        loses_history = torch.is_inference_mode_enabled() or (held.requires_grad and not call.records_gradients)
        if loses_history or held.retains_grad or (path and is_leaf and _has_gradient_taken(path)):
            return Freedom()

        root = next((each.id for each in ast.walk(path) if isinstance(each, ast.Name)), None) if path else None
        try:
            is_wanted = functools.partial(self._is_on, memory)
            others = list(namespaces.references(steps, is_wanted, root, memory.saved_operands))
        except namespaces.TooManyObjects:
            self._can_search = False
            return Freedom()
        own = next((each for each in others if _is_reference_by(path, root, held, steps, each)), None)
        others = [each for each in others if each is not own]
        sharer, onlooker = (
            next((_describe(each, step) for each in group), None)
            for group in (others, (each for each in others if _overlap(*map(self._part_of, (each.tensor, held)))))
        )

        assignable = path if path and step.can_assign(path) else None
        is_needed = own is not None and ast.unparse(path or step.node) not in syntax.bound_by(_statement(step))
        twin, result = _twin(step, tensor, call, where, assignable if held is tensor else None, is_needed)
        gives_view = self._is_on(memory, result)
        keeps_type = result is None or gives_view or (result.dtype, result.shape) == (tensor.dtype, tensor.shape)
        can_copy = syntax.has_own_lines(_statement(step)) and not syntax.is_inline(step.node)
        size = (self._extent(held) or extent).size
        return Freedom(assignable if can_copy else None, twin, keeps_type, gives_view, size, sharer, onlooker)


def _statement(step: Step) -> ast.stmt:
    assert step.node
    return syntax.statement_of(step.node)


def _is_parameter(operand: ast.AST) -> bool:
    scope = syntax.scope_of(operand)
    if not isinstance(operand, ast.Name) or operand.id not in syntax.parameters_of(scope):
        return False
    return not any(operand.id in syntax.bound_by(each) for each in ast.walk(scope))


def _first_argument(call: Any, step: Step) -> ast.AST | None:
    """The tensor on which a method or a function works."""
    owner = getattr(call.func, "value", None)
    if owner is not None and not isinstance(step.value_of(owner), ModuleType | type):
        return owner
    return call.args[0] if call.args else None


def _target_of(step: Step) -> ast.AST | None:
    """The expression that an operation writes to, where its syntax tells."""
    node = step.node
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    if not isinstance(node, ast.Call):
        return None
    if out := syntax.keyword(node, "out"):
        return out
    if isinstance(layer := step.value_of(node.func), torch.nn.Module):
        return next(iter(node.args), None) if vars(layer).get("inplace") is True and _is_torchs(layer) else None
    flag = syntax.keyword(node, "inplace")
    is_in_place = syntax.called_name(node).endswith("_") or (flag is not None and step.value_of(flag) is not False)
    return _first_argument(node, step) if is_in_place else None


def _is_torchs(layer: torch.nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.")


def _has_gradient_taken(path: ast.AST) -> bool:
    """Whether the function asks for a leaf's gradient under this name, which must then go on meaning the leaf."""
    return any(
        syntax.mentions(node, path)
        for node in ast.walk(syntax.scope_of(path))
        if getattr(node, "attr", "") == "grad" or syntax.called_name(node) in ("grad", "backward")
    )


def _is_reference_by(
    path: ast.AST | None, root: str | None, held: Tensor, steps: list[Step], reference: namespaces.Reference
) -> bool:
    if path is None or reference.tensor is not held:
        return False
    if not isinstance(path, ast.Name):
        return not reference.is_direct
    is_same_scope = reference.step is steps[0] or not (steps[0].in_function or reference.step.in_function)
    return reference.is_direct and reference.variable == root and is_same_scope


def _describe(reference: namespaces.Reference, writing: Step) -> str:
    name = f"`{reference.variable}`" if reference.is_direct else f"something in `{reference.variable}`"
    is_elsewhere = reference.step is not writing and reference.variable in reference.step.frame.f_code.co_varnames
    return f"{name} in {reference.step.frame.f_code.co_name}()" if is_elsewhere else name


def _overlap(a: Any, b: Any) -> bool:
    """Whether two tensors on one storage have an element in common."""
    if a.dtype != b.dtype:
        return True
    ends = (t.storage_offset() + sum(n * step for n, step in zip(t.shape, t.stride(), strict=True)) for t in (a, b))
    marks = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _twin(
    step: Step, tensor: Tensor, call: Call, where: Origin, path: ast.AST | None, is_needed: bool
) -> tuple[tuple[Edit, ...] | None, Tensor | None]:
    """The edits that make a write out of place, and what it then gives, if that could differ in type.

    `path` stands for the tensor itself, and `is_needed` says that the program reads the tensor again by its path.
    """
    node, target = step.node, _target_of(step)
    assert node
    last = node  # In `x.mul_(2).add_(1)`, the later calls go on to write to the new tensor.
    while isinstance(above := syntax.parent(last), ast.Attribute) and above.attr.endswith("_"):
        last = syntax.parent(above) or above
    whole = node if isinstance(node, ast.AugAssign) else syntax.parent(last)
    is_statement = isinstance(whole, ast.Expr | ast.AugAssign)

    if where.innermost_module() is not None:
        is_inner = path is None and not is_needed  # The tensor is one that a container hands from layer to layer.
        return () if where.in_inplace_module and (is_inner or not (is_needed or is_statement)) else None, None
    edits, result = [Edit(node, Change.OUT_OF_PLACE)], None
    if call.kwargs.get("inplace") is True:
        flag = syntax.keyword(node, "inplace")
        if not flag and not any(step.value_of(each) is True for each in getattr(node, "args", [])[-1:]):
            return None, None
    elif target is None or (result := _try_out_of_place(node, call)) is None:
        return None, None
    if whole and is_statement and path:
        is_wider = result is not None and result.dtype != tensor.dtype and torch.can_cast(result.dtype, tensor.dtype)
        if result is not None and is_wider and isinstance(node, ast.AugAssign):
            edits, result = [*edits, Edit(node, Change.KEEP_DTYPE, path)], result.to(tensor.dtype)
        return (*edits, Edit(whole, Change.ASSIGN, path)), result
    return (None if is_statement or is_needed else tuple(edits)), result


def _try_out_of_place(node: ast.AST, call: Call) -> Tensor | None:
    name = call.op.replace("__i", "__") if call.op.startswith("__i") else call.op.removesuffix("_")
    if call.kwargs.get("out") is not None:
        function = call.function if syntax.keyword(node, "out") else None
    elif isinstance(node, ast.AugAssign) or getattr(getattr(node, "func", None), "attr", None) == call.op:
        function = getattr(Tensor, name, None) if name not in _FALSE_TWINS else None
    else:
        function = None
    devices = {each.device for each in (*call.args, *call.kwargs.values()) if isinstance(each, Tensor) and each.is_cuda}
    if function is not None and "generator" not in call.kwargs:
        with contextlib.suppress(Exception), torch.random.fork_rng(list(devices)):
            result = function(*call.args, **{name: value for name, value in call.kwargs.items() if name != "out"})
            return result if isinstance(result, Tensor) else None
    return None
