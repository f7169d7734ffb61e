"""One scenario on real processes: start a ring, land the faults, undo them, and judge."""

import asyncio
import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgpack
import psutil

from pipeline.cluster.protocol import Tag
from tests.faults.network import Network
from tests.faults.scenario import CHUNK, NEW_TOKENS, PROMPT_TOKENS, requests
from tests.processes import free_peers

_LOOK_EVERY_S = 0.02


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    missed: bool = False  # a fault did not land as meant, so the trial proves nothing
    repeats: int = 0  # of the trial, for that reason
    recoveries: int = 0
    resumed_s: float | None = None  # from the first detection to the next text


class Trial:
    """`expected` has the uninterrupted result of each request. `options` go to the head."""

    def __init__(
        self, scenario, nursery, model, expected, folder, deadline_s, cache=None, **options
    ):
        self._scenario, self._nursery, self._model = scenario, nursery, model
        self._expected, self._folder, self._cache = expected[: scenario.requests], folder, cache
        self._deadline_s, self._options = deadline_s, options
        self._ranks = ranks = scenario.workers + 1
        # An address of its own, so that no other socket takes a port while its rank is dead.
        host = f"127.{1 + os.getpid() % 250}.{scenario.seed % 256}.{1 + scenario.seed // 256 % 250}"
        addresses = free_peers(2 * ranks, host)
        self._public, self._private = addresses[:ranks], addresses[ranks:]
        self._pids, self._starts = {}, [0] * ranks
        self._pending, self._dead, self._stopped = list(scenario.faults), set(), set()
        self._furthest = -1  # position, in any batch so far
        self._landed_at = self._latest_at = None  # of the first fault, and of the last so far
        self._tasks, self._outcome = [], Outcome()
        self._journal, self._journal_read = [], 0

    def run(self):
        self._folder.mkdir(parents=True)
        asyncio.run(self._run())
        self._judge()
        return self._outcome

    async def _run(self):
        self._network = Network(self._public, self._private, self._pids, self._watch)
        try:
            async with asyncio.timeout(self._deadline_s):
                await asyncio.gather(*map(self._start_worker, range(1, self._ranks)))
                await self._network.open(0)
                self._start_head()
                while not self._events("answered", "failed"):
                    await asyncio.sleep(_LOOK_EVERY_S)
                    if self._scenario.heals_early and self._detections(self._latest_at):
                        self._heal()
                self._outcome.missed |= bool(self._pending)
                self._pending = []
                self._heal()
                await asyncio.gather(*self._tasks, *map(self._start_worker, list(self._dead)))
                await self._until(lambda: self._events("closed", "failed"))
        except TimeoutError:
            last = self._events("loaded", "answered", "whole")[-1:] or [{"event": "its start"}]
            self._problem(f"no end within {self._deadline_s:g} s, after {last[0]['event']}")
        finally:
            for rank, pid in self._pids.items():
                if rank and rank not in self._dead and _has_ended(pid):
                    self._problem(f"rank {rank} ended by itself")
                os.kill(pid, signal.SIGKILL)
            self._network.close()

    def _place(self, rank):
        return {"rank": rank, "peers": ",".join(self._public), "bind": self._private[rank]}

    def _start_head(self):
        options = self._place(0) | {"threads": 1, "chunk_size": CHUNK}
        options |= {} if self._scenario.planned else {"layer_split": [1] * self._ranks}
        options |= {"n_layer_window": 1} if self._scenario.laps else {}
        orders = {"model": str(self._model), "options": options | self._options}
        orders |= {"requests": requests(self._scenario.requests), "ranks": self._ranks}
        files = self._folder / "head.jsonl", self._folder / "head.log"
        self._pids[0] = self._nursery.start("tests.faults.client", [json.dumps(orders)], *files)

    async def _start_worker(self, rank):
        self._starts[rank] += 1
        log = self._folder / f"rank{rank}-start{self._starts[rank]}.log"
        flags = self._place(rank) | {"threads": 1}
        flags["cache_dir"] = self._cache or self._folder / f"cache{rank}"
        flags |= {"model": self._model} if self._scenario.own_model else {}
        words = [word for name, value in flags.items() for word in (f"--{name}", value)]
        log.touch()
        self._pids[rank] = self._nursery.start("cli.run", words, log, log)
        self._dead.discard(rank)
        await self._until(lambda: "waiting for the head" in log.read_text())
        await self._network.open(rank)

    async def _until(self, condition):
        while not condition():
            await asyncio.sleep(_LOOK_EVERY_S / 4)

    def _watch(self, rank, frames):
        tag, end = frames[0].decode(), 0
        if tag == Tag.BATCH:
            spans = msgpack.unpackb(frames[1])["spans"]
            end = max((start + tokens for _, start, tokens, _ in spans), default=0)
            self._furthest = max(self._furthest, end - 1)
        fault = self._pending[0] if self._pending else None
        if not fault or fault.rank != rank:
            return None
        if not (end > fault.at if isinstance(fault.at, int) else tag == fault.at):
            return None
        if fault.phase == "recovery" and not self._is_recovering(tag):
            return None
        return fault.delivered, self._land

    def _is_recovering(self, tag):
        """The first batch of a new ring, which replays, comes just after that is announced."""
        return (
            self._logged("recovered in") if tag == Tag.BATCH else self._detections(self._landed_at)
        )

    def _land(self):
        """Blocks the network until the faults have taken effect."""
        faults = [self._pending.pop(0)]
        if self._pending and self._pending[0].at is None:
            faults.append(self._pending.pop(0))
        if faults[0].phase == "decode":  # the head's reader may lag behind its ring
            _block_until(lambda: self._events("piece"))
        phases = self._phase_on_the_wire(), self._phase_for_the_user()
        self._latest_at = time.monotonic()
        self._landed_at = self._landed_at or self._latest_at
        for fault in faults:
            self._note(f"{fault}; on the wire {phases[0]}, for the user {phases[1]}")
            wrong = "done" in phases if fault.phase == "recovery" else {*phases} != {fault.phase}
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
        rank, pid = fault.rank, self._pids[fault.rank]
        if fault.kind == "partition":
            reach = {"all": range(self._ranks), "head": [0], "next": [(rank + 1) % self._ranks]}
            for other in reach[fault.reach]:
                self._network.cut(rank, other)
        elif fault.kind == "stop":
            os.kill(pid, signal.SIGSTOP)
            _block_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            self._stopped.add(pid)
        else:
            os.kill(pid, signal.SIGKILL)
            _block_until(lambda: _has_ended(pid))
            self._network.shut(rank)
            if fault.kind == "restart":
                self._tasks.append(asyncio.ensure_future(self._start_worker(rank)))
            else:
                self._dead.add(rank)

    def _heal(self):
        self._network.heal()
        while self._stopped:
            os.kill(self._stopped.pop(), signal.SIGCONT)

    def _events(self, *kinds):
        with suppress(FileNotFoundError), (self._folder / "head.jsonl").open("rb") as file:
            file.seek(self._journal_read)
            for line in file:
                if line.endswith(b"\n"):
                    self._journal.append(json.loads(line))
                    self._journal_read += len(line)
        return [event for event in self._journal if event["event"] in kinds]

    def _logged(self, text):
        return [event["at"] for event in self._events("log") if text in event["text"]]

    def _detections(self, since):
        """When the head said that it had lost a rank."""
        return [at for at in self._logged("; recovering") if since and at > since]

    def _note(self, text):
        with (self._folder / "faults.log").open("a") as file:
            print(f"{time.monotonic():.3f} {text}", file=file)

    def _problem(self, text):
        self._outcome.problems.append(text)

    def _judge(self):
        outcome, pieces = self._outcome, self._events("piece")
        for failure in self._events("failed"):
            self._problem(f"the head failed: {failure['text']}")
        for log in sorted(self._folder.glob("*.log")):
            if "Traceback" in log.read_text():
                self._problem(f"a traceback in {log.name}")
        for answered in self._events("answered"):
            outcome.recoveries = answered["recoveries"]
            if answered["results"] != self._expected:
                self._problem("the tokens or their log-probabilities differ")
            for number, expected in enumerate(self._expected):
                if "".join(p["text"] for p in pieces if p["request"] == number) != expected["text"]:
                    self._problem(f"the stream of request {number} differs")
            if self._landed_at and not outcome.recoveries:
                self._problem("the head counts no recovery")
        for whole in self._events("whole"):
            if whole["logprobs"] != self._expected[0]["logprobs"]:
                self._problem("the answer differs once the workers are back")
        detected, ready = self._detections(self._landed_at), self._logged("recovered in")
        if detected and ready:
            after = [piece["at"] - detected[0] for piece in pieces if piece["at"] > ready[0]]
            outcome.resumed_s = min(after, default=None)


def _has_ended(pid):
    """With all of its threads, and so with its sockets."""
    process = psutil.Process(pid)
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def _block_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "a fault did not take effect"
        time.sleep(0.001)
