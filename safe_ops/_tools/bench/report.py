"""Results as a table or a chart."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .race import BUDGETED, STOCK, Result


def by_race(results: Sequence[Result]) -> list[tuple[str, list[Result]]]:
    def title(result: Result) -> str:
        return f"{result.case}, {result.allocator} allocator" if result.peak_bytes is not None else result.case

    return [(name, list(group)) for name, group in itertools.groupby(results, title)]


def memory_share(result: Result, race: Sequence[Result]) -> float:
    return (result.peak_bytes or 0) / (next(r.peak_bytes for r in race if r.contender == STOCK) or 1)


def _speedups(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """The results of the op races, by op and contender."""
    found = defaultdict(list)
    for result in results:
        if result.copies is not None and result.contender not in (STOCK, "copy"):
            found[result.case.split()[0], result.contender].append(result)
    return found


def table(results: Sequence[Result]) -> Iterator[str]:
    for title, race in by_race(results):
        yield title
        for r in race:
            line = f"  {r.contender:24} {r.seconds * 1e3:10.3f} ms ±{r.spread / 2:4.0%}"
            if r.peak_bytes is not None:
                margin = "" if r.margin is None else f"±{r.margin:.1%}"
                line += f" {1 / r.speedup:6.2f}x time {margin:6}"
                line += f" {r.peak_bytes / 2**20:9.1f} MiB {memory_share(r, race):5.2f}x memory"
                line += f"  compiled in {r.compile_seconds:.0f} s" if r.compile_seconds else ""
            else:
                speed = "" if r.contender == "copy" else f"{r.speedup:5.2f}x as fast as stock"
                line += f" {r.gb_per_second:7.1f} GB/s {r.copies:6.1f} copies  {speed}"
            yield line.rstrip()
    if speedups := _speedups(results):
        yield "\nSpeed against stock: geometric mean, and the slowest case"
    for (op, contender), found in speedups.items():
        mean, worst = statistics.geometric_mean(r.speedup for r in found), min(found, key=lambda r: r.speedup)
        yield f"  {op:12} {contender:13} {mean:5.2f}x  {worst.speedup:5.2f}x  {worst.case.partition(' ')[2]}"


def _draw_race(axes: Any, race: Sequence[Result], labels: list[str]) -> None:
    """A colour for each library, a mark for each of its settings, and a line through our budgets."""
    axes.axhline(1, color="0.85", zorder=0)
    axes.axvline(1, color="0.85", zorder=0)
    for order, library in enumerate(labels):
        own = {r.contender: (1 / r.speedup, memory_share(r, race)) for r in race if r.library == library}
        style = {"color": f"C{order}", "marker": "os^DvP"[order % 6]}
        if library == BUDGETED and own:
            axes.plot(*zip(*sorted(own.values(), key=lambda point: point[1]), strict=True), color=style["color"])
        for name, point in own.items():
            axes.plot(*point, linestyle="", markersize=6, fillstyle="none" if "compile" in name else "full", **style)
        if axes is axes.figure.axes[0]:
            axes.plot([], [], label=library, fillstyle="none" if library == "compile" else "full", **style)
    axes.set(xlabel="step time / stock's", ylabel="peak memory / stock's")
    axes.margins(0.12)
    axes.set_ylim(bottom=0)


def plot(results: Sequence[Result], path: Path) -> None:
    """For each model, peak memory against step time. For ops, each contender's speed against stock."""
    from matplotlib.figure import Figure

    races = [(title, race) for title, race in by_race(results) if race[0].peak_bytes is not None]
    columns = min(len(races), 2) or 1
    rows = -(-len(races) // columns) or 1
    figure = Figure(figsize=(5.4 * columns, 3.9 * rows + 0.5), layout="constrained")
    for index, (title, race) in enumerate(races):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw_race(axes, race, list(dict.fromkeys(result.library for result in results)))
        axes.set_title(title, fontsize=9)
    if races:
        note = "Lower left is better. Each mark is one setting, and hollow ones are compiled."
        figure.legend(loc="outside lower center", ncols=3 * columns, frameon=False, title=note, title_fontsize=8)
    else:
        axes, speedups = figure.add_subplot(), _speedups(results)
        labels = [f"{op}: {contender}" for op, contender in speedups]
        axes.boxplot(
            [[r.speedup for r in found] for found in speedups.values()], orientation="horizontal", tick_labels=labels
        )
        axes.axvline(1, color="0.85", zorder=0)
        axes.set_xlabel("times as fast as stock")
    figure.savefig(path, dpi=110)
