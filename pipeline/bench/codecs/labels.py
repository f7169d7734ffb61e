"""Puts each point's label where it covers no other label, point or line."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox

Point = tuple[float, float]

_GAPS = (5, 9, 16, 26, 40, 60, 90, 130)  # from a point to its label, in typographic points
_NEAR = 9  # a label any further off is tied to its point by a line
_DOT = 3.5  # half a marker
_ANGLES = (0, 45, -45, 180, 135, -135, 90, -90, 20, -20, 160, -160, 70, -70, 110, -110)


class Label(NamedTuple):
    """The text for one point of a plot."""

    point: Point
    text: str
    colour: str


def label_points(
    axes: Axes, labels: Sequence[Label], dots: Sequence[Point], strokes: Sequence[Sequence[Point]]
) -> None:
    """Call this last: it fixes the layout, and works in the pixels that result."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    scale, to_pixels = figure.dpi / 72, axes.transData.transform
    markers = [Bbox([to_pixels(dot)] * 2).padded(_DOT * scale) for dot in dots]
    lines = [Path(to_pixels(stroke)) for stroke in strokes]
    taken: list[Bbox] = []

    def crowding(label: Label) -> int:
        return Bbox([to_pixels(label.point)] * 2).padded(40 * scale).count_overlaps(markers)

    for label in sorted(labels, key=crowding, reverse=True):
        text = axes.annotate(
            label.text,
            label.point,
            (0, 0),
            textcoords="offset points",
            color=label.colour,
            size=9,
            ha="center",
            va="center",
        )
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
