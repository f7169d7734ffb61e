"""One scenario on real processes: start a ring, land the faults, and undo them."""

import asyncio
import os
import signal
import time

import psutil

from pipeline.cluster.protocol import Tag
from tests.faults import tap
from tests.faults.journal import Journal
from tests.faults.network import Network
from tests.faults.ranks import has_ended
from tests.faults.scenario import NEW_TOKENS, PROMPT_TOKENS
from tests.faults.verdict import Outcome, judge

_LOOK_EVERY_S = 0.03


class Trial:
    def __init__(self, scenario, ranks, folder):
        self._scenario, self._ranks, self._folder = scenario, ranks, folder
        self._journal = Journal(ranks.journal)
        self._events = self._journal.events
        self._pending, self._dead, self._stopped = list(scenario.faults), set(), set()
        self._furthest = -1  # position, in any batch so far
        self._landed_at = self._latest_at = None  # of the first fault, and of the last so far
        self._tasks, self._outcome = [], Outcome()

    def run(self, expected, deadline_s):
        """`expected` has the uninterrupted result of each request."""
        asyncio.run(self._run(deadline_s))
        expected = expected[: self._scenario.requests]
        judge(self._outcome, self._scenario, self._journal, expected, self._landed_at)
        return self._outcome

    async def _run(self, deadline_s):
        ranks, problem = self._ranks, self._outcome.problems.append
        watch = None if ranks.tap else self._watch
        self._network = Network(ranks.public, ranks.private, ranks.pids, watch)
        listener = ranks.tap and await tap.listen(ranks.tap, self._watch)
        try:
            async with asyncio.timeout(deadline_s):
                await self._play()
        except TimeoutError:
            last = self._events("loaded", "answered", "settled")[-1:] or [{"event": "its start"}]
            problem(f"no end within {deadline_s:g} s, after {last[0]['event']}")
        finally:
            for rank, pid in ranks.pids.items():
                if rank and rank not in self._dead and has_ended(pid):
                    problem(f"rank {rank} ended by itself")
            ranks.end()
            self._network.close()
            if listener:
                listener.close()

    async def _play(self):
        if not self._ranks.is_local:
            await asyncio.gather(*map(self._start_worker, range(1, self._ranks.count)))
        await self._open(0)
        self._ranks.start_head()
        while not self._events("answered", "failed"):
            await asyncio.sleep(_LOOK_EVERY_S)
            if self._scenario.heals_early and self._journal.detections(self._latest_at):
                self._heal()
        self._outcome.missed |= bool(self._pending)
        self._pending = []
        self._heal()
        await asyncio.gather(*self._tasks, *map(self._start_worker, list(self._dead)))
        await self._until(lambda: self._events("closed", "failed"))
        if self._journal.logged("taking over from"):  # then the old head must not go on beside it
            await self._until(lambda: has_ended(self._ranks.pids[0]))

    async def _restart_head(self):
        await self._open(0)
        self._ranks.start_head(again=True)

    async def _start_worker(self, rank):
        log = self._ranks.start_worker(rank)
        self._dead.discard(rank)
        await self._until(lambda: "waiting for the head" in log.read_text())
        await self._open(rank)

    async def _open(self, rank):
        if self._ranks.has_relays:
            await self._network.open(rank)

    async def _until(self, condition):
        while not condition():
            await asyncio.sleep(_LOOK_EVERY_S)

    def _watch(self, rank, message):
        tag, end, has_drafts = message
        self._furthest = max(self._furthest, end - 1)
        self._outcome.drafted |= has_drafts
        fault = self._pending[0] if self._pending else None
        # Of a --local ring only the head is tapped, so the fault lands when the batch is back.
        if not fault or (fault.rank != rank and not self._ranks.is_local):
            return None
        if not (end > fault.at if isinstance(fault.at, int) else tag == fault.at):
            return None
        if fault.phase == "recovery" and not self._is_recovering(tag):
            return None
        if fault.phase == "swap" and not self._events("loaded"):  # the first preset
            return None
        return fault.delivered, self._land

    def _is_recovering(self, tag):
        """The first batch of a new ring, which replays, comes just after that is announced."""
        if tag == Tag.BATCH:
            return self._journal.logged("recovered in")
        return self._journal.detections(self._landed_at)

    def _land(self):
        """Blocks the network until the faults have taken effect."""
        faults = [self._pending.pop(0)]
        if self._pending and self._pending[0].at is None:
            faults.append(self._pending.pop(0))
        if faults[0].phase == "decode":  # the user may lag behind the ring
            self._block_until(lambda: self._events("piece"))
        phases = self._phase_on_the_wire(), self._phase_for_the_user()
        self._latest_at = time.monotonic()
        self._landed_at = self._landed_at or self._latest_at
        if self._scenario.replaces_weights:
            self._ranks.replace_weights()
        for fault in faults:
            self._note(f"{fault}; on the wire {phases[0]}, for the user {phases[1]}")
            meant = ("load", "prefill") if fault.phase == "swap" else (fault.phase,) * 2
            wrong = "done" in phases if fault.phase == "recovery" else phases != meant
            self._outcome.missed |= wrong
            self._apply(fault)

    def _phase_on_the_wire(self):
        if self._furthest < PROMPT_TOKENS:
            return "load" if self._furthest < 0 else "prefill"
        return "decode" if self._furthest < PROMPT_TOKENS + NEW_TOKENS else "done"

    def _phase_for_the_user(self):
        for event, phase in ("answered", "done"), ("piece", "decode"), ("loaded", "prefill"):
            if self._events(event):
                return phase
        return "load"

    def _apply(self, fault):
        rank, pid, count = fault.rank, self._ranks.pid(fault.rank), self._ranks.count
        if fault.kind == "partition":
            reach = {"all": range(count), "head": [0], "next": [(rank + 1) % count]}
            for other in reach[fault.reach]:
                self._network.cut(rank, other)
        elif fault.kind == "stop":
            os.kill(pid, signal.SIGSTOP)
            self._block_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            self._stopped.add(pid)
        else:
            os.kill(pid, signal.SIGKILL)
            self._block_until(lambda: has_ended(pid))
            self._network.shut(rank)
            if fault.kind == "restart":
                start = self._start_worker(rank) if rank else self._restart_head()
                self._tasks.append(asyncio.ensure_future(start))
            elif rank and not self._ranks.is_local:
                self._dead.add(rank)

    def _heal(self):
        self._network.heal()
        while self._stopped:
            os.kill(self._stopped.pop(), signal.SIGCONT)

    def _block_until(self, condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return self._outcome.problems.append("a fault did not take effect")
            time.sleep(0.002)
        return None

    def _note(self, text):
        with (self._folder / "faults.log").open("a") as file:
            print(f"{time.monotonic():.3f} {text}", file=file)
