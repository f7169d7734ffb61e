"""A trace's events as lanes, one for each rank and each link, within a window of time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.trace.recorder import Kind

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
        to = (rank + 1) % ranks
        own, flights = _work_and_flights(by_rank[rank], by_rank[to])
        lanes.append(Lane(f"rank {rank}", rank, False, within(own)))
        if to != rank:
            lanes.append(Lane(f"link {rank} -> {to}", rank, True, within(flights)))
    batches = within(lives.values())
    by_phase = {phase: [one for one in batches if one.phase == phase] for phase in PHASES}
    return Timeline(trace, start, stop, lanes, by_phase)


def _work_and_flights(
    sender: list[Event], receiver: list[Event]
) -> tuple[list[Event], list[Event]]:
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
