"""Keeps results in results.json, and makes the docs' tables and chart from it: `python benchmarks/publish.py`.

In a page, a table lies between `<!-- name -->` and `<!-- end -->`, where `name` is a key of `tables()`.
"""

import dataclasses
import itertools
import json
import re
import statistics
from pathlib import Path
from typing import Any

from safe_ops._tools.bench import report
from safe_ops._tools.bench.ops import PASSES
from safe_ops._tools.bench.race import BUDGETED, OURS, STOCK, Result
from safe_ops._tools.bench.variants import MORE
from safe_ops._tools.cli import info

ROOT = Path(__file__).resolve().parents[1]
DATA, CHART = ROOT / "benchmarks" / "results.json", ROOT / "docs" / "models.png"
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
LARGE = 8 << 20  # the bytes of a tensor whose op is bound by memory
CHECKPOINT, BY_HAND = "checkpoint", "by hand"
ROOMY, HALF, AS_CHECKPOINT = (f"{BUDGETED}, {size}" for size in ("twice", "half", "as checkpointing"))
HEADLINES = ("ResNet-50", "MobileNetV2", "DenseNet-121", "ConvNeXt-T", "Faster R-CNN", "MONAI DynUNet")
HEADLINES += ("Diffusion U-Net", "ViT-S", "Llama", "GPT-2")


def machine() -> dict[str, str]:
    facts = info.facts()
    return {name: facts[name] for name in ("processor", "threads", "torch", "python")}


def _stored() -> dict[str, Any]:
    return json.loads(DATA.read_text()) if DATA.exists() else {}


def store(section: str, results: list[Any]) -> None:
    """They replace those of the same case. A section is from one machine, so another's results there are dropped."""
    data = _stored()
    kept = data[section]["results"] if data.get(section, {}).get("machine") == machine() else []
    races = {case: list(rows) for case, rows in itertools.groupby(kept, lambda row: row["case"])}
    races[results[0].case] = [_row(result) for result in results]
    data[section] = {"machine": machine(), "results": [row for rows in races.values() for row in rows]}
    sections = (
        f'{json.dumps(name)}: {{"machine": {json.dumps(section["machine"])}, "results": [\n '
        + ",\n ".join(map(json.dumps, section["results"]))
        + "\n]}"
        for name, section in data.items()
    )
    DATA.write_text("{\n" + ",\n".join(sections) + "\n}\n")  # a line for each result


def _row(result: Any) -> dict[str, object]:
    fields = {name: value for name, value in dataclasses.asdict(result).items() if value is not None}
    return {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in fields.items()}


def _results(section: dict[str, Any]) -> list[Result]:
    return [Result(**row) for row in section["results"]]


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _timed_table(section: dict[str, Any], header: list[str], rows: list[list[str]]) -> str:
    source = "Measured with torch {torch} on {threads} threads of: {processor}.".format(**section["machine"])
    spread = statistics.median(row["spread"] for row in section["results"])
    return f"{_table(header, rows)}\n\n{source} A time's interquartile range is typically {spread:.0%} of its median."


def _by_model(results: list[Result]) -> dict[tuple[str, str], dict[str, Result]]:
    """By title and input shape, and then by contender."""
    races = {tuple(race[0].case.rsplit(" ", 3)[:2]): race for _, race in report.by_race(results)}
    return {key: {result.contender: result for result in race} for key, race in races.items()}


def _memory(race: dict[str, Result], name: str) -> str:
    return f"{race[name].peak_bytes / race[STOCK].peak_bytes:.2f}"


def _cell(race: dict[str, Result], name: str, with_margin: bool = False) -> str:
    if name not in race:
        return ""
    result = race[name]
    compiling = f" / {result.compile_seconds:.0f} s" if result.compile_seconds else ""
    margin = f" ±{result.margin / result.speedup:.2f}" if with_margin and result.margin is not None else ""
    return f"{_memory(race, name)} / {1 / result.speedup:.2f}{margin}{compiling}"


def _ops(section: dict[str, Any]) -> str:
    results, rows = _results(section), []
    kinds = [*map(" ".join, itertools.product(("float32", "bfloat16"), ("contiguous", "channels_last")))]
    for op in dict.fromkeys(result.case.split()[0] for result in results):
        own = [result for result in results if result.case.split()[0] == op]
        means = [statistics.geometric_mean(r.speedup for r in own if r.case.endswith(kind)) for kind in ("", *kinds)]
        rows.append([f"`{op}`", str(len(own)), *(f"{ratio:.2f}" for ratio in (*means, min(r.speedup for r in own)))])
        large = [r for r in own if r.seconds * r.gb_per_second > PASSES[op] * LARGE / 1e9]
        rows[-1].append(f"{statistics.median(PASSES[op] / 2 / r.copies for r in large):.2f}")
    return _timed_table(section, ["Op", "Cases", "All", *kinds, "Slowest", "Of a copy's bandwidth"], rows)


