"""Chooses, for each write, the cheapest edit that ends its conflicts and leaves the program's meaning alone.

Giving the saving op a copy always leaves the meaning alone, and costs what is saved. Moving the write to a new tensor
costs the whole tensor each time, and suits only a write that nothing else is to see.
"""

import ast
import collections
import dataclasses
import math
from collections.abc import Iterator

from .. import _torch
from . import advice, edits, syntax
from .advice import Advice, Cure
from .edits import Change, Edit
from .report import Conflict
from .saved import Saved, Write
from .tracing import Freedom, Reading, Tracer, Writer

# Where some saving op cannot be given a copy, the write's edit may keep this many times what was saved.
_TOLERATED_COST = 2
# Copies that add up to more than this many times their tensor are worth a warning.
_NOTABLE_GROWTH = 2


@dataclasses.dataclass
class _Case:
    """One entry of the report at one write, over all its repeats."""

    conflict: Conflict
    advice: Advice
    module: str | None
    savers: set[ast.AST | None] = dataclasses.field(default_factory=set)  # with all that called them
    # For each way in which the tensor was saved, the edits that give it a copy, from the innermost frame outwards.
    copies: set[tuple[tuple[Edit, ...], ...]] = dataclasses.field(default_factory=set)
    is_written_again: bool = False
    growth: float = 0


@dataclasses.dataclass
class _Group:
    cases: dict[int, _Case] = dataclasses.field(default_factory=dict)  # by their entry's id
    spoiling_runs: int = 0
    saved_size: int = 0


class Fixes:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._groups: dict[Writer, _Group] = {}

    def note(self, conflict: Conflict, given: Advice, write: Write, saved: Saved | None) -> None:
        if write.writer is None or not given.cure:
            return
        group = self._groups.setdefault(write.writer, _Group())
        module = write.origin.site(write.op).module
        case = group.cases.setdefault(id(conflict), _Case(conflict, given, module))
        group.spoiling_runs += not write.spoiled
        reading = saved and saved.reading
        if saved is None or not reading or not reading.nodes[0]:
            write.spoiled.add(None)
            case.savers.add(write.writer.node if saved else None)
            case.copies.add(())
            return
        case.savers.update(reading.nodes)
        case.copies.add(tuple(self._copies(reading, saved, write.writer)))
        case.is_written_again |= _torch.version(saved.live) > saved.version + 1
        memory, offset, size = reading.extent
        if (key := (reading.nodes[max(len(reading.operands) - 1, 0)], offset, size)) not in write.spoiled:
            write.spoiled.add(key)
            group.saved_size += size
            memory.needed[reading.nodes[0]] += size
            case.growth = max(case.growth, memory.needed[reading.nodes[0]] / max(memory.size, 1))

    def _copies(self, reading: Reading, saved: Saved, writer: Writer) -> Iterator[tuple[Edit, ...]]:
        node, memory, target = reading.nodes[0], reading.extent.memory, reading.target
        assert node
        for operands, caller in zip(reading.operands, reading.nodes, strict=False):
            if caller in memory.writers and not (caller is node and reading.knows_target):
                return  # A write in there might go to the copy.
            yield tuple(Edit(operand, Change.CLONE) for operand in operands)
        if reading.operands or node in self._tracer.give_several:
            return
        if target is None:
            is_result = memory.maker is node and node is not writer.node and (reading.is_new or node in memory.writers)
            if (
                is_result and isinstance(node, ast.expr) and not saved.origin.calls_observed_module()
            ):  # A hook might keep it.
                yield (Edit(node, Change.CLONE),)
        elif node not in memory.writers:  # Its `inplace` was False.
            yield (Edit(target, Change.CLONE),)
        elif memory.maker is target:
            yield (Edit(node, Change.CLONE),)
        elif isinstance(node, ast.Call) and not any(isinstance(each, ast.Call) for each in ast.walk(target)):
            yield (Edit(node, Change.ON_A_COPY, target),)

    def settle(self) -> None:
        """Gives each entry its fix, from all that has been seen so far."""
        sharing = self._tracer.sharing_layers_with
        plans = [(each, *plan) for each, group in self._groups.items() for plan in _plan(each, group, sharing(each))]
        switched = {each.node for writer, _, chosen in plans if chosen == () for each in sharing(writer)}
        plans = [(writer, case, chosen and _after_switching(chosen, switched)) for writer, case, chosen in plans]
        everyones = [edit for _, _, chosen in plans for edit in chosen or ()]
        by_entry = collections.defaultdict(list)
        for writer, case, chosen in plans:
            by_entry[id(case.conflict)].append((writer, case, chosen))
        for parts in by_entry.values():
            sentences = []
            for writer, case, chosen in parts:
                if chosen is None:
                    sharers = (each.onlooker or each.sharer for each in writer.freedoms)
                    sentences += [case.advice.words, advice.for_sharer(next(filter(None, sharers), None))]
                elif case.growth > _NOTABLE_GROWTH and case.conflict.saved.op == "gather":
                    sentences.append(advice.GATHER_BY_INDEXING)
                elif not chosen:
                    sentences.append(f"Set inplace=False on {case.module}.")
                else:
                    sentences += edits.sentences(chosen, everyones, writer.node)
                    if case.growth > _NOTABLE_GROWTH and any(edit.change is Change.CLONE for edit in chosen):
                        sentences.append(advice.for_growth(case.growth))
            case.conflict.fix = case.advice.around(" ".join(dict.fromkeys(filter(None, sentences))))


