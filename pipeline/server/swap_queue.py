"""Whose turn it is, when requests want different models and the ring holds one at a time."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Waiter:
    wants: Hashable | None
    admitted: asyncio.Future[None] = field(default_factory=asyncio.Future)


class SwapQueue:
    """Admits requests for the loaded model, and makes those for another wait for a swap.

    It belongs to the event loop. Requests enter and leave, and one task makes the swaps.
    Nobody starves: a request passes nobody who waits, except that a swap admits all who were
    waiting for its model. So each waits for at most one turn of every other model.
    """

    def __init__(self) -> None:
        self.held: Hashable | None = None  # None while there is no model to use
        self.inside = 0
        self._waiting: list[_Waiter] = []
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, wants: Hashable | None) -> None:
        """Wait for a model, or with None for any. Unless this raises, `leave` must follow."""
        self._waiting.append(waiter := _Waiter(wants))
        self._advance()
        try:
            await asyncio.shield(waiter.admitted)
        except asyncio.CancelledError:
            if not waiter.admitted.done():
                self._waiting.remove(waiter)
                self._advance()
            elif not waiter.admitted.exception():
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
        return self._waiting[0].wants

    def hold(self, model: Hashable | None) -> None:
        self.held = model
        for waiter in list(self._waiting):
            if self._may_enter(waiter):
                self._admit(waiter)

    def refuse(self, models: tuple[Hashable | None, ...] | None, error: Exception) -> None:
        """Fail those who wait for these models, or with None all who wait."""
        for waiter in list(self._waiting):
            if models is None or waiter.wants in models:
                self._waiting.remove(waiter)
                waiter.admitted.set_exception(error)
        self._advance()

    def _advance(self) -> None:
        while self._waiting and self._may_enter(self._waiting[0]):
            self._admit(self._waiting[0])
        self._changed.set()

    def _may_enter(self, waiter: _Waiter) -> bool:
        return self.held is not None and waiter.wants in (None, self.held)

    def _admit(self, waiter: _Waiter) -> None:
        self._waiting.remove(waiter)
        self.inside += 1
        waiter.admitted.set_result(None)
