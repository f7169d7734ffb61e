"""The plot of `pipeline-bench codecs`: quality against bits, or against a swept cut."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle, pairwise
from pathlib import PurePath
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import Bbox

from pipeline.bench.output import PLOT_STYLE

from .report import Row, cuts_text

Point = tuple[float, float]

_GAPS = (5, 9, 16, 26, 40, 60, 90, 130)  # from a point to its label, in typographic points
_NEAR = 9  # a label any further off is tied to its point by a line
_DOT = 3.5  # half a marker
_ANGLES = (0, 45, -45, 180, 135, -135, 90, -90, 20, -20, 160, -160, 70, -70, 110, -110)
# Dark enough for small text. Markers differ too, for readers who cannot tell the colours apart.
_COLOURS = ("#0072B2", "#D55E00", "#00875F", "#B5548C", "#555555", "#9A7200", "#6A4CB0")
_MARKERS = "osD^vPX<>h"
_BLOCK_TYPES = ("q8_0", "q4_0", "q2_k")
STYLE = PLOT_STYLE | {"font.size": 10}
_Series = list[tuple[float, Row]]  # one line's rows, by rising x


class _Label(NamedTuple):
    """The text for one point of a plot."""

    point: Point
    text: str
    colour: str


def _label_points(
    axes: Axes, labels: Sequence[_Label], dots: Sequence[Point], strokes: Sequence[Sequence[Point]]
) -> None:
    """Puts each label where it covers no other label, point or line.

    Call this last: it fixes the layout, and works in the pixels that result.
    """
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    scale, to_pixels = figure.dpi / 72, axes.transData.transform
    markers = [Bbox([to_pixels(dot)] * 2).padded(_DOT * scale) for dot in dots]
    lines = [Path(to_pixels(stroke)) for stroke in strokes]
    taken: list[Bbox] = []

    def crowding(label: _Label) -> int:
        return Bbox([to_pixels(label.point)] * 2).padded(40 * scale).count_overlaps(markers)

    for label in sorted(labels, key=crowding, reverse=True):
        text = axes.annotate(label.text, label.point, (0, 0), textcoords="offset points")
        text.set(color=label.colour, size=9, ha="center", va="center")
        at, half = to_pixels(label.point), np.divide(text.get_window_extent().size, 2)
        others = [marker for marker in markers if not marker.contains(*at)]
        best = (math.inf, 0, at, at)
        for gap in _GAPS:
            for preference, angle in enumerate(_ANGLES):
                way = np.array([math.cos(math.radians(angle)), math.sin(math.radians(angle))])
                edge = at + way * gap * scale
                centre = edge + half * np.clip(1.5 * way, -1, 1)
                cost = gap + preference / 10
                if cost >= best[0]:
                    continue
                box, tie = Bbox([centre - half, centre + half]), Path([at, edge])
                cost += 1000 * box.padded(scale).count_overlaps(taken + markers)
                cost += 1000 * (axes.bbox.count_contains(box.corners()) < 4)
                cost += 40 * sum(line.intersects_bbox(box.padded(scale)) for line in lines)
                if gap > _NEAR:
                    cost += 20 * sum(tie.intersects_bbox(other) for other in taken + others)
                else:  # with no line, a label must not be as near to another point
                    cost += 15 * box.padded((gap - 1) * scale).count_overlaps(others)
                if cost < best[0]:
                    best = (cost, gap, centre, edge)
        _, gap, centre, edge = best
        text.xyann = tuple((centre - at) / scale)
        taken.append(Bbox([centre - half, centre + half]))
        if gap > _NEAR:
            ends = axes.transData.inverted().transform([at, edge])
            axes.plot(*ends.T, color=label.colour, lw=0.6, alpha=0.7, scalex=False, scaley=False)
            lines.append(Path([at, edge]))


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
    swept = len(placements) > 1
    series, labels = _against_cut(axes, shown, placements) if swept else _against_bits(axes, shown)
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
    left = low - (high - low) * 0.04
    axes.set_xlim(left, high + (high - low) * room)
    axes.set_xticks([tick for tick in axes.get_xticks() if left <= tick <= high])
    codecs: dict[str, _Series] = {}
    for row in sorted(rows, key=lambda row: place[tuple(row.cuts)]):
        codecs.setdefault(row.label, []).append((place[tuple(row.cuts)], row))
    ends = [points[-1][1] for points in codecs.values()]
    labels = {id(row): f"{row.label}, {row.bits_per_value:.3g} bits" for row in ends}
    return list(codecs.values()), labels


def _lines(axes: Axes, series: list[_Series], texts: dict[int, str]) -> None:
    labels: list[_Label] = []
    strokes: list[tuple[Point, Point]] = []
    for each, colour, marker in zip(series, cycle(_COLOURS), cycle(_MARKERS)):
        points = [(x, row.kl or 0.0) for x, row in each]
        for (x, y), (_, row) in zip(points, each, strict=True):
            error = row.kl_standard_error or 0.0
            low = max(y - error, y / 10)  # a bar down to zero would have no end
            axes.errorbar(x, y, [[y - low], [error]], color=colour, capsize=2.5, elinewidth=1)
            strokes.append(((x, low), (x, y + error)))
            if id(row) in texts:
                labels.append(_Label((x, y), texts[id(row)], colour))
        axes.plot(*zip(*points, strict=True), color=colour, marker=marker, ms=5, lw=1.4)
        strokes += pairwise(points)
    heights = [y for stroke in strokes for _, y in stroke] or [1e-3, 1]
    low, high = min(heights) / 2, max(heights) * 2.5
    if high < 1000 * low:  # too narrow for whole decades to show the scale
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set_ylim(low, high)
    dots = [(x, row.kl or 0.0) for each in series for x, row in each]
    _label_points(axes, labels, dots, strokes)


def _describe(axes: Axes, rows: Sequence[Row], placements: list[tuple[int, ...]]) -> None:
    first = rows[0]
    cuts = f", cut after {cuts_text(placements[0])} layers" if len(placements) == 1 else ""
    axes.set_title(_short(PurePath(first.model).name, 60) + cuts, loc="left", fontweight="bold")
    notes = [f"{first.scored_tokens:,} scored tokens of {_short(PurePath(first.text).name, 50)}."]
    notes.append("Bars are one standard error.")
    for heading, names in (
        ("Exact", [row.label for row in rows if row.kl == 0]),
        ("Failed", [row.label for row in rows if row.error]),
    ):
        if names:
            notes.append(f"{heading}: {_short(', '.join(dict.fromkeys(names)), 80)}.")
    caption = textwrap.fill(" ".join(notes), 120)
    axes.figure.supxlabel(caption, x=0.01, ha="left", size=8.5, color="#555555")


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _decimal(value: float, _position: object) -> str:
    return f"{value:g}" if value >= 1e-3 else f"{value:.0e}".replace("e-0", "e-")
