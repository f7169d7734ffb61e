"""A rank's part in the ring of activations: one link in from the rank before, one link out.

The reactor thread only passes frames on. Codecs run on the compute thread, so a slow one delays
no ping, and ZeroMQ's own thread sends one batch while the next is computed.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from pipeline.batch import Batch
from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import (
    MAX_BYTES_IN_FLIGHT,
    LinkCodec,
    Open,
    RankInfo,
    Tag,
)
from pipeline.comm.calls import Call
from pipeline.comm.codecs.payloads import MAX_FRAME_BYTES
from pipeline.comm.dump import Dump
from pipeline.comm.probe import LinkSpeed, measure, round_trips, still_holds
from pipeline.comm.reactor import Changed, Connection, Event, Garbled, PeerId, Received, Unparsed
from pipeline.comm.wire import (
    Inbox,
    Message,
)
from pipeline.errors import RingError, WireError
from pipeline.kernels.interface import Floats
from pipeline.trace.recorder import Kind, Recorder, now

from .batch_messages import BatchDecoder, BatchEncoder
from .endpoint import Endpoint

_PROBE_PATIENCE_S = 30.0
_MAX_WAITING_BYTES = 4 * MAX_BYTES_IN_FLIGHT + MAX_FRAME_BYTES  # a payload may outgrow its values


class StageLink:
    """The two links of one rank in one epoch.

    The reactor thread puts each arriving batch in `inbox` through `admit`, and the compute thread
    takes them out, in order, through `receive`.
    """

    def __init__(
        self, endpoint: Endpoint, info: RankInfo, codec: LinkCodec, recorder: Recorder
    ) -> None:
        epoch, windows, at_head = info.epoch, info.assignment.windows, info.rank == 0
        self.next_address = endpoint.address_book.dial(info.ring[info.next_rank])
        self.upstream: PeerId | None = None
        self.inbox = Inbox()
        cuts = [window.stop for window in windows]
        self.encoder = BatchEncoder(epoch, cuts, info.next_rank == 0, codec)
        cuts = [window.start for window in windows]
        if at_head:  # which gets each lap back, where the next begins
            cuts = [*cuts[1:], info.layers]
        self.decoder = BatchDecoder(epoch, cuts, at_head, info.hidden)
        self._endpoint, self.info = endpoint, info
        self._sender = info.name(info.previous_rank)
        self._connection: Connection | None = None
        self._recorder = recorder
        self._arrivals: deque[int] = deque()  # while tracing, of the batches not yet decoded
        folder, model = endpoint.params.dump_folder, endpoint.params.model or info.model
        self.dump = Dump(folder, epoch, info.rank, info.ranks, model) if folder else None

    def open(self) -> None:
        """Dial the next rank, which must know the epoch, and admit this machine, by now."""
        self._connection = self._endpoint.reactor.dial(self.next_address, one_way=True)
        self._connection.send(Tag.OPEN, Open(self.info.epoch))

    def send(self, batch: Batch, x: Floats) -> None:
        """For the compute thread."""
        if self._connection is None:
            raise RingError("a batch came before the link to the next rank was open")
        if not (self._recorder.on or self.dump):
            self.encoder.send(self._connection, batch, x)
            return
        payload = 0, ""

        def observe(size: int, datatypes: Iterable[str]) -> None:
            nonlocal payload
            payload = size, _joined(datatypes)
            self._recorder.lap(Kind.ENCODE, batch, *payload)
            if self.dump:  # before it is sent, so that no run ends with a dump unwritten
                cut = self.encoder.cuts[batch.lap]
                self.dump.write("send", batch, x, *payload, cut.layer, cut.last)
                self._recorder.lap(Kind.DUMP, batch)

        self.encoder.send(self._connection, batch, x, observe)
        self._recorder.lap(Kind.SEND, batch, *payload)

    def admit(self, batch: Unparsed) -> bool:
        """Queue a batch if it comes from this epoch's previous rank, and say whether it did."""
        if batch.source != self.upstream:
            return False
        if self.inbox.waiting_bytes > _MAX_WAITING_BYTES:
            raise RingError(f"{self._sender} has more in flight than the protocol allows")
        if self._recorder.on:
            self._arrivals.append(now())
        self.inbox.put(batch.frames)
        return True

    def receive(self) -> tuple[Batch, Floats]:
        """The oldest batch, for the compute thread. A lost or damaged one raises RingError."""
        recorder, frames = self._recorder, self.inbox[0]
        began = now() if recorder.on else 0
        try:
            batch, x = self.decoder.receive(self.inbox)
        except WireError as error:
            raise RingError(f"{self._sender} sent a bad batch: {error}") from error
        if began or self.dump:
            size, datatypes = sum(map(len, frames[2:])), _joined(self.decoder.last_types)
            if began:
                arrived = self._arrivals.popleft() if self._arrivals else began
                recorder.add(arrived, arrived, Kind.RECEIVE, batch, size, datatypes)
                recorder.lap_at(began, Kind.WAIT, batch)
                recorder.lap(Kind.DECODE, batch, size, datatypes)
            if self.dump:
                cut = self.decoder.cuts[batch.lap]
                self.dump.write("recv", batch, x, size, datatypes, cut.layer, cut.last)
                recorder.lap(Kind.DUMP, batch)
        return batch, x

    def handle(self, event: Event) -> bool:
        """Whether the event concerns these links."""
        info = self.info
        match event:
            case Received(PeerId() as caller, Message(tag=Tag.OPEN) as message):
                with suppress(WireError):  # any caller can send this, so it must not end the epoch
                    if message.read(Open).epoch == info.epoch:
                        self.upstream = self.upstream or caller
            case Changed(self._connection, "disconnected"):
                # ZeroMQ would reconnect, but what was in flight is gone.
                at, to = info.rank, info.next_rank
                reason = f"{info.name(to)} is lost: its connection closed ({info.link(at, to)})"
                raise RingFailure(reason, Fault.LINK, info.ring[to], info.ring[at])
            case Received(self.upstream) | Garbled(self.upstream):
                raise RingError(f"{self._sender} sent a bad batch: it has another tag")
            case _:
                return False
        return True

    def probe(self, check: Callable[[], None], known: LinkSpeed | None = None) -> LinkSpeed:
        """Time the link out, on a connection of its own. `check` may raise to stop the wait.

        If a few short messages bear out the `known` speed, that is the answer.
        """
        with Call(self.next_address, self._endpoint.key, _PROBE_PATIENCE_S, check) as call:
            round_trip = round_trips(call, Tag.PROBE)
            return known if known and still_holds(known, round_trip) else measure(round_trip)

    def close(self) -> None:
        if self._connection:
            self._endpoint.reactor.hang_up(self._connection)


def _joined(datatypes: Iterable[str]) -> str:
    """What a batch's parts are coded as, in one word."""
    return "+".join(dict.fromkeys(datatypes))
