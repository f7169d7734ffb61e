"""The report of `pipeline-bench trace`: the summary as tables, and the Gantt chart as text."""

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from pipeline.bench.output import Report, save_figure, table
from pipeline.trace.recorder import Kind

from .timeline import WORK, Cover, Lane, Phase, Summary, Timeline, Times, summarise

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


def ticks(start: float, end: float, most: int) -> list[tuple[float, str]]:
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
        from .plot import draw_gantt

        save_figure(draw_gantt(self.timeline), path)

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
    for time, label in ticks(timeline.start, timeline.end, max(columns // 12, 1)):
        share = (time - timeline.start) / (timeline.end - timeline.start)
        column = min(int(share * columns + 1e-6), columns - 1)
        marks[column] = "|"
        if column >= len(labels) and column + len(label) + 2 <= columns:
            labels = f"{labels:{column}}{label} s "
    return "".join(marks), labels.rstrip()
