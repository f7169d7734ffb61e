"""The report of `pipeline-bench trace`: tables, and a Gantt chart as text or as an image."""

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from pipeline.bench.output import Report, save_figure, table
from pipeline.trace.recorder import Kind

from .read import Event
from .timeline import WORK, Cover, Lane, Phase, Summary, Timeline, Times, summarise

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LINK = "in transit"
# A letter, and a colour from Okabe and Ito's palette, which suits any colour vision.
_LOOKS = {
    Kind.DECODE: ("D", "#cc79a7"),
    Kind.COMPUTE: ("C", "#56b4e9"),
    Kind.ENCODE: ("E", "#d55e00"),
    Kind.SEND: ("S", "#0072b2"),
    Kind.OUTPUT: ("O", "#009e73"),
    Kind.SAMPLE: ("T", "#f0e442"),
    Kind.DRAFT: ("G", "#a6761d"),
    Kind.SKIP: ("X", "#bbbbbb"),
    Kind.DUMP: ("F", "#777777"),
    LINK: ("=", "#e69f00"),
}
_LETTERS = {kind: letter for kind, (letter, _) in _LOOKS.items()}
COLOURS = {kind: colour for kind, (_, colour) in _LOOKS.items()}
_RARE = Kind.DRAFT, Kind.SKIP, Kind.DUMP  # which have a column only if they occur
_NOTHING = 1e-6  # a share of a column that is only rounding
_MOST_BARS = 300  # batches; beyond that a bar is thinner than a pixel, so shares are drawn
_BINS = 200
_RANK_HEIGHT, _LINK_HEIGHT, _PHASE_HEIGHT, _GAP = 1.0, 0.4, 0.25, 0.15


def _ticks(start: float, end: float, most: int) -> list[tuple[float, str]]:
    """Round times and their labels. Always in seconds, since --from and --to are."""
    least = (end - start) / most
    power = math.floor(math.log10(least))
    step = next(size * 10.0**power for size in (1, 2, 5, 10) if size * 10.0**power >= least)
    digits = max(-math.floor(math.log10(step) + 1e-9), 0)
    numbers = range(math.ceil(start / step - 1e-9), math.floor(end / step + 1e-9) + 1)
    return [(number * step, f"{number * step:.{digits}f}") for number in numbers]


@dataclass(frozen=True)
class TraceReport(Report):
    """A window of a trace. Its JSON is the Summary."""

    timeline: Timeline

    def as_json(self) -> str:
        return json.dumps(asdict(summarise(self.timeline)))

    def plot(self, path: str) -> None:
        save_figure(lambda: _draw_gantt(self.timeline), path)

    def parts(self) -> Iterator[RenderableType]:
        yield as_tables(summarise(self.timeline))
        yield as_gantt(self.timeline, min(shutil.get_terminal_size((100, 0)).columns, 200))


def as_tables(summary: Summary) -> Group:
    count = len(summary.ranks)
    heading = f"Ranks: {count}. From {summary.from_s:.3f} s to {summary.to_s:.3f} s"
    if summary.idle_s >= 0.01 * (summary.to_s - summary.from_s):
        heading += f", with no batch on the ring for {_time(summary.idle_s)}"
    if clocks := [rank.clock["uncertainty_us"] for rank in summary.ranks if rank.clock]:
        heading += f". Clocks are the head's to within {_time(max(clocks) / 1e6)}"
    parts: list[RenderableType] = [*map(Text, [summary.model, f"{heading}.", *summary.notes, ""])]
    for phase in summary.phases:
        parts += _phase(phase)
    if summary.drafts["drafted"]:
        counts = ", ".join(f"{count:,} {name}" for name, count in summary.drafts.items())
        parts += [Text(f"Draft tokens in the whole trace: {counts}."), Text()]
    return Group(*parts)


