"""The head's trace: every rank's slices, put on the head's clock and written as Chrome events."""

import json
import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.system.files import replacing

from .recorder import Kind, Recorder, Slice, Tally

log = logging.getLogger(__name__)

FORMAT = "pipeline-run trace"
VERSION = 1
MAX_FILE_BYTES = 256 << 20
OPENING = b'{"traceEvents":['  # first, since some versions of Perfetto stop at a key they lack
_ROOM_FOR_THE_END = 1 << 20
_KEPT = 64
_MAX_DRIFT = 2e-3  # NTP slews each clock by 5e-4 at most
_WANDER = 1e-4  # how far the true drift is taken to be from the estimate, at most
_BASELINE = 0.5e9  # bounds that are closer in time than this show noise, not drift
_WRITE_EVERY_S = 1.0
_THREADS = ("compute", "sockets")
_ON_THE_WIRE = (Kind.ENCODE, Kind.SEND, Kind.RECEIVE, Kind.DECODE)
_ARROW: dict[str, str] = {
    Kind.SEND: '"ph":"s"',
    Kind.RECEIVE: '"ph":"t"',
    Kind.DECODE: '"ph":"f","bp":"e"',
}


def leaders_of(layers: Sequence[object]) -> list[int]:
    """The ranks that batches go round. One with the layers of the rank before follows that."""
    return [rank for rank, own in enumerate(layers) if not rank or own != layers[rank - 1]]


def check_path(path: str, model: str) -> None:
    """Raise InputError unless a trace can be written there. Changes nothing."""
    target = Path(os.path.realpath(path))
    try:
        if path.endswith(os.sep) or (target.exists() and not target.is_file()):
            raise InputError(f"--trace: {path} is a folder or a device; name a file")
        if target.exists():
            if target == Path(os.path.realpath(model)):
                raise InputError(f"--trace and --model both name {path}")
            target.open("r+b").close()
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(f"--trace: cannot write {path}: {error.strerror}") from None


class _TraceFile:
    """A file that is whole JSON after every write. An older one stays until the first succeeds."""

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.realpath(path))
        self._file: FileIO | None = None
        self._events_end = 0
        self._ending = b""

    def has_room(self, size: int) -> bool:
        return self._events_end + size <= MAX_FILE_BYTES - _ROOM_FOR_THE_END

    def write(self, events: list[str], about: dict[str, Any]) -> None:
        """Add events, and replace what is said about the run. An OSError changes nothing."""
        other = json.dumps({"format": FORMAT, "version": VERSION, **about})
        ending = f'\n],"otherData":{other}}}\n'.encode()
        added = "".join(f",\n{event}" for event in events).encode()
        if self._file is None:
            added = OPENING + added[1:]
            # A new file takes the name, so two runs that were given one name cannot mix.
            with replacing(self.path) as file:
                file.write(added + ending)
            self._file = FileIO(self.path, "r+")
        else:
            try:
                _put(self._file, self._events_end, added + ending)
            except OSError:
                _put(self._file, self._events_end, self._ending)  # which had room before
                raise
        self._events_end += len(added)
        self._ending = ending

    def close(self) -> None:
        if self._file:
            self._file.close()


def _put(file: FileIO, offset: int, content: bytes) -> None:
    file.seek(offset)
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
    file.truncate()


class _Bounds(NamedTuple):
    """What one round trip shows of the offset between two clocks."""

    at: int  # on their clock
    low: int  # of their clock minus ours
    high: int


class Estimate(NamedTuple):
    """Another rank's clock: at its time `at` it is `offset` ahead, and gains `drift` a unit."""

    at: int
    offset: int
    drift: float
    bounds: tuple[_Bounds, ...]

    def ours(self, theirs: int) -> int:
        return theirs - self.offset - round(self.drift * (theirs - self.at))

    def uncertainty(self, theirs: int) -> float:
        """The most by which `ours` can be wrong at that time."""
        below = above = float("inf")
        for at, low, high in self.bounds:
            offset, slack = at - self.ours(at), _WANDER * abs(theirs - at)
            below, above = min(below, offset - low + slack), min(above, high - offset + slack)
        return max(below, above)


