"""The head's side of one epoch: a ring of given members with given layers, until it fails."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import (
    RPCS,
    Accepted,
    Attach,
    Failed,
    Link,
    Load,
    Loading,
    RankInfo,
    Ready,
    Refused,
    Skip,
    Tag,
    TraceSlices,
)
from pipeline.cluster.rank.rpc import RpcHandlers
from pipeline.cluster.rank.trace_sync import TraceCollector
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.transport.group_link import SECRET_BYTES
from pipeline.cluster.transport.link_codecs import Links
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.comm.reactor import Event, Received, Unparsed
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message
from pipeline.errors import RingError, WireError
from pipeline.trace.recorder import Recorder
from pipeline.trace.tracer import Tracer

from .membership import Member

log = logging.getLogger(__name__)

_STEPS = (Tag.ACCEPTED, Tag.LINKED, Tag.READY)  # each worker's answers, in order


class EpochSpec(NamedTuple):
    """The ring that an epoch is to run, and the attach messages that tell the workers so."""

    info: RankInfo  # the head's
    attaches: Sequence[Attach]  # for each worker
    links: Links  # as the head proposes them
    is_first: bool  # then a link that does not open is a fault of the set-up, and not a loss


class RingListener(Protocol):
    """What the reactor thread tells the engine, which implements this. No method may block."""

    def on_batch(self, link: StageLink) -> None:
        """A batch has come back from the last rank, and waits in the link's inbox."""

    def on_failure(self, failure: RingFailure) -> None:
        """The epoch has failed. Only its first failure is told."""

    def on_tick(self) -> None:
        """A ping interval has passed."""

    def on_crash(self, error: Exception) -> None:
        """The run must end: the reactor thread has failed, or the head has been replaced."""


