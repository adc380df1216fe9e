"""Results as a table or a chart."""

import itertools
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .race import BUDGETED, OURS, STOCK, Result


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


def _draw_race(axes: Any, race: Sequence[Result]) -> None:
    """Each contender has a row to itself, so that no label can run into another."""
    colours = {STOCK: "0.6", OURS: "C0", BUDGETED: "C2"}
    rows, peaks = range(len(race)), [(result.peak_bytes or 0) / 2**20 for result in race]
    bars = axes.barh(rows, peaks, color=[colours.get(result.library, "C1") for result in race])
    axes.barh(rows, [(result.resting_bytes or 0) / 2**20 for result in race], color="black", alpha=0.3)
    labels = [f"{memory_share(r, race):.2f} / {1 / r.speedup:.2f}{' (over)' * r.is_over_budget}" for r in race]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_yticks(rows, [result.contender.replace(BUDGETED, "budget") for result in race])
    axes.set(xlim=(0, 1.45 * max(peaks) or 1), xlabel="peak memory, MiB")
    axes.locator_params("x", nbins=4)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def chart(results: Sequence[Result], title_of: Callable[[str], str] = str) -> Any:
    """For each model, each contender's peak memory and step time. For ops, each contender's speed against stock."""
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    races = [(title, race) for title, race in by_race(results) if race[0].peak_bytes is not None]
    if not races:
        figure, speedups = Figure(figsize=(5.4, 4.4), layout="constrained"), _speedups(results)
        ratios, labels = [[r.speedup for r in found] for found in speedups.values()], [*map(": ".join, speedups)]
        axes = figure.add_subplot(xlabel="times as fast as stock")
        axes.boxplot(ratios, orientation="horizontal", tick_labels=labels)
        axes.axvline(1, color="0.85", zorder=0)
        return figure
    columns, rows = min(len(races), 2), -(-len(races) // 2)
    height = 1 + 0.25 * max(len(race) for _, race in races)
    figure = Figure(figsize=(5.8 * columns, height * rows + 0.5), layout=ConstrainedLayoutEngine(hspace=0.08))
    for index, (title, race) in enumerate(races):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(textwrap.fill(title_of(title), 40), fontsize=10, loc="left")
        _draw_race(axes, race)
    note = "Beside each bar: peak memory / step time, as shares of stock's."
    if any(result.resting_bytes for result in results):
        note += "\nThe dark part is held between steps: the weights, the optimizer's state and the batch."
    figure.supxlabel(note, fontsize=9)
    return figure
