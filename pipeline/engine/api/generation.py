"""A request under way, as its caller sees it from any thread or event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from functools import partial

from pipeline.engine.core import EngineCore
from pipeline.engine.output.tasks import Completion, Generating, Step


class Generation:
    """A request under way. Iterate it, with `for` or `async for`, to get the text as it comes.

    Leaving the loop early, or an interrupt or cancellation while waiting, ends the request.
    """

    def __init__(
        self,
        core: EngineCore,
        make_task: Callable[[Callable[[Step], None]], Generating],
        owner: object,
    ) -> None:
        self._core = core
        self._owner = owner  # an Engine or Conversation, which closes once nothing refers to it
        self._steps: list[Step] = []
        self._wakers: list[Callable[[], object]] = []  # one for each reader
        # The task must not refer back to this, or a reply's tokens would wait for the collector.
        wakers = self._wakers
        self._task = make_task(partial(_add, self._steps, wakers))
        self._outcome = self._task.outcome
        self._outcome.add_done_callback(lambda _: _wake(wakers))
        core.submit(self._task)

    def done(self) -> bool:
        return self._outcome.done()

    @property
    def step_count(self) -> int:
        """How many steps there have been so far. Not public."""
        return len(self._steps)

    def cancel(self) -> None:
        """Stop soon. The result is what there is by then, with the reason "cancelled"."""
        if not self.done():
            self._core.cancel(self._task)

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
        with self._reading(news.set) as batches:
            for steps in batches:
                if not steps:
                    news.wait()
                    news.clear()
                yield from (step.text for step in steps if step.text)

    async def __aiter__(self) -> AsyncIterator[str]:
        async with contextlib.aclosing(self.steps()) as batches:
            async for steps in batches:
                for step in steps:
                    if step.text:
                        yield step.text

    async def steps(self, idle_s: float | None = None) -> AsyncGenerator[list[Step], None]:
        """All the steps that are new, each time; none after `idle_s` without any. Not public."""
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        waiting = False

        def wake() -> None:
            nonlocal waiting
            if waiting:  # a reader that is busy or slow costs the engine nothing
                waiting = False
                loop.call_soon_threadsafe(news.set)

        with self._reading(wake) as batches:
            while True:
                news.clear()
                waiting = True  # before the look, so that a step after it is not missed
                steps = next(batches, None)
                if steps is None:
                    return
                if not steps:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(idle_s):
                            await news.wait()
                        continue
                waiting = False
                yield steps

    @contextlib.contextmanager
    def _reading(self, wake: Callable[[], object]) -> Iterator[Iterator[list[Step]]]:
        self._wakers.append(wake)
        try:
            yield self._read()
        finally:
            self._wakers.remove(wake)
            self.cancel()

    def _read(self) -> Iterator[list[Step]]:
        """The new steps, and none whenever the reader has to wait for more."""
        read = 0
        while not self.done() or read < len(self._steps):
            steps = self._steps[read:]
            read += len(steps)
            yield steps
        self._outcome.result()


def _add(steps: list[Step], wakers: list[Callable[[], object]], step: Step) -> None:
    steps.append(step)
    _wake(wakers)


def _wake(wakers: list[Callable[[], object]]) -> None:
    for wake in list(wakers):
        with contextlib.suppress(RuntimeError):  # its event loop has closed
            wake()
