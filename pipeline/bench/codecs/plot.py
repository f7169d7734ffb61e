"""The plot of `pipeline-bench codecs`: quality against speed, bits, a swept cut or position."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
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

from .report import SPEEDS, Row, cuts_text

Point = tuple[float, float]

_GAPS = (5, 9, 16, 26, 40, 60, 90, 130)  # from a point to its label, in typographic points
_NEAR = 9  # a label any further off is tied to its point by a line
_DOT = 3.5  # half a marker
_ANGLES = (0, 45, -45, 180, 135, -135, 90, -90, 20, -20, 160, -160, 70, -70, 110, -110)
# Dark enough for small text. Markers differ too, for readers who cannot tell the colours apart.
_COLOURS = ("#0072B2", "#D55E00", "#00875F", "#B5548C", "#555555", "#9A7200", "#6A4CB0")
_MARKERS = "osD^vPX<>h"
_BARS = "Bars are one standard error."
_BLOCK_TYPES = ("q8_0", "q4_0", "q2_k")
STYLE = PLOT_STYLE | {"font.size": 10}
_MAX_NETWORKS = 8  # in one plot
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
def draw(rows: Sequence[Row], by: str = "bits") -> Figure:
    """Rows with no KL, or none above zero, have no place on a log axis and are named below it."""
    if by == "speed":
        return _against_speed(rows)
    rows = [row for row in rows if row.network == rows[0].network]
    if by == "position":
        rows = [row for row in rows if row.cuts == rows[0].cuts]
    figure = _figure(8, 5.2)
    axes = _kl_axes(figure.add_subplot())
    axes.set_ylabel("KL divergence from f32, nats (lower is better)")
    placements = list(dict.fromkeys(tuple(row.cuts) for row in rows))
    shown = [row for row in rows if row.kl]
    if by == "position":
        series, labels = _against_position(axes, shown)
    elif len(placements) > 1:
        series, labels = _against_cut(axes, shown, placements)
    else:
        series, labels = _against_bits(axes, shown)
    axes.set_title(_title(rows), loc="left", fontweight="bold")
    _caption(figure, rows, _BARS * (by != "position"), [row.label for row in rows if row.kl == 0])
    _lines(axes, series, labels)
    return figure


def _figure(width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def _kl_axes(axes: Axes) -> Axes:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(FuncFormatter(_decimal))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid()
    return axes


def _against_speed(rows: Sequence[Row]) -> Figure:
    """A row of panels for each link. Exact rows lie on a line of their own, below the others."""
    every = list(dict.fromkeys(row.network for row in rows))
    networks = every[:_MAX_NETWORKS]
    phases = [phase for phase, speed in SPEEDS.items() if any(getattr(r, speed) for r in rows)]
    figure = _figure(1.5 + 4.75 * len(phases), 1 + 3.6 * len(networks))
    figure.suptitle(_title(rows), x=0.01, ha="left", fontweight="bold")
    note = f"{_BARS} Filled points are on the Pareto front, which the line traces."
    if len(every) > len(networks):
        note += f" The first {len(networks)} of {len(every)} links and settings are shown."
    _caption(figure, rows, note, [])
    losses = [row.kl for row in rows if row.kl] or [0.1]
    floor, top = min(losses) / 12, max(losses) * 4
    powers = range(math.ceil(math.log10(floor * 3)), math.floor(math.log10(top)) + 1)
    ticks = [10.0**power for power in powers]
    colours = dict(zip(dict.fromkeys(map(_family, rows)), cycle(_COLOURS)))
    grid, panels = figure.subplots(len(networks), len(phases), squeeze=False), []
    for (setting, link), line in zip(networks, grid, strict=True):
        line[0].set_ylabel("KL from f32, nats (lower is better)")
        own = [row for row in rows if row.network == (setting, link)]
        name = setting or (f"Links of {link}" if link else "Links as they are")
        for phase, axes in zip(phases, map(_kl_axes, line), strict=True):
            axes.set_title(f"{_short(name, 45)}: {phase}", loc="left", size=10)
            axes.set_xlabel(f"{phase.capitalize()}, tokens a second (higher is better)")
            axes.set_ylim(floor / 2.5, top)
            axes.set_yticks([floor, *ticks], ["exact", *(_decimal(tick, None) for tick in ticks)])
            axes.set_yticks([], minor=True)
            panels.append((axes, *_speed_panel(axes, own, phase, floor, colours)))
    for axes, labels, strokes in panels:  # once the layout is final
        _label_points(axes, labels, [label.point for label in labels], strokes)
    return figure


def _speed_panel(
    axes: Axes, rows: list[Row], phase: str, floor: float, colours: dict[str, str]
) -> tuple[list[_Label], list[tuple[Point, Point]]]:
    speed, swept = SPEEDS[phase], any(row.cuts != rows[0].cuts for row in rows)
    labels, front, strokes = [], [], []
    for row in (row for row in rows if getattr(row, speed)):
        x, y, colour = getattr(row, speed), row.kl or floor, colours[_family(row)]
        across, up = getattr(row, f"{speed}_standard_error") or 0.0, row.kl_standard_error or 0.0
        low, is_on = max(y - up, y / 10), getattr(row, f"pareto_{phase}")
        axes.errorbar(x, y, [[y - low], [up]], across, color=colour, elinewidth=1, alpha=0.6)
        axes.plot(x, y, "o", ms=6, mec=colour, mfc=colour if is_on else "white", zorder=3)
        labels.append(_Label((x, y), row.label + f" at {cuts_text(row.cuts)}" * swept, colour))
        strokes += [((x, low), (x, y + up)), ((x - across, y), (x + across, y))]
        front += [(x, y)] * is_on
    # Steps, since nothing was measured between two points.
    steps = [corner for a, b in pairwise(sorted(front)) for corner in (a, (a[0], b[1]), b)]
    axes.plot([x for x, _ in steps], [y for _, y in steps], color="#999999", lw=1, zorder=1)
    axes.set_xlim(0, 1.25 * max((x for stroke in strokes for x, _ in stroke), default=1))
    return labels, [*strokes, *pairwise(steps)]


def _against_position(axes: Axes, rows: list[Row]) -> tuple[list[_Series], dict[int, str]]:
    series: list[_Series] = []
    for row in rows:
        edges = pairwise([*(row.positions or ()), row.window - 1])
        bins = zip(edges, row.kl_by_position or (), strict=True)
        points = [
            ((a + b - 1) / 2, replace(row, kl=kl, kl_standard_error=0)) for (a, b), kl in bins
        ]
        series.append([point for point in points if point[1].kl])
    axes.set_xlabel("Position in the window")
    if places := [x for points in series for x, _ in points]:
        span = max(max(places) - min(places), 1)
        axes.set_xlim(min(places) - span * 0.04, max(places) + span * 0.25)
    return series, {id(points[-1][1]): points[-1][1].label for points in series}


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


def _title(rows: Sequence[Row]) -> str:
    first, swept = rows[0], any(row.cuts != rows[0].cuts for row in rows)
    cuts = "" if swept or not first.cuts else f", cut after {cuts_text(first.cuts)} layers"
    return _short(PurePath(first.model).name, 60) + cuts


def _caption(figure: Figure, rows: Sequence[Row], note: str, exact: list[str]) -> None:
    first = rows[0]
    notes = [f"{first.scored_tokens:,} scored tokens of {_short(PurePath(first.text).name, 50)}."]
    notes.append(note)
    for heading, names in ("Exact", exact), ("Failed", [row.label for row in rows if row.error]):
        if names:
            notes.append(f"{heading}: {_short(', '.join(dict.fromkeys(names)), 80)}.")
    caption = textwrap.fill(" ".join(filter(None, notes)), round(15 * figure.get_figwidth()))
    figure.supxlabel(caption, x=0.01, ha="left", size=8.5, color="#555555")


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _decimal(value: float, _position: object) -> str:
    return f"{value:g}" if value >= 1e-3 else f"{value:.0e}".replace("e-0", "e-")
