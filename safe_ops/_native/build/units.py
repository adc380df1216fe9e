"""How the sources are grouped into the files that the compiler is given."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from . import CSRC

# As csrc/backend.h names them. The first two have the most kernels.
_DTYPES = ("Float", "BFloat16", "Double", "Half")


class Unit(NamedTuple):
    name: str
    sources: list[Path]
    preamble: str = ""

    def text(self) -> str:
        return self.preamble + "".join(f'#include "{source}"\n' for source in self.sources)


def sources_in(text: str) -> list[str]:
    """The paths that a unit's text includes."""
    return re.findall(r'^#include "(.*)"$', text, re.M)


def instruction_set() -> str:
    """The best that this machine has, as in csrc/cpu/isa_*.cpp."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def jobs() -> int:
    if os.environ.get("MAX_JOBS", "").isdigit():
        return max(int(os.environ["MAX_JOBS"]), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _kernels(isa: str) -> list[Unit]:
    """The CPU's kernels stay apart from all else, since they raise the compiler's target."""
    return [
        Unit(f"{source.stem}_{dtype}", [source], f"#define SAFE_OPS_DTYPE {dtype}\n")
        for dtype in _DTYPES
        for source in sorted(CSRC.glob(f"cpu/isa_{isa}.cpp"))
    ]


def _folders() -> list[Unit]:
    found = [
        Unit(folder.name, [path for path in sorted(folder.glob("*.cpp")) if not path.name.startswith("isa_")])
        for folder in sorted(CSRC.iterdir())
    ]
    return [unit for unit in found if unit.sources]


def for_any_machine() -> list[Unit]:
    """Every instruction set, and a unit for each folder, so that a change to one compiles little."""
    return [*_folders(), *_kernels("*")]


def _only(isa: str) -> str:
    """Tells csrc/cpu/backends.cpp that the other instruction sets are not linked."""
    return f"#define SAFE_OPS_ONLY_ISA {isa}\n"


def for_this_machine_by_folder() -> list[Unit]:
    """One instruction set. Every unit but that of csrc/cpu is one of `for_any_machine`, so they share their objects."""
    isa = instruction_set()
    folders = [Unit(f"cpu_{isa}", unit.sources, _only(isa)) if unit.name == "cpu" else unit for unit in _folders()]
    return [*folders, *_kernels(isa)]


def for_this_machine(count: int) -> list[Unit]:
    """One instruction set. Most of the other sources' time goes on PyTorch's headers, so they make `count` units."""

    def size(sources: list[Path]) -> int:
        return sum(source.stat().st_size for source in sources)

    isa = instruction_set()
    groups: list[list[Path]] = [[] for _ in range(count)]
    for folder in sorted(_folders(), key=lambda unit: -size(unit.sources)):
        min(groups, key=size).extend(folder.sources)
    # Python's headers want to come first.
    ordered = [sorted(group, key=lambda source: source.parent.name != "python") for group in groups if group]
    return [*(Unit(f"group_{index}", group, _only(isa)) for index, group in enumerate(ordered)), *_kernels(isa)]
