"""A rank's record of its own time, on its own clock."""

import operator
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

from pipeline.batch import Batch

MAX_HELD = 1 << 16  # slices that wait to be gathered or written


class Kind(StrEnum):
    """What a rank spends a slice of time on."""

    RECEIVE = "receive"  # the only one on the sockets' thread
    DECODE = "decode"
    COMPUTE = "compute"
    ENCODE = "encode"
    SEND = "send"
    OUTPUT = "output"
    SAMPLE = "sample"
    DRAFT = "draft"
    SKIP = "skip"
    DUMP = "dump"
    WAIT = "wait"


class Slice(NamedTuple):
    """A span of time. `Span` is taken: it is a run of tokens."""

    kind: str
    start: int  # nanoseconds
    end: int
    batch: int
    tokens: int
    prefill: bool
    size: int  # of the payload, in bytes
    datatype: str


class Tally(NamedTuple):
    """The counts of draft tokens on this ring, at one time."""

    time: int
    drafted: int
    accepted: int
    cancelled: int


def now() -> int:
    return time.perf_counter_ns()


class Recorder:
    """A rank's slices, held until they are taken. It records nothing before `start`.

    Any thread may add and take slices, but only the computing thread may call `lap`.
    """

    def __init__(self) -> None:
        self.on = False
        self.dropped = 0
        self._held: deque[Slice] = deque()
        self._lock = threading.Lock()
        self._mark = 0
        self._latest: Batch | None = None  # the last to have a slice on the computing thread
        self._first: tuple[int, ...] | None = None  # the counts at the first tally
        self._last: tuple[int, ...] | None = None
        self.tallies: deque[Tally] = deque(maxlen=MAX_HELD)

    def start(self) -> None:
        if not self.on:
            self._mark, self.on = now(), True

    def lap(self, kind: Kind, batch: Batch, size: int = 0, datatype: str = "") -> None:
        """The computing thread has spent the time since its last lap on this."""
        if self.on:
            self.lap_at(now(), kind, batch, size, datatype)

    def lap_at(self, end: int, kind: Kind, batch: Batch, size: int = 0, datatype: str = "") -> None:
        """A batch that only frees sequences is no work, and its time goes to the next wait."""
        if batch.spans:
            self.add(self._mark, end, kind, batch, size, datatype)
            self._mark, self._latest = end, batch

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """A guess may never be sent, so its time goes to the batch that the head last handled."""
        began = now()
        yield
        if self.on and (batch := self._latest):
            self.lap_at(began, Kind.WAIT, batch)
            self.lap(Kind.DRAFT, batch)

    def tally(self, *counts: int) -> None:
        """Those of a Tally. The first call gives what they are counted from."""
        if self.on and counts != self._last:
            if self._first:
                self.tallies.append(Tally(now(), *map(operator.sub, counts, self._first)))
            self._first, self._last = self._first or counts, counts

    def add(self, start: int, end: int, kind: Kind, batch: Batch, size: int, datatype: str) -> None:
        if batch.spans:
            long = any(span.tokens > 1 or not span.start for span in batch.spans)
            prefill = long and not batch.drafted
            self.extend([Slice(kind, start, end, batch.id, batch.tokens, prefill, size, datatype)])

    def extend(self, slices: Sequence[Slice]) -> None:
        with self._lock:
            room = MAX_HELD - len(self._held)
            self._held.extend(slices[:room])
            self.dropped += max(len(slices) - room, 0)

    def holds(self) -> int:
        return len(self._held)

    def take(self, most: int = MAX_HELD) -> list[Slice]:
        """The oldest slices, which are then forgotten."""
        with self._lock:
            return [self._held.popleft() for _ in range(min(most, len(self._held)))]