class Clock:
    """The round trips to one rank, from which its clock's offset and drift are estimated, in ns.

    A rank reads its clock between the head's asking and hearing, so each round trip bounds the
    offset from both sides, whatever the delays were. The estimate is the line that keeps farthest
    from all bounds. A queue only loosens a bound, so it cannot pull the line as it would a mean.
    """

    def __init__(self) -> None:
        self.round_trips = 0
        self._bounds: list[_Bounds] = []

    def add(self, asked: int, theirs: int, heard: int) -> None:
        self.round_trips += 1
        self._bounds.append(_Bounds(theirs, theirs - heard, theirs - asked))
        if len(self._bounds) > _KEPT:
            # The slowest goes, but age counts too, so that the line follows a changing drift.
            older = self._bounds[: -_KEPT // 4]
            self._bounds.remove(max(older, key=lambda b: b.high - b.low - b.at * _WANDER / 10))

    def estimate(self) -> Estimate:
        """Needs one round trip. Forgets the oldest while no line fits, as after a clock's jump."""
        while True:
            last = self._bounds[-1]
            lows = [(at - last.at, low - last.low) for at, low, _ in self._bounds]
            highs = [(at - last.at, high - last.low) for at, _, high in self._bounds]
            drift = _widest_drift(lows, highs)
            floor = max(low - drift * at for at, low in lows)
            ceiling = min(high - drift * at for at, high in highs)
            if floor <= ceiling or len(self._bounds) == 1:
                offset = last.low + round((floor + ceiling) / 2)
                return Estimate(last.at, offset, drift, tuple(self._bounds))
            del self._bounds[: max(len(self._bounds) // 4, 1)]


def _widest_drift(lows: list[tuple[int, int]], highs: list[tuple[int, int]]) -> float:
    """The gap between the bounds is concave in the drift, so bisection finds its top."""

    def slope(drift: float) -> float:
        floor = max((low - drift * at, at) for at, low in lows)
        ceiling = min((high - drift * at, at) for at, high in highs)
        return floor[1] - ceiling[1]

    if abs(at_zero := slope(0)) <= _BASELINE:
        return 0.0
    sign = 1 if at_zero > 0 else -1
    least, most = 0.0, _MAX_DRIFT
    for _ in range(16):
        middle = (least + most) / 2
        least, most = (middle, most) if sign * slope(sign * middle) > _BASELINE else (least, middle)
    return sign * most


@dataclass
class _Rank:
    """The head's record of one rank: its unwritten slices and its clock."""

    number: int
    address: str
    windows: Sequence[range]
    held: Recorder = field(default_factory=Recorder)
    clock: Clock = field(default_factory=Clock)
    estimate: Estimate | None = None  # the head has none, and needs none
    uncertainty: float = 0  # the worst so far
    complete: bool = False
    dropped_there: int = 0
    unwritten: int = 0
    reached: list[int] = field(default_factory=lambda: [0, 0])  # each thread's last microsecond

    @property
    def pid(self) -> int:
        return self.number + 1  # Perfetto keeps 0 for the kernel's idle task

    def tid(self, thread: int) -> int:
        return 1000 * self.pid + thread


class Tracer:
    """The writer of one ring's trace.

    It has a thread of its own, so that a slow disk holds up neither a batch nor a ping.
    """

    def __init__(
        self,
        path: str,
        model: str,
        windows: Sequence[Sequence[range]],
        addresses: Sequence[str],
        is_sequel: bool = False,
    ) -> None:
        """A sequel, which follows an earlier ring's trace, is written only if a batch runs."""
        self._is_sequel = is_sequel
        self._name, self._file = path, _TraceFile(path)
        addresses = addresses or [""] * len(windows)
        self._ranks = [_Rank(n, addresses[n], layers) for n, layers in enumerate(windows)]
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._about = {"model": model, "started": started, "state": "running", "error": ""}
        self._origin: int | None = None  # when the first batch began
        self._stopped = ""  # why no more is written
        self._named = False
        self._drafts = dict.fromkeys(Tally._fields[1:], 0)
        self._clocks = threading.Lock()
        self._closing = threading.Event()
        self.recorder = self._ranks[0].held
        self.recorder.start()
        self._thread = threading.Thread(target=self._run, name="trace", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def has_batches(self) -> bool:
        """Meant for after `close`."""
        return self._origin is not None

    def hear(
        self, rank: int, trip: tuple[int, int, int], slices: Sequence[Slice], dropped: int
    ) -> None:
        """A worker's answer. `trip` is the asking, its clock's reading, and the hearing."""
        with self._clocks:
            self._ranks[rank].clock.add(*trip)
        self._ranks[rank].held.extend(slices)
        self._ranks[rank].dropped_there = dropped

    def heard_all(self, rank: int) -> None:
        self._ranks[rank].complete = True

    def close(self, error: str = "") -> None:
        """Write the rest. Any thread may call this, and the first call's error counts."""
        if not self._closing.is_set():
            self._about |= {"state": "failed" if error else "closed", "error": error}
            self._ranks[0].complete = True
            self._closing.set()
        # A finaliser may run on any thread.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(_WRITE_EVERY_S):
            self._write(last=False)
        is_empty = self._origin is None and not self.recorder.holds()
        if is_empty and self._is_sequel:
            return
        if is_empty and self._file.path.exists():
            log.warning("no batch ran, so %s is left as it was", self._name)
            return
        self._write(last=True)
        self._file.close()
        if self._named:
            log.info("the trace is in %s", self._name)

    def _write(self, last: bool) -> None:
        # The head's are taken last, so that a worker's slice is never ahead of the first batch.
        taken = [rank.held.take() for rank in reversed(self._ranks)][::-1]
        if self._origin is None and taken[0]:
            self._origin = taken[0][0].end  # of the wait for the first batch
            del taken[0][0]
        if not last and not any(taken):
            return
        events = [] if self._named else self._names()
        if not self._stopped:
            for rank, slices in zip(self._ranks, taken, strict=True):
                events += self._events(rank, slices)
            events += self._counters()
            if not self._file.has_room(sum(len(event) + 2 for event in events)):
                self._stop(f"it reached the limit of {MAX_FILE_BYTES >> 20} MiB")
        if not self._stopped:
            try:
                self._file.write(events, self._describe())
                self._named = True
                return
            except OSError as error:
                self._stop(f"it could not be written: {error.strerror}")
        for rank, slices in zip(self._ranks, taken, strict=True):
            rank.unwritten += len(slices)
        with suppress(OSError):  # said above, and the file is still whole
            self._file.write([] if self._named else self._names(), self._describe())
            self._named = True

    def _stop(self, why: str) -> None:
        self._stopped = why
        log.warning("the trace in %s ends here, since %s; the run goes on", self._name, why)

    def _names(self) -> list[str]:
        def named(what: str, rank: _Rank, thread: int, **args: Any) -> str:
            event = {
                "ph": "M",
                "name": what,
                "pid": rank.pid,
                "tid": rank.tid(thread),
                "args": args,
            }
            return json.dumps(event, separators=(",", ":"))

        events = []
        for rank in self._ranks:
            layers = ", ".join(f"{one.start} to {one.stop - 1}" for one in rank.windows)
            name = f"rank {rank.number}, layers {layers}"
            events.append(named("process_name", rank, 0, name=name))
            events.append(named("process_sort_index", rank, 0, sort_index=rank.number))
            for thread, name in enumerate(_THREADS[: len(self._ranks)]):
                events.append(named("thread_name", rank, thread, name=name))
        return events

    def _events(self, rank: _Rank, slices: list[Slice]) -> list[str]:
        if not slices or self._origin is None:
            return []
        if rank.number:
            with self._clocks:
                rank.estimate = rank.clock.estimate()
            ends = (rank.estimate.uncertainty(one.end) for one in (slices[0], slices[-1]))
            rank.uncertainty = max(rank.uncertainty, *ends)
        events = []
        for one in slices:
            start, end = one.start, one.end
            if rank.estimate:
                start, end = rank.estimate.ours(start), rank.estimate.ours(end)
            # Whole microseconds add up exactly in any reader. A new estimate of the clock must
            # not move a slice back into the one before it.
            thread = int(one.kind == Kind.RECEIVE)
            start = max((start - self._origin) // 1000, rank.reached[thread])
            end = rank.reached[thread] = max((end - self._origin) // 1000, start + 1)
            events += self._chrome(rank, thread, one, start, end)
        return events

    def _counters(self) -> list[str]:
        events, tallies = [], self.recorder.tallies
        while tallies and self._origin is not None:
            time, *counts = tallies.popleft()
            self._drafts = dict(zip(self._drafts, counts, strict=True))
            event = {"ph": "C", "name": "draft tokens", "pid": self._ranks[0].pid}
            event |= {"ts": (time - self._origin) // 1000, "args": self._drafts}
            events.append(json.dumps(event, separators=(",", ":")))
        return events

    def _chrome(self, rank: _Rank, thread: int, one: Slice, start: int, end: int) -> list[str]:
        where = f'"pid":{rank.pid},"tid":{rank.tid(thread)}'
        phase = "prefill" if one.prefill else "decode"
        args = f'"batch":{one.batch},"tokens":{one.tokens},"phase":"{phase}"'
        if one.kind in _ON_THE_WIRE:
            args += f',"bytes":{one.size},"datatype":{json.dumps(one.datatype)}'
        events = [
            f'{{"ph":"X","name":"{one.kind}","cat":"ring",{where},"ts":{start},'
            f'"dur":{end - start},"args":{{{args}}}}}'
        ]
        if side := _ARROW.get(one.kind):
            # An arrow's end belongs to the slice that it lies within, hence the half.
            ranks, sends = len(self._ranks), one.kind == Kind.SEND
            leaders = leaders_of([each.windows for each in self._ranks])
            sender = rank.number if sends else leaders[leaders.index(rank.number) - 1]
            arrow = one.batch * ranks + sender
            when = f'"ts":{start}.5,"id":{arrow}'
            events.append(f'{{{side},"name":"batch","cat":"ring",{where},{when}}}')
        return events

    def _describe(self) -> dict[str, Any]:
        ranks = [
            {
                "rank": rank.number,
                "address": rank.address,
                "layers": [[one.start, one.stop] for one in rank.windows],
                "complete": rank.complete,
                "dropped_spans": rank.dropped_there + rank.held.dropped + rank.unwritten,
                "clock": rank.estimate
                and {
                    "offset_us": round(rank.estimate.offset / 1000, 1),
                    "drift_ppm": round(rank.estimate.drift * 1e6, 1),
                    "uncertainty_us": round(rank.uncertainty / 1000, 1),
                    "round_trips": rank.clock.round_trips,
                },
            }
            for rank in self._ranks
        ]
        return self._about | {"stopped": self._stopped, "drafts": self._drafts, "ranks": ranks}
