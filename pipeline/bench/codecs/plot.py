"""Quality against bits, or against the cut if that was swept."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle, pairwise
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pipeline.bench.output import PLOT_STYLE

from .labels import Label, Point, label_points
from .report import Row, cuts_text

# Dark enough for small text. Markers differ too, for readers who cannot tell the colours apart.
_COLOURS = ("#0072B2", "#D55E00", "#00875F", "#B5548C", "#555555", "#9A7200", "#6A4CB0")
_MARKERS = "osD^vPX<>h"
_BLOCK_TYPES = ("q8_0", "q4_0", "q2_k")
STYLE = PLOT_STYLE | {"font.size": 10}


_Series = list[tuple[float, Row]]  # one line's rows, by rising x


@matplotlib.rc_context(STYLE)
def draw(rows: Sequence[Row]) -> Figure:
    """Rows with no KL, or none above zero, have no place on a log axis and are named below it."""
    figure = Figure(figsize=(8, 5.2), dpi=150, layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    axes.set_yscale("log")
    axes.set_ylabel("KL divergence from f32, nats (lower is better)")
    axes.yaxis.set_major_formatter(FuncFormatter(_decimal))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid()
    placements = list(dict.fromkeys(tuple(row.cuts) for row in rows))
    shown = [row for row in rows if row.kl]
    if len(placements) > 1:
        series, labels = _against_cut(axes, shown, placements)
    else:
        series, labels = _against_bits(axes, shown)
    _describe(axes, rows, placements)
    _lines(axes, series, labels)
    return figure


def _against_bits(axes: Axes, rows: list[Row]) -> tuple[list[_Series], dict[int, str]]:
    """Each series, and the label of each row that has one, by its `id`."""
    families: dict[str, _Series] = {}
    for row in sorted(rows, key=lambda row: row.bits_per_value or 0):
        families.setdefault(_family(row), []).append((row.bits_per_value or 0, row))
    bits = [x for points in families.values() for x, _ in points] or [32]
    low, high = max(min(bits), 1e-3) / 1.25, max(*bits, 1e-3) * 1.6
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    ticks = (0.01, 0.03, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)
    axes.set_xticks([tick for tick in ticks if low <= tick <= high])
    axes.set_xticks([], minor=True)
    axes.xaxis.set_major_formatter(FuncFormatter(_decimal))
    axes.set_xlabel("Bits a value, as sent")
    return list(families.values()), {id(row): row.label for row in rows}


def _family(row: Row) -> str:
    """Rows of one family differ in one setting: a percentage, an option or a final number."""
    if "/" in row.datatype or row.sparse_percentage is not None:
        return row.datatype
    name = row.datatype.partition(":")[0]
    return _BLOCK_TYPES[0] if name in _BLOCK_TYPES else name.rstrip("0123456789")


def _against_cut(
    axes: Axes, rows: list[Row], placements: list[tuple[int, ...]]
) -> tuple[list[_Series], dict[int, str]]:
    moving = [link for link, cuts in enumerate(zip(*placements, strict=True)) if len(set(cuts)) > 1]
    if len(moving) == 1:
        place = {cuts: cuts[moving[0]] for cuts in placements}
        pattern = ["x" if link in moving else str(cut) for link, cut in enumerate(placements[0])]
        among = f" (x in {'/'.join(pattern)})" if len(pattern) > 1 else ""
        axes.set_xlabel(f"Layers before the cut{among}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        place = {cuts: index for index, cuts in enumerate(placements)}
        named = placements[:: math.ceil(len(placements) / 24)]
        axes.set_xticks([place[cuts] for cuts in named], map(cuts_text, named))
        axes.tick_params("x", labelrotation=90 if len(named) > 6 else 0)
        axes.set_xlabel("Layers before each cut")
    low, high = min(place.values()), max(place.values())
    room = min(0.16 + 0.015 * max((len(row.label) for row in rows), default=0), 0.7)  # for labels
    axes.set_xlim(low - (high - low) * 0.04, high + (high - low) * room)
    axes.set_xticks(
        [tick for tick in axes.get_xticks() if low - 0.04 * (high - low) <= tick <= high]
    )
    codecs: dict[str, _Series] = {}
    for row in sorted(rows, key=lambda row: place[tuple(row.cuts)]):
        codecs.setdefault(row.label, []).append((place[tuple(row.cuts)], row))
    ends = [points[-1][1] for points in codecs.values()]
    return list(codecs.values()), {
        id(row): f"{row.label}, {row.bits_per_value:.3g} bits" for row in ends
    }


def _lines(axes: Axes, series: list[_Series], texts: dict[int, str]) -> None:
    labels: list[Label] = []
    strokes: list[tuple[Point, Point]] = []
    for each, colour, marker in zip(series, cycle(_COLOURS), cycle(_MARKERS)):
        points = [(x, row.kl or 0.0) for x, row in each]
        for (x, y), (_, row) in zip(points, each, strict=True):
            error = row.kl_standard_error or 0.0
            low = max(y - error, y / 10)  # a bar down to zero would have no end
            axes.errorbar(x, y, [[y - low], [error]], color=colour, capsize=2.5, elinewidth=1)
            strokes.append(((x, low), (x, y + error)))
            if id(row) in texts:
                labels.append(Label((x, y), texts[id(row)], colour))
        axes.plot(*zip(*points, strict=True), color=colour, marker=marker, ms=5, lw=1.4)
        strokes += pairwise(points)
    heights = [y for stroke in strokes for _, y in stroke] or [1e-3, 1]
    low, high = min(heights) / 2, max(heights) * 2.5
    if high < 1000 * low:  # too narrow for whole decades to show the scale
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set_ylim(low, high)
    dots = [(x, row.kl or 0.0) for each in series for x, row in each]
    label_points(axes, labels, dots, strokes)


def _describe(axes: Axes, rows: Sequence[Row], placements: list[tuple[int, ...]]) -> None:
    first = rows[0]
    cuts = f", cut after {cuts_text(placements[0])} layers" if len(placements) == 1 else ""
    axes.set_title(_short(Path(first.model).name, 60) + cuts, loc="left", fontweight="bold")
    notes = [f"{first.scored_tokens:,} scored tokens of {_short(Path(first.text).name, 50)}."]
    notes.append("Bars are one standard error.")
    for heading, names in (
        ("Exact", [row.label for row in rows if row.kl == 0]),
        ("Failed", [row.label for row in rows if row.error]),
    ):
        if names:
            notes.append(f"{heading}: {_short(', '.join(dict.fromkeys(names)), 80)}.")
    axes.figure.supxlabel(
        textwrap.fill(" ".join(notes), 120), x=0.01, ha="left", size=8.5, color="#555555"
    )


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _decimal(value: float, _position: object) -> str:
    return f"{value:g}" if value >= 1e-3 else f"{value:.0e}".replace("e-0", "e-")
