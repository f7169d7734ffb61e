"""The queue in which requests wait for a swap of models, with no ring behind it."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from pipeline.server.swap_queue import SwapQueue


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


class FakeServer:
    def __init__(self):
        self.queue, self.swaps, self.inside = SwapQueue(), [], []
        self.queue.hold("a")
        self.swapper = asyncio.create_task(self._swap())

    async def _swap(self):
        while True:
            wanted = await self.queue.next_swap()
            assert not self.inside
            self.swaps.append(wanted)
            await asyncio.sleep(0)
            self.queue.hold(wanted)

    def ask(self, wants):
        """It stays inside until it is cancelled."""

        async def request():
            before = len(self.swaps)
            await self.queue.enter(wants)
            self.inside.append(task)
            try:
                assert wants in (None, self.queue.held)
                assert len(self.swaps) - before <= 3  # a turn of each model, at most
                await asyncio.Future()
            finally:
                self.inside.remove(task)
                self.queue.leave()

        task = asyncio.create_task(request())
        return task


async def test_newcomers_wait_behind_a_swap_and_go_in_together_after_it():
    server = FakeServer()
    first, other, late, other_too = map(server.ask, "abab")
    await settle()
    assert (server.inside, server.swaps) == ([first], [])
    first.cancel()
    await settle()
    assert (server.inside, server.swaps) == ([other, other_too], ["b"])
    other.cancel(), other_too.cancel()
    await settle()
    assert (server.inside, server.swaps) == ([late], ["b", "a"])


async def test_a_swap_that_nobody_waits_for_any_more_is_not_made():
    server = FakeServer()
    first, other, late = map(server.ask, "aba")
    await settle()
    other.cancel()
    await settle()
    assert (server.inside, server.swaps) == ([first, late], [])


@given(st.lists(st.sampled_from(["a", "b", "c", None, "tick"]) | st.integers(0, 9), max_size=60))
def test_whatever_comes_and_goes_each_gets_its_model_soon_and_nothing_leaks(script):
    async def play():
        server, tasks = FakeServer(), []
        for step in script:
            if step == "tick":
                await asyncio.sleep(0)
            elif not isinstance(step, int):
                tasks.append(server.ask(step))
            elif live := [task for task in tasks if not task.done()]:
                live[step % len(live)].cancel()
        for _ in range(6):
            await settle()
            for task in server.inside:
                task.cancel()
        await settle()
        assert all(task.cancelled() for task in tasks)
        assert (server.queue.inside, server.queue.waiting, server.swapper.done()) == (0, 0, False)

    asyncio.run(play())
