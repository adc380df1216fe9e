"""What explain found, as data and as text."""

import dataclasses
import os
import re
import textwrap
from collections.abc import Hashable, Sequence
from typing import Any, Literal

Kind = Literal[
    "version",
    "silent",
    "hook",
    "leaf",
    "view",
    "inference",
    "overlap",
    "transform",
    "cached",
    "dropped_hook",
    "gradient",
    "compiled",
    "refused",
]

OUTCOMES = {
    "version": "was overwritten before backward used it. Stock PyTorch raises in backward.",
    "silent": "was overwritten before backward used it. Stock PyTorch does not notice, and uses the new values.",
    "hook": "was overwritten after a backward hook wrapped it. Stock PyTorch raises in forward.",
}
_UNBREAKABLE = "\0"  # It stands for a space in code, which is to be copied as one line.
# How an entry introduces its two sites, where that is not "Made by" and "Refused at".
_LABELS = {
    **dict.fromkeys(["version", "silent", "compiled"], ("Saved by", "Overwritten by")),
    "hook": ("Wrapped by", "Overwritten by"),
    "cached": ("Made by", "Overwritten by"),
    "dropped_hook": ("Hooked by", "Overwritten by"),
    "gradient": ("Shared by the backward pass of", "Overwritten by"),
}


@dataclasses.dataclass(frozen=True)
class Site:
    """An operator, and the innermost line outside PyTorch that led to it."""

    op: str
    file: str | None = None
    line: int | None = None
    source: str = ""
    module: str | None = None

    def describe(self) -> str:
        module = f" in {self.module}" if self.module else ""
        if self.file is None:
            return f"{self.op}{module}"
        place = f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"
        return f"{self.op}{module}\n      {place}: {self.source}".removesuffix(": ")


@dataclasses.dataclass
class Conflict:
    """A tensor that autograd relied on, and the write that spoiled it. Repeats add to `count` alone."""

    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    parameter: bool
    saved: Site  # where it was saved, or for the kinds in which it was not, where it came from
    written: Site | None  # None if no operator in this thread made the write
    handled: bool  # the program's own use of safe_ops makes it harmless
    fix: str
    count: int = 1
    cause: str = ""  # a sentence

    def __post_init__(self) -> None:
        what = f"A {'parameter' if self.parameter else 'tensor'}"
        what += f" ({self.dtype}, {list(self.shape)})" if self.dtype else ""
        if not self.cause.startswith(what):
            self.cause = f"{what} {self.cause or OUTCOMES[self.kind]}"

    def __str__(self) -> str:
        first, second = _LABELS.get(self.kind, ("Made by", "Refused at"))
        repeats = f" Seen {self.count} times." if self.count > 1 else ""
        unseen = "its bytes changed" if self.kind == "silent" else "its version changed"
        writer = self.written.describe() if self.written else f"no PyTorch operator in this thread, but {unseen}"
        return "\n".join(
            [
                textwrap.fill(f"{self.cause}{repeats}", 97, subsequent_indent="   "),
                f"   {first} {self.saved.describe()}",
                f"   {second} {writer}",
                textwrap.fill(
                    re.sub("`.*?`", lambda code: code[0].replace(" ", _UNBREAKABLE), self.fix),
                    100,
                    initial_indent="   Handled: " if self.handled else "   Fix: ",
                    subsequent_indent="      ",
                    break_on_hyphens=False,
                    break_long_words=False,
                ).replace(_UNBREAKABLE, " "),
            ]
        )


class Report(Sequence[Conflict]):
    """The conflicts, in the order in which they came to light. `checked` counts backward's reads of saved tensors."""

    def __init__(self) -> None:
        self._conflicts: dict[Hashable, Conflict] = {}
        self.checked = 0

    def _add(self, identity: Hashable, conflict: Conflict) -> Conflict:
        """Gives the entry that stands for it."""
        first = self._conflicts.setdefault(identity, conflict)
        if first is not conflict:
            first.count += 1
        return first

    def _listed(self) -> list[Conflict]:
        """A write that is a conflict in eager mode too is listed as that alone."""
        found = list(self._conflicts.values())
        eager = {_line_and_outcome(each) for each in found if each.kind == "version"}
        return [each for each in found if each.kind != "compiled" or _line_and_outcome(each) not in eager]

    def __len__(self) -> int:
        return len(self._listed())

    def __getitem__(self, index: Any) -> Any:
        return self._listed()[index]

    def __repr__(self) -> str:
        if not self and not self.checked:
            return "safe_ops checked nothing: no backward pass read a tensor that was saved under explain."
        if not self:
            return f"safe_ops found no in-place conflict in {_counted(self.checked, 'saved tensor')}."
        handled = sum(conflict.handled for conflict in self)
        aside = f", {handled} of them handled already" if handled else ""
        entries = (f"{number}. {conflict}" for number, conflict in enumerate(self, 1))
        return "\n\n".join([f"safe_ops found {_counted(len(self), 'in-place conflict')}{aside}.", *entries])


def _line_and_outcome(conflict: Conflict) -> Hashable:
    return conflict.written and (conflict.written.file, conflict.written.line), conflict.handled


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
