"""Keeps one run's results in results.json, and makes the docs' tables and chart: `python benchmarks/publish.py`.

In a page, a table lies between `<!-- name -->` and `<!-- end -->`, where `name` is a key of `tables()`.
"""

import dataclasses
import importlib.metadata
import itertools
import json
import re
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from safe_ops._tools.bench import report
from safe_ops._tools.bench.race import BUDGETED, CHECKPOINT, OURS, STOCK, Result
from safe_ops._tools.bench.variants import COMPILED, MORE
from safe_ops._tools.cli import info

ROOT = Path(__file__).resolve().parents[1]
DATA, DRAFT = ROOT / "benchmarks" / "results.json", ROOT / "build" / "results.json"
PAGES, CHART = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"), ROOT / "docs" / "models.png"
SECTIONS = ("real", "families", "logits", "programs", "losses", "modelled", "guard", "ops", "peers")  # as they are run

AS_CHECKPOINT, TIGHTER, BY_HAND = f"{BUDGETED}, same peak", f"{BUDGETED}, tighter", "by hand"
GUARD, IDLE_HOOKS, MUTATION = "guard", "hooks that do nothing", "allow_mutation_on_saved_tensors"
CONVERT = "`convert(model)`"
Race = dict[str, Result]  # by contender


class Run:
    """Writes a draft as each case ends. Only a run of every case replaces the published one, so none is mixed in."""

    def __init__(self) -> None:
        self.cases, self._stored, self._start = 0, 0, time.time()
        self._sections: dict[str, list[str]] = {}

    def store(self, section: str, results: Iterable[Any]) -> None:
        self._sections.setdefault(section, []).extend(map(_line, results))
        self._stored += 1
        facts = info.facts()
        run = {name: facts[name] for name in ("processor", "threads", "torch", "python")}
        run["instructions"] = torch.backends.cpu.get_cpu_capability()
        run["transformers"] = importlib.metadata.version("transformers")
        run["minutes"] = f"{(time.time() - self._start) / 60:.0f}"
        parts = [f'"{name}": [\n ' + ",\n ".join(lines) + "\n]" for name, lines in self._sections.items()]
        DRAFT.parent.mkdir(exist_ok=True)
        DRAFT.write_text("{\n" + ",\n".join([f'"run": {json.dumps(run)}', *parts]) + "\n}\n")

    def finish(self) -> str:
        if self._stored < self.cases or len(self._sections) < len(SECTIONS):
            return f"Nothing was published, since not every case ran. The results of those that did are in {DRAFT}."
        DRAFT.replace(DATA)
        write_pages()
        return f"Published in {DATA}, the pages and the chart."


def _line(result: Any) -> str:
    fields = {name: value for name, value in dataclasses.asdict(result).items() if value is not None}
    return json.dumps({name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in fields.items()})


def _races(rows: list[dict[str, Any]]) -> list[Race]:
    races = report.by_race([Result(**row) for row in rows])
    return [{result.contender: result for result in race} for _, race in races]


def _title(case: str) -> str:
    """A model's case, with its input's shape but not the dtype and layout that all of them have."""
    return re.sub(r" (\S+) float32 contiguous.*", r", \1", case)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cell(race: Race, name: str) -> str:
    result = race[name]
    cell = f"{result.peak_bytes / race[STOCK].peak_bytes:.2f} / {1 / result.speedup:.2f}"
    return cell + " (over)" * result.is_over_budget


def _shares(races: list[Race], what: str, columns: dict[str, str], with_noise: bool = True) -> str:
    """A row for each race. `columns` has each contender's heading."""
    rows = []
    for race in races:
        stock, noise = race[STOCK], max(result.farthest for result in race.values())
        rows.append([_title(stock.case), f"{stock.peak_bytes / 2**20:,.0f}", *(_cell(race, name) for name in columns)])
        rows[-1] += [f"±{noise:.2f}"] * with_noise
    return _table([what, "Stock, MiB", *columns.values(), *["Noise"] * with_noise], rows)


def _headlines(races: list[Race]) -> str:
    columns = {
        OURS: CONVERT,
        CHECKPOINT: "Checkpointing",
        AS_CHECKPOINT: "`budget=` its peak",
        TIGHTER: "A tighter one",
    }
    results = [result for race in races for result in race.values()]
    note = (
        "Each cell is peak memory / step time, as shares of stock PyTorch's. A time typically varied by\n"
        f"±{statistics.median(result.farthest for result in results if result.contender != STOCK):.2f} between rounds."
    )
    if any(result.is_over_budget for result in results):
        note += ' "Over" marks a budget that could not be met.'
    return f"{_shares(races, 'Model and batch', columns, with_noise=False)}\n\n{note}"