def _phase(phase: Phase) -> list[RenderableType]:
    worst = phase.bottleneck
    title = Text.assemble(
        (phase.phase.capitalize(), "bold"),
        f": {_count(phase.tokens, 'token', 'tokens')} in "
        f"{_count(phase.batches, 'batch', 'batches')}, {_time(phase.seconds)}. "
        f"Bottleneck: {worst.name} ({worst.kind}), busy {worst.busy_share:.0%}.",
    )
    used = {kind for rank in phase.ranks for kind, spent in rank.seconds.items() if spent}
    kinds = [kind for kind in phase.ranks[0].seconds if kind in used or kind not in _RARE]
    rows = []
    for rank in phase.ranks:
        times = (_time(rank.seconds[kind]) if rank.seconds[kind] else "" for kind in kinds)
        rows.append([str(rank.rank), *times, f"{rank.busy_share:.0%}"])
    ranks = table(["Rank", *kinds, "Busy"], rows, left=["Rank"])
    ranks.collapse_padding = True  # so that all the kinds fit in 80 columns
    rows = []
    for link in phase.links:
        load = f"{link.bytes:,}", _time(link.seconds), f"{link.busy_share:.0%}"
        rows.append([f"{link.sender} -> {link.receiver}", _some(link.datatypes), *load])
    links = table(["Link", "Datatype", "Bytes", "In transit", "Busy"], rows, ["Link", "Datatype"])
    return [title, ranks, links] if phase.links else [title, ranks]


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _time(seconds: float) -> str:
    scale, name = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 or name == 'us' else 1 if value >= 10 else 2}f} {name}"


def as_gantt(timeline: Timeline, width: int) -> Group:
    margin = max(len(name) for name in ["prefill", *(lane.name for lane in timeline.lanes)]) + 1
    edges = timeline.edges(max(width - margin, 20))
    rows = [
        Text(f"{phase:{margin}}" + _bar(Cover(batches).shares(edges), "#", "+"), style="dim")
        for phase, batches in timeline.batches.items()
        if batches
    ]
    rows += [Text(f"{lane.name:{margin}}") + _lane(lane, edges) for lane in timeline.lanes]
    rows += [Text(" " * margin + line) for line in _axis(timeline, len(edges) - 1)]
    for row in rows:
        row.no_wrap, row.overflow = True, "crop"
    used = {one.kind for lane in timeline.lanes for one in lane.events}
    keys = [Text.assemble(_letter(kind), f" {kind}") for kind in WORK if kind in used]
    if len(timeline.lanes) > 1:
        keys.append(Text.assemble(("=", COLOURS[LINK]), " in transit"))
    scale = Text(
        f"A column is {_time(edges[1] - edges[0])}. Lower case, - and + fill under half of it. "
        "--from and --to zoom."
    )
    return Group(*rows, Text("  ").join([*keys, Text(". wait")]), scale)


def _bar(shares: Times, most: str, some: str) -> str:
    return "".join(most if share >= 0.5 else some if share > _NOTHING else " " for share in shares)


def _lane(lane: Lane, edges: Times) -> Text:
    busy = Cover(lane.events).shares(edges)
    if lane.is_link:
        return Text.assemble((_bar(busy, "=", "-"), COLOURS[LINK]))
    shares = [Cover(one for one in lane.events if one.kind == kind).shares(edges) for kind in WORK]
    row = Text()
    for share, index in zip(busy, np.argmax(shares, axis=0), strict=True):
        kind = WORK[index]
        if share >= 0.5:
            row.append(*_letter(kind))
        elif share > _NOTHING:
            row.append(_LETTERS[kind].lower(), COLOURS[kind])
        else:
            row.append(".", "dim")
    return row


def _letter(kind: Kind) -> tuple[str, str]:
    return _LETTERS[kind], f"black on {COLOURS[kind]}"


def _axis(timeline: Timeline, columns: int) -> tuple[str, str]:
    marks, labels = ["-"] * columns, ""
    for time, label in _ticks(timeline.start, timeline.end, max(columns // 12, 1)):
        share = (time - timeline.start) / (timeline.end - timeline.start)
        column = min(int(share * columns + 1e-6), columns - 1)
        marks[column] = "|"
        if column >= len(labels) and column + len(label) + 2 <= columns:
            labels = f"{labels:{column}}{label} s "
    return "".join(marks), labels.rstrip()


def _draw_gantt(timeline: Timeline) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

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

    marks = _ticks(timeline.start, timeline.end, 12)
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


def _fill(axes: "Axes", timeline: Timeline, cover: Cover, bottom: float, height: float) -> None:
    edges = timeline.edges(2000)
    filled = height * (cover.shares(edges) > 1e-6)
    axes.stairs(bottom + filled, edges, baseline=bottom, fill=True, color="#444444")


def _bars(
    axes: "Axes", timeline: Timeline, kinds: dict[str, list[Event]], bottom: float, height: float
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
    axes: "Axes", timeline: Timeline, kinds: dict[str, list[Event]], bottom: float, height: float
) -> None:
    edges = timeline.edges(_BINS)
    floor = np.full(_BINS, bottom)
    for kind, events in kinds.items():
        if events:
            roof = np.minimum(floor + height * Cover(events).shares(edges), bottom + height)
            axes.stairs(roof, edges, baseline=floor, fill=True, color=COLOURS[kind], snap=False)
            floor = roof
