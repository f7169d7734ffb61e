"""Conversations whose state is on its way to a file, or from one. For the computing thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ...batch import Batch
from ...errors import RingError
from ..history import Flavour, History, Ledger
from .budget import Holding
from .store import Store
from .tenant import TAIL


class ChangedError(RingError):
    """The ranks do not hold the state: it was evicted, or the ring or its codecs have changed."""


@dataclass(eq=False)
class Move:
    """Once it is `ready`, the ranks may be asked for `sequence`, or be given it."""

    history: History
    holding: Holding
    sequence: int
    committed: int
    ready: Future[None] = field(default_factory=Future)
    batch: int | None = None  # that has to come back first
    is_void: bool = False  # the ring or its codecs have changed

    def check(self) -> None:
        if self.is_void:
            raise ChangedError


class Moves:
    """`freed` is called when memory has come free."""

    def __init__(self, ledger: Ledger, store: Store, freed: Callable[[], None]) -> None:
        self._ledger, self._store, self._freed = ledger, store, freed
        self._waiting: deque[Move] = deque()  # for memory
        self._open: list[Move] = []

    @property
    def pending(self) -> bool:
        return any(move.batch is None for move in self._open)

    def uses(self, history: History | None) -> bool:
        return any(move.history is history for move in self._open)

    def begin_saving(self, history: History) -> Move:
        """Hold an idle conversation still. The fork cuts off any drafts, and takes no memory."""
        holding = self._store.holding_of(history)
        if not holding or history.sequence is None or not history.cached:
            raise ChangedError
        self._store.wake(history)
        self._store.take(holding)
        sequence = self._ledger.fork(history.sequence, len(history.cached))
        self._open.append(move := Move(history, holding, sequence, history.committed))
        return move

    def begin_loading(self, holding: Holding, committed: int) -> Move:
        self._waiting.append(
            move := Move(History(), holding, self._ledger.new_sequence(), committed)
        )
        self._freed()
        return move

    def adopt(self, move: Move, tokens: list[int], flavour: Flavour) -> History:
        """Make a conversation of what has been loaded. It rests when the move ends."""
        history = move.history
        history.sequence, history.committed = move.sequence, move.committed
        history.cached, history.flavour = list(tokens), flavour
        return history

    def share(self, move: Move, tokens: list[int], flavour: Flavour) -> int:
        """End a load, and make a kept prefix of it. Returns how many of `tokens` are now kept."""
        length, holding = len(tokens), move.holding
        if length > self._ledger.forgets_after:
            length = max(length - TAIL, move.committed)
        self._open.remove(move)
        self._store.give_back(holding)
        if length:
            self._store.keep(
                tokens[:length], flavour, move.sequence, holding.pages, holding.own[-1]
            )
        self._ledger.release(move.sequence)
        self._freed()
        return self._store.find(tokens, flavour).position

    def end(self, move: Move) -> None:
        if move in self._waiting:
            self._waiting.remove(move)
        elif move in self._open:
            self._open.remove(move)
            self._store.give_back(move.holding)
            if move.sequence != move.history.sequence:
                self._ledger.release(move.sequence)
            if move.is_void:
                self._ledger.forget(move.history)
            elif move.history.sequence is not None:
                self._store.rest(move.history, move.holding)
        self._freed()

    def admit(self) -> bool:
        """Whether every load has its memory. They go ahead of the requests that wait."""
        while self._waiting and self._store.can_take(self._waiting[0].holding):
            self._open.append(move := self._waiting.popleft())
            self._store.take(move.holding)
        return not self._waiting

    def sent(self, batch: Batch) -> None:
        for move in self._open:
            move.batch = batch.id if move.batch is None else move.batch

    def returned(self, batch: Batch) -> None:
        for move in self._open:
            if move.batch == batch.id:
                move.ready.set_result(None)

    def outdate(self) -> None:
        for move in (*self._waiting, *self._open):
            move.is_void = True

    def lose(self) -> None:
        """The ranks hold nothing any more."""
        self.outdate()
        for move in (*self._waiting, *self._open):
            if not move.ready.done():
                move.ready.set_exception(ChangedError())
        self._waiting, self._open = deque(), []
