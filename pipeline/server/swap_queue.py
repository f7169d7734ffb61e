"""Whose turn it is, when requests want different models."""

import asyncio
from collections.abc import Hashable, Iterable
from itertools import takewhile


class SwapQueue:
    """Admits requests for the loaded model, and makes those for another wait for a swap.

    It belongs to the event loop. Requests enter and leave, and one task makes the swaps.
    Nobody starves: a request passes nobody who waits, except that a swap admits all who were
    waiting for its model. So each waits for at most one turn of every other model.
    """

    def __init__(self) -> None:
        self.held: Hashable | None = None  # None while there is no model to use
        self.inside = 0
        self._waiting: dict[asyncio.Future[None], Hashable | None] = {}  # what each wants
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, wants: Hashable | None) -> None:
        """Wait for a model, or with None for any. Unless this raises, `leave` must follow."""
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiting[waiter] = wants
        self._advance()
        try:
            await asyncio.shield(waiter)
        except asyncio.CancelledError:
            if not waiter.done():
                del self._waiting[waiter]
                self._advance()
            elif not waiter.exception():
                self.leave()
            raise

    def leave(self) -> None:
        self.inside -= 1
        self._changed.set()

    async def next_swap(self) -> Hashable | None:
        """What the longest waiter wants, once nobody is inside. `hold` must follow."""
        while self.inside or not self._waiting:
            self._changed.clear()
            await self._changed.wait()
        self.held = None
        return next(iter(self._waiting.values()))

    def hold(self, model: Hashable | None) -> None:
        self.held = model
        self._admit(filter(self._may_enter, self._waiting))

    def refuse(self, model: Hashable | None, error: Exception) -> None:
        """Fail those who wait for this model, or with None all who wait."""
        for waiter, wants in list(self._waiting.items()):
            if model in (None, wants):
                del self._waiting[waiter]
                waiter.set_exception(error)
        self._advance()

    def _advance(self) -> None:
        self._admit(takewhile(self._may_enter, self._waiting))
        self._changed.set()

    def _may_enter(self, waiter: asyncio.Future[None]) -> bool:
        return self.held is not None and self._waiting[waiter] in (None, self.held)

    def _admit(self, waiters: Iterable[asyncio.Future[None]]) -> None:
        for waiter in list(waiters):
            del self._waiting[waiter]
            self.inside += 1
            waiter.set_result(None)