class HeadEpoch:
    """One ring as the head runs it: attach, link, load, serve, and end.

    It belongs to the reactor thread. Other threads may use the futures and `failure`, and the
    compute thread uses `stage_link` and `rpc`, and once the ring is ready may replace `links`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        spec: EpochSpec,
        members: Sequence[Member],
        listener: RingListener,
        tracer: Tracer | None,
        earlier: RpcHandlers | None,
    ) -> None:
        self._endpoint, self._spec, self._listener = endpoint, spec, listener
        self.info = info = spec.info
        self._infos = [info, *(attach.info for attach in spec.attaches)]  # by rank
        self.ranks = {member: rank for rank, member in enumerate(members, start=1)}
        self._connections = {
            rank: one.heartbeat.connection for one, rank in self.ranks.items() if one.heartbeat
        }
        self.links = spec.links  # each link's codec; a worker may accept with one of its own
        self.strict: set[int] = set()  # the ranks that insist on their own copy of the model
        recorder = tracer.recorder if tracer else Recorder()
        self.stage_link = StageLink(endpoint, info, spec.links[0], recorder)
        self.rpc = RpcHandlers(self.stage_link, earlier)
        timeout = endpoint.params.peer_timeout
        self._traces = TraceCollector(tracer, self._connections, timeout) if tracer else None
        self._awaited = {step: set(self._connections) for step in _STEPS}  # ranks, by answer
        self._calls: defaultdict[int, list[tuple[Tag, Future[Any]]]] = defaultdict(list)  # by rank
        self._ports: dict[int, int] = {}  # by rank, where its group reaches it
        self.own_link = Link(EXACT)  # once all have accepted, how the head joins its group
        self.loaded = dict.fromkeys(self._connections, 0)  # layers so far, by rank
        self.stated: dict[int, Ready] = {}  # by rank
        self.failure: RingFailure | None = None
        self.linked: Future[None] = Future()
        self.ready: Future[None] = Future()
        self.over: Future[None] = Future()
        self._ending = False
        self._began = time.monotonic()
        self._next_notice = self._began + 1.5
        for rank in self.ranks.values():
            self._connections[rank].send(Tag.PIPELINE_ATTACH, spec.attaches[rank - 1])

    def load(self, rank: int, model_hash: str) -> None:
        """Have a worker load its layers, which it must have by now."""
        if not self._ending:
            self._connections[rank].send(Tag.LOAD, Load(model_hash))

    def ask(self, rank: int, tag: Tag, question: Body, answer: Future[Any]) -> None:
        """Call a worker. If the epoch ends first, `answer` raises a RingFailure."""
        self._calls[rank].append((tag, answer))
        if self._ending:
            self._fail_calls()
        else:
            self._connections[rank].send(tag, question)

    def skip(self, batches: Sequence[int]) -> None:
        """Tell the workers to skip these batches."""
        if not self._ending:
            for connection in self._connections.values():
                connection.send(Tag.SKIP, Skip(list(batches)))

    def fail(self, failure: RingFailure) -> None:
        if failure.fault == Fault.RANK and self._traces:
            for member, rank in self.ranks.items():
                if member.address in failure.suspects:
                    self._traces.give_up(rank)
        if not self.failure and not self._ending:
            self.failure = failure
            self._listener.on_failure(failure)
            self._leave_group()

    def end(self) -> None:
        """Begin to end the epoch. It is `over` once the rest of the trace has come."""
        if not self._ending:
            self._ending = True
            self._fail_calls()
            self._leave_group()
            if self._traces:
                self._traces.finish()

    def hear(self, member: Member, event: Event) -> None:
        """Take an event from a member's control connection."""
        rank = self.ranks.get(member)
        if rank and isinstance(event, Received) and event.source is self._connections[rank]:
            try:
                self._hear(member, rank, event.message)
            except WireError as error:
                reason = f"{member.label} sent a malformed message: {error}"
                self.fail(RingFailure(reason, Fault.WORK, member.address))

    def handle(self, event: Event) -> bool:
        """Whether the event belongs to this epoch's ring of activations."""
        try:
            if not isinstance(event, Unparsed):
                return self.stage_link.handle(event)
            if self.stage_link.admit(event):
                self._listener.on_batch(self.stage_link)
        except RingFailure as failure:
            self.fail(failure)
        except RingError as error:
            self.fail(RingFailure(str(error), Fault.WORK, self.info.ring[self.info.previous_rank]))
        return True

    def advance(self) -> None:
        """Move the start or the end along. Call it after each round of events."""
        if self._ending:
            if not self._traces or self._traces.is_finished():
                self.stage_link.close()
                for connection in self._connections.values():
                    connection.send(Tag.REST)
                self.over.set_result(None)
        elif not self.ready.done() and not self.failure:
            self._advance_start()

    def tick(self) -> None:
        if self._traces and not self._ending:
            self._traces.tick()

    @property
    def is_settled(self) -> bool:
        return self.ready.done() and not self._ending

    def _hear(self, member: Member, rank: int, message: Message) -> None:
        tag, accepted = message.tag, rank not in self._awaited[Tag.ACCEPTED]
        if tag == Tag.REFUSED:
            reason = f"{member.label} refuses: {message.read(Refused).reason}"
            self.fail(RingFailure(reason, Fault.WORK, member.address, refusal=True))
        elif tag == Tag.ACCEPTED and not accepted:
            self._accept(rank, message.read(Accepted))
        elif not accepted:
            return  # it is left over from the last epoch
        elif tag == Tag.FAILED:
            failed = message.read(Failed)
            to = self._infos[rank].next_rank if failed.beyond is None else failed.beyond
            beyond = self.info.ring[to : to + 1] if failed.fault == Fault.LINK else ()
            reason, fault, bad_input = failed.reason, failed.fault, failed.bad_input
            self.fail(RingFailure(reason, fault, *beyond, member.address, bad_input=bad_input))
        elif tag in RPCS and (calls := self._calls[rank]):
            if tag != calls[0][0]:
                raise WireError(f"it answered {calls[0][0]} with {tag}")
            answer = message.read(RPCS[tag][1])
            calls.pop(0)[1].set_result(answer)
        elif tag == Tag.TRACE and self._traces:
            self._traces.hear(rank, message.read(TraceSlices))
        elif tag == Tag.LOADING:
            self.loaded[rank] = message.read(Loading).layers
        elif tag in _STEPS:
            if tag == Tag.READY:
                self.stated[rank] = message.read(Ready)
                self.loaded[rank] = len(self._infos[rank].assignment.layers)
            self._awaited[Tag(tag)].discard(rank)

    def _accept(self, rank: int, accepted: Accepted) -> None:
        self.links = (*self.links[:rank], accepted.codec, *self.links[rank + 1 :])
        self._ports[rank] = accepted.exchange_port
        if accepted.strict:
            self.strict.add(rank)
        self._awaited[Tag.ACCEPTED].discard(rank)
        if self._ending:
            return
        if self._traces:
            self._traces.begin(rank)
        if self._awaited[Tag.ACCEPTED]:
            return
        last = self.info.previous_rank
        if problem := self.rpc.lacking(EXACT, self.links[last].datatype):
            self.fail(RingFailure(problem, Fault.WORK, self.info.ring[last]))
            return
        if self.info.has_links:
            self.stage_link.open()
        secret_of = defaultdict[int, bytes](lambda: secrets.token_bytes(SECRET_BYTES))
        for info in self._infos:
            link = Link(self.links[info.previous_rank].datatype if info.has_links else EXACT)
            if info.assignment.share:
                link.ports = tuple(self._ports.get(member, 0) for member in info.group)
                link.secret = secret_of[info.stage]
            if info.rank:
                self._connections[info.rank].send(Tag.LINK, link)
            else:
                self.own_link = link

    def _leave_group(self) -> None:
        """The compute thread may be waiting for a member."""
        if self.rpc.group:
            self.rpc.group.close()

    def _advance_start(self) -> None:
        """Settle `linked` and `ready`, or fail if a link has taken too long to open."""
        now, info, params = time.monotonic(), self.info, self._endpoint.params
        links = [(0, rank) for rank in sorted(self._awaited[Tag.ACCEPTED])]
        if not links:
            is_open = self.stage_link.upstream or not info.has_links
            ends = sorted(self._awaited[Tag.LINKED]) + ([] if is_open else [0])
            links = [(self._infos[rank].previous_rank, rank) for rank in ends]
        missing = ", ".join(f"{info.name(to)} on {info.link(at, to)}" for at, to in links)
        if not links:
            if not self.linked.done():
                self.linked.set_result(None)
            if not self._awaited[Tag.READY]:
                self.ready.set_result(None)
                return
        elif self._spec.is_first:
            if now - self._began > params.connect_timeout:
                self.fail(RingFailure(unanswered(missing, params.connect_timeout), Fault.WORK))
        elif now - self._began > params.peer_timeout:
            reason = f"no answer within --peer-timeout of {params.peer_timeout:g} s from {missing}"
            sender, receiver = links[0]
            self.fail(RingFailure(reason, Fault.LINK, info.ring[receiver], info.ring[sender]))
        if now >= self._next_notice:
            self._next_notice = now + 10
            loading = ", ".join(map(info.name, sorted(self._awaited[Tag.READY])))
            log.info("waiting for %s", missing or f"{loading} to load")

    def _fail_calls(self) -> None:
        for calls in self._calls.values():
            while calls:
                _, answer = calls.pop()
                changed = RingFailure("the ring has changed", Fault.LEFT)
                changed.__cause__ = self.failure
                answer.set_exception(changed)


