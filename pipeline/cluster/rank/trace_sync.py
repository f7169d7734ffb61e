"""--trace between ranks: the head asks, and a worker answers with its clock and its new slices.

So each exchange is also a round trip for the clock. A worker records from the first question on.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.cluster.protocol import Tag
from pipeline.comm.reactor import Connection
from pipeline.comm.wire import field
from pipeline.errors import WireError
from pipeline.trace.recorder import Kind, Recorder, Slice, now
from pipeline.trace.tracer import Tracer

_SLICES_A_MESSAGE = 2048
_DATATYPE_CHARACTERS = 200  # with the above, under half of a header's limit
_FIRST_TRIPS, _TRIPS, _LAST_TRIPS = 16, 4, 2  # in a round, whose first is slowed by its slices
_ROUND_EVERY_S = 0.5
_PATIENCE_S = 2.0  # for each answer at the end, beyond what the link takes
_LONGEST_END_S = 15.0
_TYPES = list(Slice.__annotations__.values())


def answer(recorder: Recorder) -> dict[str, Any]:
    recorder.start()
    clock, slices = now(), recorder.take(_SLICES_A_MESSAGE)
    rows = [(*one[:-1], one.datatype[:_DATATYPE_CHARACTERS]) for one in slices]
    more = len(rows) == _SLICES_A_MESSAGE
    return {"clock": clock, "slices": rows, "more": more, "dropped": recorder.dropped}


def parse_slices(meta: dict[str, Any]) -> list[Slice]:
    rows = field(meta, "slices", list)
    if not all(type(row) is list and list(map(type, row)) == _TYPES for row in rows):
        raise WireError("a trace's slices are malformed")
    slices = [Slice(*row) for row in rows]
    kinds = set(Kind)
    for one in slices:
        if one.kind not in kinds or min(one.end - one.start, one.batch, one.tokens, one.size) < 0:
            raise WireError("a trace's slice is out of range")
        if len(one.datatype) > _DATATYPE_CHARACTERS:
            raise WireError("a trace's datatype is too long")
    return slices


@dataclass
class _Talk:
    """With one worker. At most one question is open, so an answer needs no number."""

    rank: int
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
    """Belongs to the head's polling thread. `connections` are the workers', by rank."""

    def __init__(
        self, tracer: Tracer, connections: Mapping[int, Connection], peer_timeout: float
    ) -> None:
        self._tracer, self._connections, self._peer_timeout = tracer, connections, peer_timeout
        self._talks: dict[int, _Talk] = {}
        self._deadline: float | None = None  # once the epoch is ending

    def begin(self, rank: int) -> None:
        """This worker has accepted the epoch."""
        self._talks[rank] = talk = _Talk(rank, self._connections[rank])
        self._begin_round(talk, _FIRST_TRIPS)

    def give_up(self, rank: int) -> None:
        if talk := self._talks.get(rank):
            talk.gone = True

    def tick(self) -> None:
        for talk in self._talks.values():
            if talk.asked is None and time.monotonic() >= talk.next_round:
                self._begin_round(talk, _TRIPS)

    def finish(self) -> None:
        """Start to fetch what is left."""
        self._deadline = time.monotonic() + _LONGEST_END_S
        for talk in self._talks.values():
            self._begin_round(talk, _LAST_TRIPS)

    def is_finished(self) -> bool:
        """A frozen rank holds this up for a few seconds at most."""
        awaited = any(talk.is_awaited(self._peer_timeout / 2) for talk in self._talks.values())
        return self._deadline is not None and (not awaited or time.monotonic() > self._deadline)

    def hear(self, rank: int, meta: dict[str, Any]) -> None:
        heard, talk = now(), self._talks.get(rank)
        if talk is None or talk.asked is None:
            raise WireError("it answered a question about the trace that was not asked")
        trip, talk.asked = (talk.asked, field(meta, "clock", int), heard), None
        talk.trip_s = (heard - trip[0]) / 1e9
        self._tracer.hear(rank, trip, parse_slices(meta), max(field(meta, "dropped", int), 0))
        if field(meta, "more", bool) or talk.trips_left > 0:
            self._ask(talk)
        elif talk.last:
            self._tracer.heard_all(rank)

    def _begin_round(self, talk: _Talk, trips: int) -> None:
        talk.trips_left, talk.next_round = trips, time.monotonic() + _ROUND_EVERY_S
        if talk.asked is None:
            self._ask(talk)

    def _ask(self, talk: _Talk) -> None:
        talk.trips_left -= 1
        talk.last = self._deadline is not None and talk.trips_left <= 0
        talk.asked = now()
        talk.connection.send(Tag.TRACE, {"last": talk.last})