def _after_switching(chosen: tuple[Edit, ...], switched: set[ast.AST]) -> tuple[Edit, ...]:
    """A module that loses its `inplace` has no write left to move to a copy."""
    return tuple(
        Edit(edit.node, Change.CLONE) if edit.change is Change.ON_A_COPY and edit.node in switched else edit
        for edit in chosen
    )


def _plan(writer: Writer, group: _Group, peers: list[Writer]) -> Iterator[tuple[_Case, tuple[Edit, ...] | None]]:
    """Each case with its edits. None stands for advice in words, and no edits for a module's setting."""
    cases = list(group.cases.values())
    freedom = _common(writer.freedoms)
    cure = Cure(0)
    for case in cases:
        cure |= case.advice.cure
    # A later write to any part of the memory would spoil a saved tensor again, but stock refuses only this one.
    is_free = not (freedom.sharer if Cure.COPY_SAVED in cure else freedom.onlooker)
    is_alone = is_free and freedom.path is not None
    copies = {id(case): _copy_saved(case, writer, freedom.path if is_alone else None) for case in cases}
    can_copy_all = all(each is not None for each in copies.values())
    limit = group.saved_size * (1 if can_copy_all else _TOLERATED_COST) if group.saved_size else math.inf

    keeps_meaning = freedom.keeps_type or Cure.OTHER_TYPE in cure
    is_enough = not (freedom.gives_view and any(case.is_written_again for case in cases))
    has_twin = is_free and freedom.twin is not None and keeps_meaning and is_enough
    others = (_common(peer.freedoms) for peer in peers if peer is not writer)
    has_twin = has_twin and all(each.twin == () and not each.sharer for each in others)
    is_cheapest = freedom.gives_view or group.spoiling_runs * freedom.size <= limit
    if has_twin and is_cheapest and all(Cure.TWIN in case.advice.cure for case in cases):
        yield from ((case, freedom.twin) for case in cases)
        return

    statement = syntax.statement_of(writer.node)
    helped = [case for case in cases if Cure.COPY_FIRST in case.advice.cure and not _is_saved_in(statement, [case])]
    first = None
    if is_alone and helped and freedom.path:
        place = _outermost_place(statement, freedom.path, helped)
        runs = writer.runs.total() if place is statement else group.spoiling_runs
        if runs * freedom.size <= limit:
            first = (Edit(place, Change.CLONE_BEFORE, freedom.path),)
    for case in cases:
        yield case, first if first and any(case is each for each in helped) else copies[id(case)]


def _common(freedoms: list[Freedom]) -> Freedom:
    """What every run allows."""
    if not freedoms:
        return Freedom()
    first = freedoms[0]
    return Freedom(
        first.path if all(each.path is first.path for each in freedoms) else None,
        first.twin if all(each.twin == first.twin for each in freedoms) else None,
        all(each.keeps_type for each in freedoms),
        first.gives_view,
        min(each.size for each in freedoms),
        next((each.sharer for each in freedoms if each.sharer), None),
        next((each.onlooker for each in freedoms if each.onlooker), None),
    )


def _copy_saved(case: _Case, writer: Writer, path: ast.AST | None) -> tuple[Edit, ...] | None:
    """`path` is all that refers to the memory. A function that is handed part of it can then share one copy."""
    if Cure.COPY_OPERAND in case.advice.cure:
        return tuple(Edit(operand, Change.CLONE) for operand in writer.overlapping) or None
    if Cure.COPY_SAVED not in case.advice.cure or () in case.copies:
        return None
    chosen: list[Edit] = []
    for levels in case.copies:
        chosen += next((level for level in levels if all(_is_part_of(path, edit.node) for edit in level)), levels[0])
    return tuple(chosen)


def _is_part_of(path: ast.AST | None, operand: ast.AST) -> bool:
    if path is None or syntax.scope_of(path) is not syntax.scope_of(operand):
        return False
    return syntax.mentions(operand, path) and ast.unparse(path) not in syntax.bound_by(syntax.statement_of(operand))


def _is_saved_in(statement: ast.AST, cases: list[_Case]) -> bool:
    return any(statement in syntax.outwards(saver) for case in cases for saver in case.savers)


def _outermost_place(statement: ast.stmt, path: ast.AST, cases: list[_Case]) -> ast.AST:
    """One copy serves a whole loop in which the variable keeps its tensor, and nothing saves that."""
    place: ast.AST = statement
    for loop in syntax.outwards(statement):
        if loop is syntax.scope_of(statement) or not isinstance(path, ast.Name) or _is_saved_in(loop, cases):
            break
        names = (each for each in ast.walk(loop) if isinstance(each, ast.Name) and each.id == path.id)
        if any(not isinstance(each.ctx, ast.Load) for each in names):
            break
        if isinstance(loop, syntax.LOOPS):
            place = loop
    return place
