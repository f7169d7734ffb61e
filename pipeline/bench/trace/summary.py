"""Where the time went. These classes are the fields of `pipeline-bench trace --json`."""

from dataclasses import dataclass

from pipeline.trace.recorder import Kind

from .read import Trace
from .timeline import PHASES, WORK, Cover, Lane, Timeline


@dataclass(frozen=True)
class RankTime:
    """One rank's time in one phase."""

    rank: int
    seconds: dict[str, float]  # by kind
    busy_share: float


@dataclass(frozen=True)
class LinkTime:
    """One link's traffic in one phase."""

    sender: int
    receiver: int
    datatypes: list[str]
    bytes: int
    seconds: float  # for which it held at least one batch
    busy_share: float


@dataclass(frozen=True)
class Bottleneck:
    """The busiest rank or link of a phase."""

    name: str
    kind: str  # what it spent most on; "transfer" for a link
    busy_share: float


@dataclass(frozen=True)
class Phase:
    """The time of all prefill batches, or of all decode batches."""

    phase: str
    batches: int
    tokens: int
    seconds: float  # for which at least one of its batches was on the ring
    ranks: list[RankTime]
    links: list[LinkTime]
    bottleneck: Bottleneck


@dataclass(frozen=True)
class RankAbout:
    """A rank's layers, and how its clock was put on the head's."""

    rank: int
    layers: list[list[int]]
    clock: dict[str, float] | None


@dataclass(frozen=True)
class Summary:
    """Where the time went in one window of a trace."""

    model: str
    from_s: float
    to_s: float
    idle_s: float  # with no batch on the ring
    phases: list[Phase]
    ranks: list[RankAbout]
    notes: list[str]
    drafts: dict[str, int]  # tokens, in the whole trace


def summarise(timeline: Timeline) -> Summary:
    trace = timeline.trace
    active = Cover(one for batches in timeline.batches.values() for one in batches)
    phases = (_phase(timeline, phase) for phase in PHASES)
    return Summary(
        model=trace.model,
        from_s=timeline.start,
        to_s=timeline.end,
        idle_s=_rounded(timeline.end - timeline.start - active.seconds),
        phases=[phase for phase in phases if phase],
        ranks=[RankAbout(rank, one.layers, one.clock) for rank, one in enumerate(trace.ranks)],
        notes=_notes(trace),
        drafts=trace.drafts,
    )


def _phase(timeline: Timeline, phase: str) -> Phase | None:
    batches = timeline.batches[phase]
    active = Cover(batches)
    if not active.seconds:
        return None
    ranks, links, loads = [], [], []
    for lane in timeline.lanes:
        events = [one for one in lane.events if one.phase == phase]
        busy = Cover(events).seconds
        share = _rounded(busy / active.seconds)
        if lane.is_link:
            to = (lane.rank + 1) % len(timeline.trace.ranks)
            datatypes = list(dict.fromkeys(one.datatype for one in events if one.datatype))
            size = sum(one.size for one in events)
            links.append(LinkTime(lane.rank, to, datatypes, size, _rounded(busy), share))
            loads.append(Bottleneck(lane.name, "transfer", share))
        else:
            seconds = _by_kind(lane, phase, active)
            ranks.append(RankTime(lane.rank, seconds, share))
            loads.append(Bottleneck(lane.name, max(WORK, key=seconds.__getitem__), share))
    tokens = sum(one.tokens for one in batches)
    busiest = max(loads, key=lambda load: load.busy_share)
    return Phase(phase, len(batches), tokens, _rounded(active.seconds), ranks, links, busiest)


def _by_kind(lane: Lane, phase: str, active: Cover) -> dict[str, float]:
    """A rank waits while the phase is under way and it has no work of either phase.

    The file's own wait spans would also count the pauses between requests.
    """
    seconds = dict.fromkeys([*WORK, Kind.WAIT], 0.0)
    for one in lane.events:
        if one.phase == phase:
            seconds[one.kind] += one.end - one.start
    seconds[Kind.WAIT] = active.seconds - Cover(lane.events).shared_with(active)
    return {kind.value: _rounded(total) for kind, total in seconds.items()}


def _rounded(value: float) -> float:
    return round(max(value, 0.0), 6)


def _notes(trace: Trace) -> list[str]:
    notes = []
    if trace.state == "running":
        notes.append("The run was still going when this was written, or its head was killed.")
    if trace.error:
        notes.append(f"The run failed: {trace.error}")
    if trace.stopped:
        notes.append(f"The trace ends before the run did, since {trace.stopped}.")
    for rank, one in enumerate(trace.ranks):
        if one.dropped_spans:
            notes.append(f"{one.dropped_spans} spans of rank {rank} were dropped.")
        if not one.complete and trace.state != "running":
            notes.append(f"Rank {rank} did not answer at the end, so its last spans are missing.")
    return notes
