"""A trace's Gantt chart as an image."""

from pathlib import PurePath

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .read import Event
from .report import COLOURS, LINK, ticks
from .timeline import WORK, Cover, Timeline

_MOST_BARS = 300  # batches; beyond that a bar is thinner than a pixel, so shares are drawn
_BINS = 200
_RANK_HEIGHT, _LINK_HEIGHT, _PHASE_HEIGHT, _GAP = 1.0, 0.4, 0.25, 0.15


def draw_gantt(timeline: Timeline) -> Figure:
    rows: list[tuple[str, float, dict[str, list[Event]]]] = [
        (phase, _PHASE_HEIGHT, {phase: batches})
        for phase, batches in timeline.batches.items()
        if batches
    ]
    for lane in timeline.lanes:
        if lane.is_link:
            rows.append((lane.name, _LINK_HEIGHT, {LINK: lane.events}))
        else:
            kinds = {f"{kind}": [one for one in lane.events if one.kind == kind] for kind in WORK}
            layers = timeline.trace.ranks[lane.rank].layers[:3]
            name = lane.name + "".join(f"\nlayers {first} to {end - 1}" for first, end in layers)
            rows.append((name, _RANK_HEIGHT, kinds))
    total = sum(height + _GAP for _, height, _ in rows)
    figure = Figure(figsize=(12, min(1.5 + 0.5 * total, 100)), dpi=130, layout="constrained")
    axes = figure.subplots()
    crowded = sum(map(len, timeline.batches.values())) > _MOST_BARS
    top, middles, phases = total, [], len(rows) - len(timeline.lanes)
    for number, (_, height, kinds) in enumerate(rows):
        top -= height + _GAP
        middles.append(top + height / 2)
        if number < phases:
            (cover,) = map(Cover, kinds.values())
            _fill(axes, timeline, cover, top, height)
        else:
            axes.axhspan(top, top + height, color="#f3f3f3", linewidth=0, zorder=0)
            (_shares if crowded else _bars)(axes, timeline, kinds, top, height)

    marks = ticks(timeline.start, timeline.end, 12)
    axes.set_xticks([time for time, _ in marks], [label for _, label in marks])
    axes.set(xlim=(timeline.start, timeline.end), ylim=(-_GAP, total))
    axes.set_yticks(middles, [name for name, _, _ in rows], fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    meaning = "a height is the share of time spent" if crowded else "numbers are batches"
    axes.set_xlabel(f"Seconds on the head's clock; {meaning}")
    axes.set_title(PurePath(timeline.trace.model).name[:100], loc="left", parse_math=False)
    used = {kind for _, _, kinds in rows[phases:] for kind, events in kinds.items() if events}
    keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind in used]
    keys.append(Patch(facecolor="#f3f3f3", edgecolor="#cccccc", label="wait"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _fill(axes: Axes, timeline: Timeline, cover: Cover, bottom: float, height: float) -> None:
    edges = timeline.edges(2000)
    filled = height * (cover.shares(edges) > 1e-6)
    axes.stairs(bottom + filled, edges, baseline=bottom, fill=True, color="#444444")


def _bars(
    axes: Axes, timeline: Timeline, kinds: dict[str, list[Event]], bottom: float, height: float
) -> None:
    window = timeline.end - timeline.start
    for kind, events in kinds.items():
        if kind == LINK:
            events = _in_turn(events)
        bars = [(one.start, one.end - one.start) for one in events]
        edges = [0.5 if length > window / 300 else 0 for _, length in bars]
        drawn = axes.broken_barh(bars, (bottom, height), facecolor=COLOURS[kind], edgecolor="white")
        drawn.set(linewidth=edges or 0, snap=False)  # snapping would drop bars under a pixel
        for one, (start, length) in zip(events, bars, strict=True):
            if length > window * 0.006 * (len(str(one.batch)) + 0.5):
                middle = start + length / 2, bottom + height / 2
                axes.text(*middle, str(one.batch), ha="center", va="center_baseline", fontsize=7)


def _in_turn(flights: list[Event]) -> list[Event]:
    """A batch that queues behind another is drawn from when that one has arrived."""
    shown, free = [], 0.0
    for one in sorted(flights, key=lambda one: one.end):
        shown.append(one._replace(start=min(max(one.start, free), one.end)))
        free = one.end
    return shown


def _shares(
    axes: Axes, timeline: Timeline, kinds: dict[str, list[Event]], bottom: float, height: float
) -> None:
    edges = timeline.edges(_BINS)
    floor = np.full(_BINS, bottom)
    for kind, events in kinds.items():
        if events:
            roof = np.minimum(floor + height * Cover(events).shares(edges), bottom + height)
            axes.stairs(roof, edges, baseline=floor, fill=True, color=COLOURS[kind], snap=False)
            floor = roof
