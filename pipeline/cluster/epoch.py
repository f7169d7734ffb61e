"""The head's side of one epoch: a ring of given members with given layers, until it fails."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from ..comm.links import Event, Received
from ..comm.wire import Message, field
from ..datatypes import EXACT
from ..errors import RingError, WireError
from ..params import MAX_CHUNK, CommParams
from ..trace.recorder import Recorder
from ..trace.tracer import Tracer
from .duties import Duties
from .gather import Gatherer
from .hop import Hop
from .port import Port
from .protocol import QUESTIONS, Tag, text_field
from .roster import Member
from .seat import Seat
from .setback import Fault, Setback
from .steering import Sending

log = logging.getLogger(__name__)

_STEPS = (Tag.ACCEPTED, Tag.LINKED, Tag.READY)  # each worker's answers, in order
_FAULTS = {fault.value: fault for fault in Fault}


class Offer(NamedTuple):
    """What an epoch is to be."""

    seat: Seat  # the head's
    attaches: Sequence[dict[str, Any]]  # for each worker
    comm: CommParams
    entries: Sequence[str]  # the datatype of each rank's link
    is_first: bool  # so a link that does not open is a fault of the set-up, and not a loss


class Epoch:
    """Belongs to the port's thread, but for the futures, `failure`, and as Hop and Duties say.

    `deliver` gets each returning batch's frames, and `alarm` the first failure.
    """

    def __init__(
        self,
        port: Port,
        offer: Offer,
        members: Sequence[Member],
        deliver: Callable[[Hop, list[bytes]], None],
        alarm: Callable[[Setback], None],
        tracer: Tracer | None,
        earlier: Duties | None,
    ) -> None:
        self._port, self._offer, self._alarm = port, offer, alarm
        self.seat = seat = offer.seat
        self.ranks = {member: rank for rank, member in enumerate(members, start=1)}
        self._lines = {rank: one.watch.line for one, rank in self.ranks.items() if one.watch}
        self.links = list(map(Sending.of, offer.entries))  # until each worker says what it sends
        self.strict: set[int] = set()  # the ranks that insist on their own copy of the model
        recorder = tracer.recorder if tracer else Recorder()
        self.hop: Hop = Hop(port, seat, lambda frames: deliver(self.hop, frames), recorder)
        self.duties = Duties(
            self.hop, seat, replace(offer.comm, datatype=offer.entries[0]), earlier
        )
        self._gatherer = Gatherer(tracer, self._lines, port.params.peer_timeout) if tracer else None
        self._owing = {step: set(self._lines) for step in _STEPS}
        self._asked: dict[int, list[Future[dict[str, Any]]]] = {rank: [] for rank in self._lines}
        self.chunk_tokens = MAX_CHUNK  # the least that a worker's backend has stated
        self.failure: Setback | None = None
        self.linked: Future[None] = Future()
        self.ready: Future[None] = Future()
        self.over: Future[None] = Future()
        self._ending = False
        self._began = time.monotonic()
        self._next_notice = self._began + 1.5
        for member, rank in self.ranks.items():
            member.rename(rank)
            self._lines[rank].send(Tag.PIPELINE_ATTACH, offer.attaches[rank - 1])

    def load(self, rank: int, model_hash: str) -> None:
        """Have a worker load its layers, which it must have by now."""
        if not self._ending:
            self._lines[rank].send(Tag.LOAD, {"model_hash": model_hash})

    def ask(
        self, rank: int, tag: Tag, meta: dict[str, Any], answer: Future[dict[str, Any]]
    ) -> None:
        """Put one of the QUESTIONS to a worker. If the epoch ends first, that raises a Setback."""
        self._asked[rank].append(answer)
        if self._ending:
            self._drop_questions()
        else:
            self._lines[rank].send(tag, meta)

    def skip(self, batches: Sequence[int]) -> None:
        """Tell the workers that these are useless."""
        for line in () if self._ending else self._lines.values():
            line.send(Tag.SKIP, {"batches": list(batches)})

    def fail(self, setback: Setback) -> None:
        if setback.fault == Fault.RANK and self._gatherer:
            for member, rank in self.ranks.items():
                if member.address in setback.suspects:
                    self._gatherer.give_up(rank)
        if not self.failure and not self._ending:
            self.failure = setback
            self._alarm(setback)

    def end(self) -> None:
        """It is `over` once the rest of the trace has come."""
        if not self._ending:
            self._ending = True
            self._drop_questions()
            if self._gatherer:
                self._gatherer.finish()

    def hear(self, member: Member, event: Event) -> None:
        """Take an event from a member's control line."""
        rank = self.ranks.get(member)
        if rank and isinstance(event, Received) and event.source is self._lines[rank]:
            try:
                self._hear(member, rank, event.message)
            except WireError as error:
                reason = f"{member.name} sent a malformed message: {error}"
                self.fail(Setback(reason, Fault.WORK, member.address))

    def handle(self, event: Event) -> bool:
        """Whether the event belongs to this epoch's ring of activations."""
        try:
            return self.hop.handle(event)
        except Setback as setback:
            self.fail(setback)
        except RingError as error:
            self.fail(Setback(str(error), Fault.WORK, self.seat.ring[-1]))
        return True

    def advance(self) -> None:
        """Call after each round of events."""
        if self._ending:
            if not self._gatherer or self._gatherer.is_finished():
                self.hop.close()
                for line in self._lines.values():
                    line.send(Tag.REST)
                self.over.set_result(None)
        elif not self.ready.done() and not self.failure:
            self._advance_start()

    def tick(self) -> None:
        if self._gatherer and not self._ending:
            self._gatherer.tick()

    @property
    def is_settled(self) -> bool:
        return self.ready.done() and not self._ending

    def _hear(self, member: Member, rank: int, message: Message) -> None:
        tag, meta, accepted = message.tag, message.meta, rank not in self._owing[Tag.ACCEPTED]
        if tag == Tag.REFUSED:
            reason = f"{member.name} refuses: {text_field(meta, 'reason')}"
            self.fail(Setback(reason, Fault.WORK, member.address, refusal=True))
        elif tag == Tag.ACCEPTED and not accepted:
            self._accept(rank, meta)
        elif not accepted:
            return  # it is left over from the last epoch
        elif tag == Tag.FAILED:
            fault = _FAULTS.get(field(meta, "fault", str), Fault.WORK)
            suspects = [self.seat.ring[(rank + 1) % self.seat.ranks]] * (fault == Fault.LINK)
            reason, bad_input = text_field(meta, "reason"), field(meta, "bad_input", bool)
            self.fail(Setback(reason, fault, *suspects, member.address, bad_input=bad_input))
        elif tag in QUESTIONS and self._asked[rank]:
            self._asked[rank].pop(0).set_result(meta)
        elif tag == Tag.TRACE and self._gatherer:
            self._gatherer.hear(rank, meta)
        elif tag in _STEPS:
            if tag == Tag.READY:
                self.chunk_tokens = min(self.chunk_tokens, max(field(meta, "chunk_tokens", int), 1))
            self._owing[Tag(tag)].discard(rank)

    def _accept(self, rank: int, meta: dict[str, Any]) -> None:
        entry, stateful = text_field(meta, "entry"), field(meta, "stateful", bool)
        self.links[rank] = Sending(entry, stateful, field(meta, "own", bool))
        if field(meta, "strict", bool):
            self.strict.add(rank)
        self._owing[Tag.ACCEPTED].discard(rank)
        if self._ending:
            return
        if self._gatherer:
            self._gatherer.begin(rank)
        if self._owing[Tag.ACCEPTED]:
            return
        if problem := self.duties.lacking(EXACT, self.links[-1].entry):
            self.fail(Setback(problem, Fault.WORK, self.seat.ring[-1]))
            return
        self.hop.open()
        for each, line in self._lines.items():
            line.send(Tag.LINK, {"receives": self.links[each - 1].entry})

    def _advance_start(self) -> None:
        now, seat, params = time.monotonic(), self.seat, self._port.params
        links = [(0, rank) for rank in sorted(self._owing[Tag.ACCEPTED])]
        if not links:
            ends = sorted(self._owing[Tag.LINKED]) + ([] if self.hop.upstream else [0])
            links = [((rank - 1) % seat.ranks, rank) for rank in ends]
        missing = ", ".join(f"{seat.name(to)} on link {at} -> {to}" for at, to in links)
        if not links:
            if not self.linked.done():
                self.linked.set_result(None)
            if not self._owing[Tag.READY]:
                return self.ready.set_result(None)
        elif self._offer.is_first:
            if now - self._began > params.connect_timeout:
                self.fail(Setback(unanswered(missing, params.connect_timeout), Fault.WORK))
        elif now - self._began > params.peer_timeout:
            reason = f"no answer within --peer-timeout of {params.peer_timeout:g} s from {missing}"
            self.fail(Setback(reason, Fault.LINK, *(seat.ring[end] for end in links[0][::-1])))
        if now >= self._next_notice:
            self._next_notice = now + 10
            loading = ", ".join(map(seat.name, sorted(self._owing[Tag.READY])))
            log.info("waiting for %s", missing or f"{loading} to load")
        return None

    def _drop_questions(self) -> None:
        for answers in self._asked.values():
            while answers:
                answers.pop().set_exception(Setback("the ring has changed", Fault.LEFT))


def unanswered(missing: str, timeout: float) -> str:
    return (
        f"no answer within --connect-timeout of {timeout:g} s from {missing}. "
        "Check that it runs, with the same --peers, and its port is open."
    )
