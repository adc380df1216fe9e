"""A memory report as text, as HTML and as a chart."""

import base64
import html
import importlib.util
import io
import itertools
import os
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._sizes import size
from ..spending import in_words
from .census import ROLES

_ROWS, _WIDTH = 8, 100
_TITLES = {"optimizer": "optimizer state", "saved": "saved tensors"}
_PHASES = {"forward": "in the forward pass", "backward": "in the backward pass", "between": "outside both passes"}

History = Sequence[tuple[str, dict[str, int]]]  # at each moment, the phase and the bytes by role


class _Table(NamedTuple):
    title: str
    rows: list[tuple[str, str, str]]  # a size, a share, and words


def _row(count: int, whole: int, words: str) -> tuple[str, str, str]:
    return size(count), f"{count / max(whole, 1):.0%}", words


def _largest(title: str, sizes: Iterable[tuple[str, int]], whole: int) -> _Table:
    """`sizes` is in falling order."""
    sizes = list(sizes)
    shown = [(name, count) for name, count in sizes[:_ROWS] if count >= whole / 100] or sizes[:_ROWS]
    rest = [count for _, count in sizes[len(shown) :]]
    shown += [(f"{len(rest)} more", sum(rest))] if rest else []
    return _Table(title, [_row(count, whole, name) for name, count in shown])


def _short(words: str) -> str:
    """Shortens the path in them."""
    return re.sub(r"\S*site-packages/", "", words).replace(os.getcwd() + os.sep, "")


def _repeats_merged(sizes: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """Names that differ only in the numbers of layers, as `blocks.0.mlp` and `blocks.1.mlp` do, become one."""
    groups = defaultdict(list)
    for name, count in sizes:
        groups[re.sub(r"(?<=\.)\d+\b", "*", name)].append((name, count))
    merged: Counter[str] = Counter()
    for pattern, group in groups.items():
        name = group[0][0] if len(group) == 1 else f"{len(group)} x {pattern}"
        merged[name] = sum(count for _, count in group)
    return merged.most_common()


def _levels(data: dict[str, Any]) -> _Table:
    rows = []
    for level, peak in {"as run": data["peak"], **data["levels"]}.items():
        batch = data["largest_batch"].get(level)
        fits = "" if batch is None else f": a batch of about {batch} fits in {size(data['capacity'])}"
        rows.append(_row(peak, data["peak"], f"{level}{fits}"))
    for reason in dict.fromkeys(data["unpredicted"].values()):
        levels = [level for level, each in data["unpredicted"].items() if each == reason]
        rows.append(("", "", f"Not predicted for {', '.join(levels)}: {reason}"))
    batch = f", for a batch of {data['batch']}" if data["batch"] else ""
    return _Table(f"The peak on stock PyTorch, and with convert() at each level{batch}", rows)


def _tables(data: dict[str, Any]) -> Iterator[_Table]:
    yield _Table(textwrap.fill(data["verdict"], _WIDTH) + (f"\n\n    {data['line']}" if data["line"] else ""), [])
    split = [_row(count, data["peak"], _TITLES.get(role, role)) for role, count in data["split"].items()]
    other = _largest("", data["other"].items(), data["peak"]).rows if data["split"]["other"] > data["peak"] / 50 else []
    split += [(amount, share, f"    {_short(words)}") for amount, share, words in other]
    heading = "Held when it ran out" if data["out_of_memory"] else "Peak memory"
    yield _Table(f"{heading} on {data['device']}: {size(data['peak'])}, {_PHASES[data['peak_phase']]}", split)
    if data["budget"]:
        yield _Table(in_words(data["budget"]), [])
    tensors = data["tensors"]
    if not tensors:
        return
    if not data["out_of_memory"]:
        yield _levels(data)
    kept = sum(each["bytes"] for each in tensors)
    sources = {f"{each['file']}:{each['line']}": each["source"] for each in tensors}
    lines = ((f"{_short(place)}  {sources.get(place, '')}".strip(), count) for place, count in data["by_line"].items())
    modules = _repeats_merged(data["by_module"].items())
    yield _largest(f"Kept for backward: {size(kept)} in {len(tensors)} tensors. By module", modules, kept)
    yield _largest("By op", data["by_op"].items(), kept)
    yield _largest("By line", lines, kept)
    yield _largest("Why they are kept", _repeats_merged((_story(each), each["bytes"]) for each in tensors), kept)


def _story(kept: dict[str, Any]) -> str:
    place = f", kept in {kept['module']}" if kept["module"] else ""
    return f"from {kept['made_by']}{place}: {kept['why']}"


def as_text(data: dict[str, Any]) -> str:
    return "\n\n".join(
        "\n".join([table.title, *(f"{amount:>13} {share:>5}  {words}" for amount, share, words in table.rows)])
        for table in _tables(data)
    )


def as_html(data: dict[str, Any], history: History) -> str:
    pieces = []
    for table in _tables(data):
        rows = (
            f"<tr><td>{amount}</td><td>{share}</td><td style='text-align:left'>{html.escape(words)}</td></tr>"
            for amount, share, words in table.rows
        )
        title = f"<p style='white-space:pre-wrap'><b>{html.escape(table.title)}</b></p>"
        pieces.append(f"{title}<table>{''.join(rows)}</table>")
    if importlib.util.find_spec("matplotlib"):
        plot(history, data["device"]).savefig(image := io.BytesIO(), format="png", dpi=90)
        encoded = base64.b64encode(image.getvalue()).decode()
        pieces.insert(2, f"<img alt='Memory over the step' src='data:image/png;base64,{encoded}'>")
    return "\n".join(pieces)


def plot(history: History, device: str | None) -> Any:
    """Against the bytes that have come and gone, not time: a GPU allocates long before it does the work."""
    from matplotlib.figure import Figure

    layers = [[held[role] / 2**20 for _, held in history] for role in ROLES]
    totals = [sum(column) for column in zip(*layers, strict=True)]
    traffic = list(itertools.accumulate((abs(b - a) for a, b in itertools.pairwise(totals)), initial=0.0))
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes, labels = figure.add_subplot(), [_TITLES.get(role, role) for role in ROLES]
    axes.stackplot(traffic, layers, labels=labels, colors=["C0", "C1", "C4", "C2", "0.7"], linewidth=0)
    axes.axhline(max(totals), color="0.3", linewidth=0.8, linestyle=":")
    start = 0.0
    for phase, run in itertools.groupby(zip(history, traffic, strict=True), lambda entry: entry[0][0]):
        *_, (_, end) = run
        axes.axvline(end, color="0.3", linewidth=0.5)
        if phase != "between" and end - start > traffic[-1] / 14:
            axes.text((start + end) / 2, 0.985, phase, ha="center", va="top", transform=axes.get_xaxis_transform())
        start = end
    axes.set(xlabel="MiB allocated or released so far", ylabel="MiB held", ylim=(0, 1.1 * max(totals) or 1))
    axes.set_title(f"Memory on {device}: peak {size(max(totals) * 2**20)}", fontsize=10)
    axes.margins(x=0)
    figure.legend(loc="outside lower center", ncols=len(ROLES), frameon=False)
    return figure
