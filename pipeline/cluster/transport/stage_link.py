"""A rank's part in the ring of activations: one link in from the rank before, one link out.

The port's thread only passes frames on. Codecs run on the computing thread, so a slow one delays
no ping, and ZeroMQ's own thread sends one batch while the next is computed.
"""

from collections import deque

from pipeline.batch import Batch
from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import Tag
from pipeline.cluster.rank_info import RankInfo
from pipeline.comm.dump import Dump
from pipeline.comm.reactor import Changed, Connection, Event, Garbled, PeerId, Received, Unparsed
from pipeline.comm.wire import Message
from pipeline.errors import RingError, WireError
from pipeline.kernels.interface import Floats
from pipeline.trace.recorder import Kind, Recorder, now

from .batch_codec import BatchDecoder, BatchEncoder
from .endpoint import Endpoint


class StageLink:
    """The two links of one rank in one epoch.

    The reactor thread shows each arriving batch to `admits`, and the compute thread then passes
    the admitted frames to `receive`, in order.
    """

    def __init__(self, endpoint: Endpoint, info: RankInfo, recorder: Recorder) -> None:
        epoch, windows, at_head = info.epoch, info.assignment.windows, info.rank == 0
        self.next_address = endpoint.address_book.dial(info.ring[info.next_rank])
        self.key = endpoint.key
        self.upstream: PeerId | None = None
        self.encoder = BatchEncoder(epoch, [window.stop for window in windows], info.next_rank == 0)
        cuts = [window.start for window in windows]
        if at_head:  # which gets each lap back, where the next begins
            cuts = [*cuts[1:], info.layers]
        self.decoder = BatchDecoder(epoch, cuts, at_head, info.hidden)
        self._endpoint, self._info = endpoint, info
        self._epoch = epoch
        self._sender = info.name(info.previous_rank)
        self._connection: Connection | None = None
        self._recorder = recorder
        self._arrivals: deque[int] = deque()  # while tracing, of the batches not yet decoded
        self._dump = None
        if folder := endpoint.params.dump_folder:
            self._dump = Dump(
                folder, epoch, info.rank, info.ranks, endpoint.params.model or info.model
            )

    def open(self) -> None:
        """Dial the next rank, which must know the epoch, and admit this machine, by now."""
        self._connection = self._endpoint.reactor.dial(self.next_address, one_way=True)
        self._connection.send(Tag.OPEN, {"epoch": self._epoch})

    def send(self, batch: Batch, x: Floats) -> None:
        """For the computing thread."""
        if self._connection is None:
            raise RingError("a batch came before the link to the next rank was open")
        frames = self.encoder.pack(batch, x)
        if self._recorder.on or self._dump:
            payload = _payload(frames, self.encoder.last_types)
            self._recorder.lap(Kind.ENCODE, batch, *payload)
            if self._dump:  # first, so that a run never ends with a dump unwritten
                cut = self.encoder.cuts[batch.lap]
                self._dump.write("send", batch, x, *payload, cut.layer, cut.last)
                self._recorder.lap(Kind.DUMP, batch)
            self._connection.send_frames(frames)
            self._recorder.lap(Kind.SEND, batch, *payload)
        else:
            self._connection.send_frames(frames)

    def admits(self, batch: Unparsed) -> bool:
        """Whether the batch comes from this epoch's previous rank. Any other is to be dropped."""
        if batch.source != self.upstream:
            return False
        if self._recorder.on:
            self._arrivals.append(now())
        return True

    def receive(self, frames: list[bytes]) -> tuple[Batch, Floats]:
        """For the computing thread. A lost or damaged batch raises RingError."""
        recorder = self._recorder
        began = now() if recorder.on else 0
        try:
            batch, x = self.decoder.unpack(frames)
        except WireError as error:
            raise RingError(f"{self._sender} sent a bad batch: {error}") from error
        if began or self._dump:
            payload = _payload(frames, self.decoder.last_types)
            if began:
                arrived = self._arrivals.popleft() if self._arrivals else began
                recorder.add(arrived, arrived, Kind.RECEIVE, batch, *payload)
                recorder.lap_at(began, Kind.WAIT, batch)
                recorder.lap(Kind.DECODE, batch, *payload)
            if self._dump:
                cut = self.decoder.cuts[batch.lap]
                self._dump.write("recv", batch, x, *payload, cut.layer, cut.last)
                recorder.lap(Kind.DUMP, batch)
        return batch, x

    def handle(self, event: Event) -> bool:
        """Whether the event was this hop's."""
        info = self._info
        match event:
            case Received(PeerId() as caller, Message(tag=Tag.OPEN, meta={"epoch": self._epoch})):
                self.upstream = self.upstream or caller
            case Changed(self._connection, "disconnected"):
                # ZeroMQ would reconnect, but what was in flight is gone.
                to = info.next_rank
                reason = (
                    f"{info.name(to)} is lost: its connection closed (link {info.rank} -> {to})"
                )
                raise RingFailure(reason, Fault.LINK, info.ring[to], info.ring[info.rank])
            case Received(self.upstream) | Garbled(self.upstream):
                raise RingError(f"{self._sender} sent a bad batch: it has another tag")
            case _:
                return False
        return True

    def close(self) -> None:
        if self._connection:
            self._endpoint.reactor.hang_up(self._connection)


def _payload(frames: list[bytes], datatypes: list[str]) -> tuple[int, str]:
    """A batch's bytes without its header, and what they are coded as."""
    return sum(map(len, frames[2:])), "+".join(dict.fromkeys(datatypes))
