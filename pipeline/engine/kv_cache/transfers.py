"""Conversations whose state is on its way to a file, or from one. For the computing thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from pipeline.batch import Batch
from pipeline.errors import RingError

from .budget import Reservation
from .prefix_cache import PrefixCache
from .request_state import TAIL
from .sequences import CacheSalt, History, SequenceTable


class ChangedError(RingError):
    """The ranks do not hold the state: it was evicted, or the ring or its codecs have changed."""


@dataclass(eq=False)
class StateTransfer:
    """Once it is `ready`, the ranks may be asked for `sequence`, or be given it."""

    history: History
    reservation: Reservation
    sequence: int
    committed: int
    ready: Future[None] = field(default_factory=Future)
    batch: int | None = None  # that has to come back first
    is_void: bool = False  # the ring or its codecs have changed

    def check(self) -> None:
        if self.is_void:
            raise ChangedError


class StateTransfers:
    """`freed` is called when memory has come free."""

    def __init__(self, table: SequenceTable, cache: PrefixCache, freed: Callable[[], None]) -> None:
        self._table, self._store, self._freed = table, cache, freed
        self._waiting: deque[StateTransfer] = deque()  # for memory
        self._open: list[StateTransfer] = []

    @property
    def pending(self) -> bool:
        return any(transfer.batch is None for transfer in self._open)

    def uses(self, history: History | None) -> bool:
        return any(transfer.history is history for transfer in self._open)

    def begin_saving(self, history: History) -> StateTransfer:
        """Hold an idle conversation still. The fork cuts off any drafts, and takes no memory."""
        reservation = self._store.reservation_of(history)
        if not reservation or history.sequence is None or not history.cached:
            raise ChangedError
        self._store.wake(history)
        self._store.take(reservation)
        sequence = self._table.fork(history.sequence, len(history.cached))
        self._open.append(
            transfer := StateTransfer(history, reservation, sequence, history.committed)
        )
        return transfer

    def begin_loading(self, reservation: Reservation, committed: int) -> StateTransfer:
        self._waiting.append(
            transfer := StateTransfer(History(), reservation, self._table.new_sequence(), committed)
        )
        self._freed()
        return transfer

    def adopt(self, transfer: StateTransfer, tokens: list[int], salt: CacheSalt) -> History:
        """Make a conversation of what has been loaded. It rests when the move ends."""
        history = transfer.history
        history.sequence, history.committed = transfer.sequence, transfer.committed
        history.cached, history.salt = list(tokens), salt
        return history

    def share(self, transfer: StateTransfer, tokens: list[int], salt: CacheSalt) -> int:
        """End a load, and make a kept prefix of it. Returns how many of `tokens` are now kept."""
        length, reservation = len(tokens), transfer.reservation
        if length > self._table.forgets_after:
            length = max(length - TAIL, transfer.committed)
        self._open.remove(transfer)
        self._store.give_back(reservation)
        if length:
            self._store.keep(
                tokens[:length], salt, transfer.sequence, reservation.pages, reservation.own[-1]
            )
        self._table.release(transfer.sequence)
        self._freed()
        return self._store.find(tokens, salt).position

    def end(self, transfer: StateTransfer) -> None:
        if transfer in self._waiting:
            self._waiting.remove(transfer)
        elif transfer in self._open:
            self._open.remove(transfer)
            self._store.give_back(transfer.reservation)
            if transfer.sequence != transfer.history.sequence:
                self._table.release(transfer.sequence)
            if transfer.is_void:
                self._table.forget(transfer.history)
            elif transfer.history.sequence is not None:
                self._store.rest(transfer.history, transfer.reservation)
        self._freed()

    def admit(self) -> bool:
        """Whether every load has its memory. They go ahead of the requests that wait."""
        while self._waiting and self._store.can_take(self._waiting[0].reservation):
            self._open.append(transfer := self._waiting.popleft())
            self._store.take(transfer.reservation)
        return not self._waiting

    def sent(self, batch: Batch) -> None:
        for transfer in self._open:
            transfer.batch = batch.id if transfer.batch is None else transfer.batch

    def returned(self, batch: Batch) -> None:
        for transfer in self._open:
            if transfer.batch == batch.id:
                transfer.ready.set_result(None)

    def outdate(self) -> None:
        for transfer in (*self._waiting, *self._open):
            transfer.is_void = True

    def lose(self) -> None:
        """The ranks hold nothing any more."""
        self.outdate()
        for transfer in (*self._waiting, *self._open):
            if not transfer.ready.done():
                transfer.ready.set_exception(ChangedError())
        self._waiting, self._open = deque(), []
