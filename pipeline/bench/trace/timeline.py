"""A trace's events as lanes within a window of time, and the summary of where that time went."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.trace.recorder import Kind
from pipeline.trace.tracer import leaders_of

from .read import Event, Trace

PHASES = ("prefill", "decode")
WORK = [kind for kind in Kind if kind not in (Kind.RECEIVE, Kind.WAIT)]  # of the computing thread
Times = NDArray[np.float64]


class Cover:
    """The times at which at least one of some events is under way."""

    def __init__(self, events: Iterable[Event]) -> None:
        pairs = np.array(sorted((one.start, one.end) for one in events), float).reshape(-1, 2)
        reach = np.maximum.accumulate(pairs[:, 1])
        gaps = np.flatnonzero(pairs[1:, 0] > reach[:-1])
        self.starts: Times = np.concatenate([pairs[:1, 0], pairs[gaps + 1, 0]])
        self.ends: Times = np.concatenate([reach[gaps], reach[-1:]])
        self.seconds = float((self.ends - self.starts).sum())

    def until(self, times: Times) -> Times:
        """The seconds covered before each of these times."""
        if not self.starts.size:
            return np.zeros_like(times)
        after = np.cumsum(self.ends - self.starts)
        before = np.concatenate([[0], after[:-1]])
        corners = np.column_stack([self.starts, self.ends]).ravel()
        return np.asarray(np.interp(times, corners, np.column_stack([before, after]).ravel()))

    def shares(self, edges: Times) -> Times:
        """How much of each stretch between two edges is covered, from 0 to 1."""
        return np.diff(self.until(edges)) / np.diff(edges)

    def shared_with(self, other: "Cover") -> float:
        return float((self.until(other.ends) - self.until(other.starts)).sum())


@dataclass(frozen=True)
class Lane:
    """One row of a Gantt chart: a rank or a link."""

    name: str
    rank: int  # a link's sender
    is_link: bool
    events: list[Event]  # a rank's work, or each batch from its send to its arrival


@dataclass(frozen=True)
class Timeline:
    """The part of a trace from `start` to `end`."""

    trace: Trace
    start: float
    end: float
    lanes: list[Lane]  # in ring order
    batches: dict[str, list[Event]]  # by phase, each from its first event to its last

    def edges(self, count: int) -> Times:
        return np.linspace(self.start, self.end, count + 1)


def make_timeline(trace: Trace, start: float = 0, end: float | None = None) -> Timeline:
    """An event that crosses an edge of the window is cut there, and keeps its tokens and bytes."""
    work = [one for one in trace.events if one.kind != Kind.WAIT]
    last = max((one.end for one in work), default=0)
    if start >= last:
        if work:
            raise InputError(f"--from {start:g} is past the trace's end, at {last:.3f} s")
        raise InputError(f"the trace has no spans: {trace.error or 'no batch ran'}")
    stop = last if end is None else min(end, last)
    if stop - start < 1e-6:
        raise InputError("--from and --to must be a microsecond or more apart")

    def within(events: Iterable[Event]) -> list[Event]:
        return [
            one
            if start <= one.start and one.end <= stop
            else one._replace(start=max(one.start, start), end=min(one.end, stop))
            for one in events
            if one.end > start and one.start < stop
        ]

    by_rank: dict[int, list[Event]] = defaultdict(list)
    lives: dict[int, Event] = {}
    for one in work:
        by_rank[one.rank].append(one)
        life = lives.setdefault(one.batch, one)
        if one.start < life.start or one.end > life.end:
            first, final = min(one.start, life.start), max(one.end, life.end)
            lives[one.batch] = life._replace(start=first, end=final)
    lanes, ranks = [], len(trace.ranks)
    for rank in range(ranks):
        to = _next_rank(trace, rank)
        own, flights = _work_and_flights(by_rank[rank], by_rank[to])
        lanes.append(Lane(f"rank {rank}", rank, False, within(own)))
        if to != rank:
            lanes.append(Lane(f"link {rank} -> {to}", rank, True, within(flights)))
    batches = within(lives.values())
    by_phase = {phase: [one for one in batches if one.phase == phase] for phase in PHASES}
    return Timeline(trace, start, stop, lanes, by_phase)


def _next_rank(trace: Trace, rank: int) -> int:
    """The rank itself if it has no link."""
    leaders = leaders_of([one.layers for one in trace.ranks])
    return leaders[(leaders.index(rank) + 1) % len(leaders)] if rank in leaders else rank


def _work_and_flights(sender: list[Event], receiver: list[Event]) -> tuple[list[Event], ...]:
    """A send only queues its batch, so the time on the link shows only at the far end.

    A send that outlasts its batch's arrival had lost its core, as a rule to the rank that it woke.
    That part counts as waiting.
    """
    arrivals: dict[int, list[float]] = {}  # by batch, one for each lap
    for one in receiver:
        if one.kind == Kind.RECEIVE:
            arrivals.setdefault(one.batch, []).append(one.start)
    work, flights = [], []
    for one in sender:
        if one.kind == Kind.SEND and arrivals.get(one.batch):
            flights.append(one._replace(end=max(arrivals[one.batch].pop(0), one.start)))
            work.append(one if one.end <= flights[-1].end else flights[-1])
        elif one.kind != Kind.RECEIVE:
            work.append(one)
    return work, flights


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
    """Where the time went in one window of a trace: the JSON of `pipeline-bench trace`."""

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
    return Summary(
        model=trace.model,
        from_s=timeline.start,
        to_s=timeline.end,
        idle_s=_rounded(timeline.end - timeline.start - active.seconds),
        phases=[phase for name in PHASES if (phase := _phase(timeline, name))],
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
            to = _next_rank(timeline.trace, lane.rank)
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