def _headlines(section: dict[str, Any]) -> str:
    races = {title: race for (title, _), race in _by_model(_results(section)).items() if title in HEADLINES}
    header = ["Peak memory, against stock", "`convert(model)`", 'With `recompute="more"`']
    return _table(header, [[title, _memory(race, OURS), _memory(race, MORE)] for title, race in races.items()])


def _mean_times(races: dict[tuple[str, str], dict[str, Result]], names: tuple[str, ...]) -> list[str]:
    times = ([1 / race[name].speedup for race in races.values() if name in race] for name in names)
    return [f"{statistics.geometric_mean(each):.2f}" if each else "" for each in times]


def _families(section: dict[str, Any]) -> str:
    races, names = _by_model(_results(section)), (OURS, MORE)
    rows = [
        [title, shape, f"{race[STOCK].peak_bytes / 2**20:.0f}", *(_cell(race, name, True) for name in names)]
        for (title, shape), race in races.items()
    ]
    rows.append(["Geometric mean of the times", "", "", *_mean_times(races, names)])
    return _timed_table(section, ["Model", "Input", "Stock, MiB", "Default", '`"more"`'], rows)


def _modelled(section: dict[str, Any]) -> str:
    columns = {"peak": "Peak", "launches": "Launches", "moved": "Bytes moved", "flops": "Flops"}
    columns |= {"modelled": "Modelled time", "host": "Host time"}
    rows = []
    for case, group in itertools.groupby(section["results"], lambda row: row["case"]):
        stock, *others = group
        sizes = f"{stock['launches']} launches, {stock['moved'] / 1e9:.0f} GB, {stock['flops'] / 1e12:.1f} TFLOP"
        for own in others:
            label = [case, sizes] if own is others[0] else ['with `"more"`', ""]
            rows.append([*label, *(f"{own[name] / stock[name]:.2f}" for name in columns)])
    source = "Counted with torch {torch}. The host is: {processor}.".format(**section["machine"])
    return f"{_table(['Model', 'Stock', *columns.values()], rows)}\n\n{source}"


def _budgets(section: dict[str, Any]) -> str:
    races, names = _by_model(_results(section)), (CHECKPOINT, AS_CHECKPOINT, HALF, ROOMY)
    rows = [[title, *(_cell(race, name) for name in names)] for (title, _), race in races.items()]
    rows.append(["Geometric mean of the times", *_mean_times(races, names)])
    header = ["Model", "Checkpointing", "A budget of its peak", "Of half of stock's", "Of twice stock's"]
    return _timed_table(section, header, rows)


def _peers(section: dict[str, Any]) -> str:
    races = _by_model(_results(section))
    names = dict.fromkeys(name for race in races.values() for name in race)
    contenders = [name for name in names if not name.startswith((STOCK, BUDGETED))]  # the chart has the budgets
    rows = [[name, *(_cell(race, name) for race in races.values())] for name in contenders]
    return _timed_table(section, ["", *(title for title, _ in races)], rows)


def _cases(section: dict[str, Any], what: str, columns: dict[str, str]) -> str:
    """A row for each case. `columns` has each contender's heading."""
    races = [{result.contender: result for result in race} for _, race in report.by_race(_results(section))]
    rows = [
        [race[STOCK].case, f"{race[STOCK].peak_bytes / 2**20:.0f}", *(_cell(race, name) for name in columns)]
        for race in races
    ]
    return _timed_table(section, [what, "Stock, MiB", *columns.values()], rows)


def tables() -> dict[str, str]:
    data = _stored()
    return {
        "headlines": _headlines(data["families"]),
        "families": _families(data["families"]),
        "modelled": _modelled(data["modelled"]),
        "budgets": _budgets(data["budgets"]),
        "losses": _cases(data["losses"], "Logits", {OURS: "Ours"}),
        "logits": _cases(data["logits"], "Model", {OURS: "Default", BUDGETED: "A fifth", BY_HAND: "Chunked by hand"}),
        "programs": _cases(data["programs"], "Program", {BUDGETED: "A quarter", BY_HAND: "By hand"}),
        "peers": _peers(data["peers"]),
        **{name: _ops(section) for name, section in data.items() if name.startswith("ops")},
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
    report.plot(_results(_stored()["peers"]), CHART)


if __name__ == "__main__":
    write_pages()
