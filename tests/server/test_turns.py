"""Taking turns at the ring, with no ring."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from pipeline.server.swap_queue import SwapQueue


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


class Rig:
    def __init__(self):
        self.turns, self.swaps, self.inside = SwapQueue(), [], []
        self.turns.hold("a")
        self.swapper = asyncio.create_task(self._swap())

    async def _swap(self):
        while True:
            wanted = await self.turns.next_swap()
            assert not self.inside
            self.swaps.append(wanted)
            await asyncio.sleep(0)
            self.turns.hold(wanted)

    def ask(self, wants):
        """It stays inside until it is cancelled."""

        async def request():
            before = len(self.swaps)
            await self.turns.enter(wants)
            self.inside.append(task)
            try:
                assert wants in (None, self.turns.held)
                assert len(self.swaps) - before <= 3  # a turn of each model, at most
                await asyncio.Future()
            finally:
                self.inside.remove(task)
                self.turns.leave()

        task = asyncio.create_task(request())
        return task


async def test_newcomers_wait_behind_a_swap_and_go_in_together_after_it():
    rig = Rig()
    first, other, late, other_too = map(rig.ask, "abab")
    await settle()
    assert (rig.inside, rig.swaps) == ([first], [])
    first.cancel()
    await settle()
    assert (rig.inside, rig.swaps) == ([other, other_too], ["b"])
    other.cancel(), other_too.cancel()
    await settle()
    assert (rig.inside, rig.swaps) == ([late], ["b", "a"])


async def test_a_swap_that_nobody_waits_for_any_more_is_not_made():
    rig = Rig()
    first, other, late = map(rig.ask, "aba")
    await settle()
    other.cancel()
    await settle()
    assert (rig.inside, rig.swaps) == ([first, late], [])


@given(st.lists(st.sampled_from(["a", "b", "c", None, "tick"]) | st.integers(0, 9), max_size=60))
def test_whatever_comes_and_goes_each_gets_its_model_soon_and_nothing_leaks(script):
    async def play():
        rig, tasks = Rig(), []
        for step in script:
            if step == "tick":
                await asyncio.sleep(0)
            elif not isinstance(step, int):
                tasks.append(rig.ask(step))
            elif live := [task for task in tasks if not task.done()]:
                live[step % len(live)].cancel()
        for _ in range(6):
            await settle()
            for task in rig.inside:
                task.cancel()
        await settle()
        assert all(task.cancelled() for task in tasks)
        assert (rig.turns.inside, rig.turns.waiting, rig.swapper.done()) == (0, 0, False)

    asyncio.run(play())
