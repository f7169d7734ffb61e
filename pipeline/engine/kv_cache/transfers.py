"""Transfers of state: a pinned prefix on its way to a session's file, or made from one."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from pipeline.batch import Batch
from pipeline.errors import RingError

from .budget import Reservation
from .prefix_cache import PrefixCache, SequenceTable
from .radix_tree import Prefix


class StateLostError(RingError):
    """The ranks do not hold the state: it was evicted, or the ring or its codecs have changed."""


@dataclass(eq=False)
class StateTransfer:
    """One save or load. Once it is `ready`, the ranks may be asked for `sequence`, or given it."""

    sequence: int
    reservation: Reservation
    ready: Future[None] = field(default_factory=Future)
    batch: int | None = None  # the id of the batch that has to come back first
    is_void: bool = False  # the ring or its codecs have changed

    def check(self) -> None:
        if self.is_void:
            raise StateLostError


class StateTransfers:
    """Reserves memory for the transfers of one ring. It belongs to the compute thread.

    `on_change` is called when it is worth trying again to admit whatever waits for memory.
    """

    def __init__(
        self, table: SequenceTable, cache: PrefixCache, on_change: Callable[[], None]
    ) -> None:
        self._table, self._cache, self._on_change = table, cache, on_change
        self._waiting: deque[StateTransfer] = deque()  # for memory
        self._open: list[StateTransfer] = []

    @property
    def pending(self) -> bool:
        return any(transfer.batch is None for transfer in self._open)

    def begin_saving(self, prefix: Prefix) -> StateTransfer:
        """The fork cuts off any drafts, and shares the prefix's memory even if that is evicted."""
        sequence = self._table.fork(prefix.sequence, prefix.length)
        self._open.append(transfer := StateTransfer(sequence, prefix.reservation))
        self._cache.reserve(prefix.reservation, prefix.pin)
        return transfer

    def begin_loading(self, reservation: Reservation) -> StateTransfer:
        self._waiting.append(transfer := StateTransfer(self._table.new_sequence(), reservation))
        self._on_change()
        return transfer

    def fork(self, transfer: StateTransfer, length: int) -> int:
        """A sequence with the loaded state, which outlasts the transfer."""
        transfer.check()
        return self._table.fork(transfer.sequence, length)

    def end(self, transfer: StateTransfer) -> None:
        if transfer in self._waiting:
            self._waiting.remove(transfer)
        elif transfer in self._open:
            self._open.remove(transfer)
            self._cache.free(transfer.reservation)
            self._table.release(transfer.sequence)
        self._on_change()

    def admit(self) -> bool:
        """Whether every load has its memory. Loads go ahead of the requests that wait."""
        while self._waiting and self._cache.can_reserve(self._waiting[0].reservation):
            self._open.append(transfer := self._waiting.popleft())
            self._cache.reserve(transfer.reservation)
        return not self._waiting

    def sent(self, batch: Batch) -> None:
        for transfer in self._open:
            if transfer.batch is None:
                transfer.batch = batch.id

    def returned(self, batch: Batch) -> None:
        for transfer in self._open:
            if transfer.batch == batch.id:
                transfer.ready.set_result(None)

    def invalidate(self) -> None:
        for transfer in (*self._waiting, *self._open):
            transfer.is_void = True

    def fail(self) -> None:
        """The ranks hold nothing any more."""
        self.invalidate()
        for transfer in (*self._waiting, *self._open):
            if not transfer.ready.done():
                transfer.ready.set_exception(StateLostError())
