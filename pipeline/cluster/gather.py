"""--trace between ranks: the head asks, and a worker answers with its clock and its new slices.

So each exchange is also a round trip for the clock. A worker records from the first question on.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..comm.links import Changed, Event, Received
from ..comm.wire import field
from ..errors import WireError
from ..trace.recorder import Kind, Recorder, Slice, now
from ..trace.tracer import Tracer
from .port import Port
from .protocol import Tag
from .watch import Watch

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

    watch: Watch
    asked: int | None = None
    trip_s: float = 0  # the latest
    trips_left: int = 0
    next_round: float = 0
    last: bool = False  # the open question is the run's last
    gone: bool = False

    def is_awaited(self, longest_s: float) -> bool:
        patience = min(_PATIENCE_S + 2 * self.trip_s, longest_s)
        return not self.gone and self.asked is not None and now() - self.asked < patience * 1e9


class Gatherer:
    """Belongs to the head's polling thread."""

    def __init__(self, tracer: Tracer, watches: Sequence[Watch]) -> None:
        self._tracer = tracer
        self._watches = watches
        self._talks: dict[object, _Talk] = {}  # by line, once the worker has accepted the run
        self._ending = False

    def notice(self, event: Event) -> None:
        """Take any event from a watch's line."""
        talk = self._talks.get(event.source)
        if talk and isinstance(event, Changed) and event.state == "disconnected":
            talk.gone = True
        elif isinstance(event, Received) and event.message.tag == Tag.ACCEPTED and not talk:
            watch = next(watch for watch in self._watches if watch.line is event.source)
            self._talks[watch.line] = talk = _Talk(watch)
            self._begin_round(talk, _FIRST_TRIPS)
        elif talk and isinstance(event, Received) and event.message.tag == Tag.TRACE:
            self._hear(talk, event.message.meta)

    def tick(self) -> None:
        for talk in self._talks.values():
            if talk.asked is None and time.monotonic() >= talk.next_round:
                self._begin_round(talk, _TRIPS)

    def finish(self, port: Port) -> None:
        """Fetch what is left. A frozen rank holds this up for a few seconds at most."""
        self._ending = True
        talks = self._talks.values()
        for talk in talks:
            self._begin_round(talk, _LAST_TRIPS)
        # Workers must hear why the run ended before they take the head for lost.
        longest_s, deadline = port.params.peer_timeout / 2, time.monotonic() + _LONGEST_END_S
        while time.monotonic() < deadline and any(talk.is_awaited(longest_s) for talk in talks):
            for event in port.board.poll(0.02):
                if talk_with := self._talks.get(event.source):
                    try:
                        self.notice(event)
                    except WireError:
                        talk_with.gone = True
                else:
                    port.answer(event)

    def _begin_round(self, talk: _Talk, trips: int) -> None:
        talk.trips_left, talk.next_round = trips, time.monotonic() + _ROUND_EVERY_S
        if talk.asked is None:
            self._ask(talk)

    def _ask(self, talk: _Talk) -> None:
        talk.trips_left -= 1
        talk.last = self._ending and talk.trips_left <= 0
        talk.asked = now()
        talk.watch.line.send(Tag.TRACE, {"last": talk.last})

    def _hear(self, talk: _Talk, meta: dict[str, Any]) -> None:
        heard, rank = now(), talk.watch.rank
        if talk.asked is None:
            raise WireError("it answered a question about the trace that was not asked")
        trip, talk.asked = (talk.asked, field(meta, "clock", int), heard), None
        talk.trip_s = (heard - trip[0]) / 1e9
        self._tracer.hear(rank, trip, parse_slices(meta), max(field(meta, "dropped", int), 0))
        if field(meta, "more", bool) or talk.trips_left > 0:
            self._ask(talk)
        elif talk.last:
            self._tracer.heard_all(rank)