def unanswered(missing: str, timeout: float) -> str:
    return (
        f"no answer within --connect-timeout of {timeout:g} s from {missing}. "
        "Check that it runs, with the same --peers, and its port is open."
    )


class Preload:
    """An epoch that is attached to some workers and never linked, while another one serves.

    It belongs to the reactor thread. Other threads may use the futures and `failure`.
    """

    def __init__(self, attaches: Mapping[Member, Attach]) -> None:
        self._connections = {
            member: member.heartbeat.connection for member in attaches if member.heartbeat
        }
        # Both by address. `accepted` gives whether a worker insists on its own copy of the model.
        self.accepted = {member.address: Future[bool]() for member in attaches}
        self.ready = {member.address: Future[None]() for member in attaches}
        self.failure: RingFailure | None = None
        for member, connection in self._connections.items():
            connection.send(Tag.PIPELINE_ATTACH, attaches[member])

    def load(self, member: Member, model_hash: str) -> None:
        if connection := self._connections.get(member):
            connection.send(Tag.LOAD, Load(model_hash, try_out=True))

    def end(self) -> None:
        """Stop any load that is under way. Layers that are loaded stay."""
        connections, self._connections = self._connections, {}
        for connection in connections.values():
            connection.send(Tag.REST)

    def hear(self, member: Member, event: Event) -> None:
        """Take an event from a member's control connection."""
        if isinstance(event, Received) and event.source is self._connections.get(member):
            try:
                problem = self._hear(member, event.message)
            except WireError as error:
                problem = f"{member.label} sent a malformed message: {error}"
            if problem and not self.failure:
                self.failure = RingFailure(problem, Fault.WORK, member.address)

    def _hear(self, member: Member, message: Message) -> str:
        """Returns what has gone wrong, if anything has."""
        accepted, ready = self.accepted[member.address], self.ready[member.address]
        if message.tag == Tag.REFUSED:
            return f"{member.label} refuses: {message.read(Refused).reason}"
        if not accepted.done():  # all else is left over from an earlier epoch
            if message.tag == Tag.ACCEPTED:
                accepted.set_result(message.read(Accepted).strict)
        elif message.tag == Tag.FAILED:
            return message.read(Failed).reason
        elif message.tag == Tag.READY and not ready.done():
            ready.set_result(None)
        return ""