def _real(races: list[Race]) -> str:
    """What the README's table leaves out."""
    rows = [
        [
            _title(race[STOCK].case).rpartition(",")[0],
            f"{race[STOCK].seconds:.1f}",
            f"±{max(result.farthest for result in race.values()):.2f}",
            *(f"{size / 2**20:,.0f}" for size in (race[STOCK].resting_bytes, race[AS_CHECKPOINT].budget_bytes)),
            f"{race[TIGHTER].budget_bytes / 2**20:,.0f}",
        ]
        for race in races
    ]
    sizes = ["Held between steps, MiB", "Checkpointing's peak, MiB", "The tighter budget, MiB"]
    return _table(["Model", "Stock's step, s", "Noise", *sizes], rows)


def _families(races: list[Race]) -> str:
    columns = {OURS: CONVERT, MORE: '`"more"`', CHECKPOINT: "Checkpointing", AS_CHECKPOINT: "`budget=` its peak"}
    means = [
        f"{statistics.geometric_mean(race[name].peak_bytes / race[STOCK].peak_bytes for race in races):.2f} / "
        f"{statistics.geometric_mean(1 / race[name].speedup for race in races):.2f}"
        for name in columns
    ]
    return f"{_shares(races, 'Model and input', columns)}\n| Geometric mean | | {' | '.join(means)} | |"


def _peers(races: list[Race]) -> str:
    columns = {
        "compile": "`compile`",
        "compile, budget 0.5": "With its budget at 0.5",
        COMPILED: "`compile(convert())`",
    }
    waits = ", ".join(f"{race[name].compile_seconds:.0f}" for race in races for name in columns)
    note = f"Compiling took {waits} seconds, in that order. The later ones reuse kernels that the first compiled."
    return f"{_shares(races, 'Model and input', columns)}\n\n{note}"


def _guard(races: list[Race]) -> str:
    columns = {GUARD: "`guard()`", OURS: CONVERT, IDLE_HOOKS: "Hooks that do nothing", MUTATION: f"`{MUTATION}`"}
    rows = [[race[STOCK].case, *(f"{1 / race[name].speedup:.2f}" for name in columns)] for race in races]
    return _table(["Model", *columns.values()], rows)


def _ops(results: list[dict[str, Any]]) -> str:
    kinds, rows = [*map(" ".join, itertools.product(("float32", "bfloat16"), ("contiguous", "channels_last")))], []
    for op, group in itertools.groupby(results, lambda row: row["case"].split()[0]):
        own = {row["case"]: row["speedup"] for row in group}
        means = [statistics.geometric_mean(own[case] for case in own if case.endswith(kind)) for kind in kinds]
        rows.append([f"`{op}`", str(len(own)), *(f"{ratio:.2f}" for ratio in (*means, min(own.values())))])
    return _table(["Op", "Cases", *kinds, "Slowest case"], rows)


def _modelled(results: list[dict[str, Any]]) -> str:
    columns = {"peak": "Peak", "launches": "Launches", "moved": "Bytes moved", "flops": "Flops"}
    columns |= {"modelled": "Modelled time", "host": "Host time"}
    rows = []
    for case, (stock, *others) in itertools.groupby(results, lambda row: row["case"]):
        rows.append([case, *(", ".join(f"{own[name] / stock[name]:.2f}" for own in others) for name in columns)])
    return _table(["Model, on the stand-in", *columns.values()], rows)


def tables() -> dict[str, str]:
    data = json.loads(DATA.read_text())
    races = {name: _races(data[name]) for name in SECTIONS if name not in ("modelled", "ops")}
    run = (
        "`./run bench --publish` measured every figure in one sitting of {minutes} minutes on {threads} threads of\n"
        "{processor} ({instructions}), with torch {torch}, transformers {transformers} and Python {python}.\n"
        "The real models, the families and `torch.compile` had {rounds} rounds, and the rest had at least {others}."
    )
    slow = ("real", "families", "peers")
    rounds = min(row["rounds"] for name in slow for row in data[name])
    others = min(row["rounds"] for name in SECTIONS if name not in (*slow, "modelled") for row in data[name])
    return {
        "headlines": _headlines(races["real"]),
        "run": run.format(**data["run"], rounds=rounds, others=others),
        "real": _real(races["real"]),
        "families": _families(races["families"]),
        "peers": _peers(races["peers"]),
        "logits": _shares(races["logits"], "Model", {OURS: CONVERT, BUDGETED: "A fifth", BY_HAND: "Chunked by hand"}),
        "programs": _shares(races["programs"], "Program", {BUDGETED: "A quarter", BY_HAND: "By hand"}),
        "losses": _shares(races["losses"], "Logits", {OURS: "Our loss"}),
        "modelled": _modelled(data["modelled"]),
        "guard": _guard(races["guard"]),
        "ops": _ops(data["ops"]),
    }


def rendered(page: Path) -> str:
    made = tables()
    return re.sub(
        r"<!-- (.*?) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{made[found[1]]}\n<!-- end -->",
        page.read_text(),
        flags=re.S,
    )


def write_pages() -> None:
    for page in PAGES:
        page.write_text(rendered(page))
    report.chart([Result(**row) for row in json.loads(DATA.read_text())["real"]], _title).savefig(CHART, dpi=110)


if __name__ == "__main__":
    write_pages()
