"""A rank's part in the ring of activations: one link in from the rank before, one link out.

The port's thread only passes frames on. Codecs run on the computing thread, so a slow one delays
no ping, and ZeroMQ's own thread sends one batch while the next is computed.
"""

from collections.abc import Callable

from ..batch import Batch
from ..comm.links import Caller, Changed, Event, Garbled, Received
from ..comm.wire import Message
from ..errors import RingError, WireError
from ..kernels.interface import Floats
from ..model.config import ModelConfig
from .packing import Packer, Unpacker
from .port import Port
from .protocol import Tag, rank_name


class Hop:
    """`deliver` gets each batch's frames in order, on the port's thread, to pass to `receive`."""

    def __init__(
        self,
        port: Port,
        epoch: int,
        config: ModelConfig,
        layers: range,
        deliver: Callable[[list[bytes]], None],
    ) -> None:
        params = port.params
        self.next_rank = (params.rank + 1) % params.ranks
        self.next_address = port.neighbourhood.dial[self.next_rank]
        self.upstream: Caller | None = None
        self.packer = Packer(epoch, layers.stop, self.next_rank == 0)
        cut = layers.start or config.layers
        self.unpacker = Unpacker(epoch, cut, params.rank == 0, config.hidden)
        self._port = port
        self._epoch = epoch
        self._deliver = deliver
        self._sender = rank_name(params, (params.rank - 1) % params.ranks)
        self._line = port.board.dial(self.next_address, one_way=True)
        self._opened = False
        port.take_batches(self._arrive)

    def open(self) -> None:
        """Introduce this link to the next rank, which must know the epoch by now."""
        self._opened = True
        self._line.send(Tag.OPEN, {"epoch": self._epoch})

    def send(self, batch: Batch, x: Floats) -> None:
        """For the computing thread."""
        frames = self.packer.pack(batch, x)
        self._line.send_frames(frames)

    def receive(self, frames: list[bytes]) -> tuple[Batch, Floats]:
        """For the computing thread. A lost or damaged batch raises RingError."""
        try:
            return self.unpacker.unpack(frames)
        except WireError as error:
            raise RingError(f"{self._sender} sent a bad batch: {error}") from error

    def handle(self, event: Event) -> bool:
        """Whether the event was this hop's."""
        params = self._port.params
        match event:
            case Received(Caller() as caller, Message(tag=Tag.OPEN, meta={"epoch": self._epoch})):
                self.upstream = self.upstream or caller
            case Changed(self._line, "disconnected") if self._opened:
                # ZeroMQ would reconnect, but what was in flight is gone.
                raise RingError(
                    f"{rank_name(params, self.next_rank)} is lost: its connection closed "
                    f"(link {params.rank} -> {self.next_rank})"
                )
            case Received(self.upstream) | Garbled(self.upstream):
                raise RingError(f"{self._sender} sent a bad batch: it has another tag")
            case _:
                return False
        return True

    def close(self) -> None:
        self._port.take_batches(None)
        self._port.board.hang_up(self._line)

    def _arrive(self, caller: Caller, frames: list[bytes]) -> None:
        if caller == self.upstream:
            self._deliver(frames)
