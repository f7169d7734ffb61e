"""A rank's part in the ring of activations: one link in from the rank before, one link out.

The port's thread only passes frames on. Codecs run on the computing thread, so a slow one delays
no ping, and ZeroMQ's own thread sends one batch while the next is computed.
"""

from collections import deque
from collections.abc import Callable

from ..batch import Batch
from ..comm.dump import Dump
from ..comm.links import Caller, Changed, Event, Garbled, Line, Received
from ..comm.wire import Message
from ..errors import RingError, WireError
from ..kernels.interface import Floats
from ..trace.recorder import Kind, Recorder, now
from .packing import Packer, Unpacker
from .port import Port
from .protocol import Tag
from .seat import Seat
from .setback import Fault, Setback


class Hop:
    """`deliver` gets each batch's frames in order, on the port's thread, to pass to `receive`."""

    def __init__(
        self, port: Port, seat: Seat, deliver: Callable[[list[bytes]], None], recorder: Recorder
    ) -> None:
        epoch, windows, at_head = seat.epoch, seat.assignment.windows, seat.rank == 0
        self.next_address = port.neighbourhood.dial(seat.ring[seat.next_rank])
        self.key = port.key
        self.upstream: Caller | None = None
        self.packer = Packer(epoch, [window.stop for window in windows], seat.next_rank == 0)
        cuts = [window.start for window in windows]
        if at_head:  # which gets each lap back, where the next begins
            cuts = [*cuts[1:], seat.layers]
        self.unpacker = Unpacker(epoch, cuts, at_head, seat.hidden)
        self._port, self._seat = port, seat
        self._epoch = epoch
        self._deliver = deliver
        self._sender = seat.name(seat.previous_rank)
        self._line: Line | None = None
        self._recorder = recorder
        self._arrivals: deque[int] = deque()  # while tracing, of the batches not yet decoded
        self._dump = None
        if folder := port.params.dump_folder:
            self._dump = Dump(folder, epoch, seat.rank, seat.ranks, port.params.model or seat.model)
        port.take_batches(self._arrive)

    def open(self) -> None:
        """Dial the next rank, which must know the epoch, and admit this machine, by now."""
        self._line = self._port.board.dial(self.next_address, one_way=True)
        self._line.send(Tag.OPEN, {"epoch": self._epoch})

    def send(self, batch: Batch, x: Floats) -> None:
        """For the computing thread."""
        if self._line is None:
            raise RingError("a batch came before the link to the next rank was open")
        frames = self.packer.pack(batch, x)
        if self._recorder.on or self._dump:
            payload = _payload(frames, self.packer.last_types)
            self._recorder.lap(Kind.ENCODE, batch, *payload)
            if self._dump:  # first, so that a run never ends with a dump unwritten
                cut = self.packer.cuts[batch.lap]
                self._dump.write("send", batch, x, *payload, cut.layer, cut.last)
                self._recorder.lap(Kind.DUMP, batch)
            self._line.send_frames(frames)
            self._recorder.lap(Kind.SEND, batch, *payload)
        else:
            self._line.send_frames(frames)

    def receive(self, frames: list[bytes]) -> tuple[Batch, Floats]:
        """For the computing thread. A lost or damaged batch raises RingError."""
        recorder = self._recorder
        began = now() if recorder.on else 0
        try:
            batch, x = self.unpacker.unpack(frames)
        except WireError as error:
            raise RingError(f"{self._sender} sent a bad batch: {error}") from error
        if began or self._dump:
            payload = _payload(frames, self.unpacker.last_types)
            if began:
                arrived = self._arrivals.popleft() if self._arrivals else began
                recorder.add(arrived, arrived, Kind.RECEIVE, batch, *payload)
                recorder.lap_at(began, Kind.WAIT, batch)
                recorder.lap(Kind.DECODE, batch, *payload)
            if self._dump:
                cut = self.unpacker.cuts[batch.lap]
                self._dump.write("recv", batch, x, *payload, cut.layer, cut.last)
                recorder.lap(Kind.DUMP, batch)
        return batch, x

    def handle(self, event: Event) -> bool:
        """Whether the event was this hop's."""
        seat = self._seat
        match event:
            case Received(Caller() as caller, Message(tag=Tag.OPEN, meta={"epoch": self._epoch})):
                self.upstream = self.upstream or caller
            case Changed(self._line, "disconnected"):
                # ZeroMQ would reconnect, but what was in flight is gone.
                to = seat.next_rank
                reason = (
                    f"{seat.name(to)} is lost: its connection closed (link {seat.rank} -> {to})"
                )
                raise Setback(reason, Fault.LINK, seat.ring[to], seat.ring[seat.rank])
            case Received(self.upstream) | Garbled(self.upstream):
                raise RingError(f"{self._sender} sent a bad batch: it has another tag")
            case _:
                return False
        return True

    def close(self) -> None:
        self._port.take_batches(None)
        if self._line:
            self._port.board.hang_up(self._line)

    def _arrive(self, caller: Caller, frames: list[bytes]) -> None:
        if caller == self.upstream:
            if self._recorder.on:
                self._arrivals.append(now())
            self._deliver(frames)


def _payload(frames: list[bytes], datatypes: list[str]) -> tuple[int, str]:
    """A batch's bytes without its header, and what they are coded as."""
    return sum(map(len, frames[2:])), "+".join(dict.fromkeys(datatypes))
