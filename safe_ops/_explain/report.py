"""What explain found, as data and as text."""

import dataclasses
import os
import textwrap
from collections.abc import Hashable, Sequence
from typing import Any, Literal

Kind = Literal["version", "silent", "hook"]

_OUTCOMES = {
    "version": "was overwritten before backward used it. Stock PyTorch raises in backward.",
    "silent": "was overwritten before backward used it. Stock PyTorch does not notice, and uses the new values.",
    "hook": "was overwritten after a backward hook wrapped it. Stock PyTorch raises in forward.",
}


@dataclasses.dataclass(frozen=True)
class Site:
    """An operator, and the innermost line outside PyTorch that led to it."""

    op: str
    file: str | None
    line: int | None
    source: str
    module: str | None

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
    saved: Site
    written: Site | None  # None if no operator in this thread made the write
    handled: bool  # the program's own use of safe_ops makes it harmless
    fix: str
    count: int = 1

    def __str__(self) -> str:
        what = f"A {'parameter' if self.parameter else 'tensor'} ({self.dtype}, {list(self.shape)})"
        repeats = f" Seen {self.count} times." if self.count > 1 else ""
        unseen = "its bytes changed" if self.kind == "silent" else "its version changed"
        writer = self.written.describe() if self.written else f"no PyTorch operator in this thread, but {unseen}"
        return "\n".join(
            [
                textwrap.fill(f"{what} {_OUTCOMES[self.kind]}{repeats}", 97, subsequent_indent="   "),
                f"   {'Wrapped' if self.kind == 'hook' else 'Saved'} by {self.saved.describe()}",
                f"   Overwritten by {writer}",
                textwrap.fill(
                    self.fix,
                    100,
                    initial_indent="   Handled: " if self.handled else "   Fix: ",
                    subsequent_indent="      ",
                    break_on_hyphens=False,
                ),
            ]
        )


class Report(Sequence[Conflict]):
    """The conflicts, in the order in which they came to light. `checked` counts backward's reads of saved tensors."""

    def __init__(self) -> None:
        self._conflicts: dict[Hashable, Conflict] = {}
        self.checked = 0

    def _add(self, identity: Hashable, conflict: Conflict) -> None:
        first = self._conflicts.setdefault(identity, conflict)
        if first is not conflict:
            first.count += 1

    def __len__(self) -> int:
        return len(self._conflicts)

    def __getitem__(self, index: Any) -> Any:
        return list(self._conflicts.values())[index]

    def __repr__(self) -> str:
        if not self and not self.checked:
            return "safe_ops checked nothing: no backward pass read a tensor that was saved under explain."
        if not self:
            return f"safe_ops found no in-place conflict in {_counted(self.checked, 'saved tensor')}."
        handled = sum(conflict.handled for conflict in self)
        aside = f", {handled} of them handled already" if handled else ""
        entries = (f"{number}. {conflict}" for number, conflict in enumerate(self, 1))
        return "\n\n".join([f"safe_ops found {_counted(len(self), 'in-place conflict')}{aside}.", *entries])


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
