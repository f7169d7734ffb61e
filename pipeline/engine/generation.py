"""A request under way, as its caller sees it from any thread or event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator

from .loop import Engine
from .tasks import Completion, Generating


class Generation:
    """Iterate it, with `for` or `async for`, to get the text as it comes.

    Leaving the loop early, or an interrupt or cancellation while waiting, ends the request.
    """

    def __init__(
        self,
        engine: Engine,
        make_task: Callable[[Callable[[str], None]], Generating],
        owner: object,
    ) -> None:
        self._engine = engine
        self._owner = owner  # which would close itself, and end this, if nothing referred to it
        self._pieces: list[str] = []
        self._wakers: list[Callable[[], object]] = []  # one for each reader
        self._task = make_task(self._add)
        self._outcome = self._task.outcome
        self._outcome.add_done_callback(lambda _: self._wake())
        engine.submit(self._task)

    def done(self) -> bool:
        return self._outcome.done()

    def cancel(self) -> None:
        """Stop soon. The result is what there is by then, with the reason "cancelled"."""
        if not self.done():
            self._engine.cancel(self._task)

    def result(self) -> Completion:
        try:
            return self._outcome.result()
        finally:
            self.cancel()

    async def aresult(self) -> Completion:
        try:
            return await asyncio.wrap_future(self._outcome)
        finally:
            self.cancel()

    def __iter__(self) -> Iterator[str]:
        news = threading.Event()
        with self._reading(news.set) as pieces:
            for piece in pieces:
                if piece is None:
                    news.wait()
                    news.clear()
                else:
                    yield piece

    async def __aiter__(self) -> AsyncIterator[str]:
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        with self._reading(lambda: loop.call_soon_threadsafe(news.set)) as pieces:
            for piece in pieces:
                if piece is None:
                    await news.wait()
                    news.clear()
                else:
                    yield piece

    @contextlib.contextmanager
    def _reading(self, wake: Callable[[], object]) -> Iterator[Iterator[str | None]]:
        self._wakers.append(wake)
        try:
            yield self._read()
        finally:
            self._wakers.remove(wake)
            self.cancel()

    def _read(self) -> Iterator[str | None]:
        """Each piece, and None whenever the reader has to wait for the next."""
        read = 0
        while not self.done() or read < len(self._pieces):
            if read < len(self._pieces):
                yield self._pieces[read]
                read += 1
            else:
                yield None
        self._outcome.result()

    def _add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._wake()

    def _wake(self) -> None:
        for wake in list(self._wakers):
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                wake()
