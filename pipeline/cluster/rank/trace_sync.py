"""--trace between ranks: the head asks, and a worker answers with its clock and its new slices.

So each exchange is also a round trip for the clock. A worker records from the first question on.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.cluster.protocol import MAX_SLICE_DATATYPE, MAX_SLICES, Tag, TraceRequest, TraceSlices
from pipeline.comm.reactor import Connection
from pipeline.errors import WireError
from pipeline.trace.recorder import Kind, Recorder, Slice, now
from pipeline.trace.tracer import Tracer

_FIRST_TRIPS, _TRIPS, _LAST_TRIPS = 16, 4, 2  # in a round, whose first is slowed by its slices
_ROUND_EVERY_S = 0.5
_PATIENCE_S = 2.0  # for each answer at the end, beyond what the link takes
_LONGEST_END_S = 15.0


def answer(recorder: Recorder) -> TraceSlices:
    recorder.start()
    clock, slices = now(), recorder.take(MAX_SLICES)
    rows = [(Kind(one.kind), *one[1:-1], one.datatype[:MAX_SLICE_DATATYPE]) for one in slices]
    return TraceSlices(clock, rows, len(rows) == MAX_SLICES, recorder.dropped)


@dataclass
class _Worker:
    """The exchanges with one worker. At most one question is open, so an answer needs no number."""

    connection: Connection
    asked: int | None = None
    trip_s: float = 0  # the latest
    trips_left: int = 0
    next_round: float = 0
    last: bool = False  # the open question is the epoch's last
    gone: bool = False

    def is_awaited(self, longest_s: float) -> bool:
        patience = min(_PATIENCE_S + 2 * self.trip_s, longest_s)
        return not self.gone and self.asked is not None and now() - self.asked < patience * 1e9


class TraceCollector:
    """Fetches the workers' slices for the head's tracer, on the reactor thread.

    `connections` are the workers', by rank.
    """

    def __init__(
        self, tracer: Tracer, connections: Mapping[int, Connection], peer_timeout: float
    ) -> None:
        self._tracer, self._connections, self._peer_timeout = tracer, connections, peer_timeout
        self._workers: dict[int, _Worker] = {}
        self._deadline: float | None = None  # once the epoch is ending

    def begin(self, rank: int) -> None:
        """This worker has accepted the epoch."""
        self._workers[rank] = worker = _Worker(self._connections[rank])
        self._begin_round(worker, _FIRST_TRIPS)

    def give_up(self, rank: int) -> None:
        if worker := self._workers.get(rank):
            worker.gone = True

    def tick(self) -> None:
        for worker in self._workers.values():
            if worker.asked is None and time.monotonic() >= worker.next_round:
                self._begin_round(worker, _TRIPS)

    def finish(self) -> None:
        """Start to fetch what is left."""
        self._deadline = time.monotonic() + _LONGEST_END_S
        for worker in self._workers.values():
            self._begin_round(worker, _LAST_TRIPS)

    def is_finished(self) -> bool:
        """A frozen rank holds this up for a few seconds at most."""
        awaited = any(one.is_awaited(self._peer_timeout / 2) for one in self._workers.values())
        return self._deadline is not None and (not awaited or time.monotonic() > self._deadline)

    def hear(self, rank: int, answer: TraceSlices) -> None:
        heard, worker = now(), self._workers.get(rank)
        if worker is None or worker.asked is None:
            raise WireError("it answered a question about the trace that was not asked")
        trip, worker.asked = (worker.asked, answer.clock, heard), None
        worker.trip_s = (heard - trip[0]) / 1e9
        self._tracer.hear(rank, trip, [Slice(*row) for row in answer.slices], answer.dropped)
        if answer.more or worker.trips_left > 0:
            self._ask(worker)
        elif worker.last:
            self._tracer.heard_all(rank)

    def _begin_round(self, worker: _Worker, trips: int) -> None:
        worker.trips_left, worker.next_round = trips, time.monotonic() + _ROUND_EVERY_S
        if worker.asked is None:
            self._ask(worker)

    def _ask(self, worker: _Worker) -> None:
        worker.trips_left -= 1
        worker.last = self._deadline is not None and worker.trips_left <= 0
        worker.asked = now()
        worker.connection.send(Tag.TRACE, TraceRequest(worker.last))
