"""A rank's part in the ring of activations: one link in from the rank before, one link out."""

from collections.abc import Callable

from ..batch import Batch
from ..comm.links import Caller, Changed, Event, Garbled, Received
from ..comm.wire import Message, field
from ..errors import RingError, WireError
from ..kernels.interface import Floats
from ..params import CommParams
from .port import Port
from .protocol import Tag, parse_batch, rank_name


class Hop:
    """`deliver` gets each batch that arrives, in order. A lost or damaged one raises RingError."""

    def __init__(
        self,
        port: Port,
        epoch: int,
        hidden: int,
        comm: CommParams,
        deliver: Callable[[Batch, Floats], None],
    ) -> None:
        params = port.params
        self.next_rank = (params.rank + 1) % params.ranks
        self.upstream: Caller | None = None
        self.bytes_sent = 0
        self._port = port
        self._epoch = epoch
        self._hidden = hidden
        self._comm = comm
        self._deliver = deliver
        self._next_id = 0
        self._line = port.board.dial(port.neighbourhood.dial[self.next_rank], one_way=True)
        self._opened = False

    def open(self) -> None:
        """Introduce this link to the next rank, which must know the epoch by now."""
        self._opened = True
        self._line.send(Tag.OPEN, {"epoch": self._epoch})

    def send(self, batch: Batch, x: Floats) -> None:
        """For the computing thread. The next batch can start while this one travels."""
        meta = {"epoch": self._epoch, **batch._asdict()}
        self.bytes_sent += self._line.send(Tag.BATCH, meta, {"x": x}, self._comm)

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
                try:
                    self._deliver(*self._unwrap(event))
                except WireError as error:
                    sender = rank_name(params, (params.rank - 1) % params.ranks)
                    raise RingError(f"{sender} sent a bad batch: {error}") from None
            case _:
                return False
        return True

    def _unwrap(self, event: Received | Garbled) -> tuple[Batch, Floats]:
        if isinstance(event, Garbled):
            raise event.error
        message = event.message
        batch, x = parse_batch(message.meta), message.tensors.get("x")
        if (field(message.meta, "epoch", int), batch.id) != (self._epoch, self._next_id):
            raise WireError(
                f"it is number {batch.id} or of another run, and {self._next_id} is due"
            )
        shape = (batch.tokens if self._port.params.rank else batch.wanted, self._hidden)
        if x is None or x.shape != shape:
            raise WireError(f"its activations do not have the shape {shape}")
        self._next_id += 1
        return batch, x

    def close(self) -> None:
        self._port.board.hang_up(self._line)
