"""The soak: many clients ask and cancel at random, while replies and memory are checked."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import median
from typing import Any

import psutil

from pipeline.bench.output import Progress
from pipeline.bench.params import ServeParams
from pipeline.options import shown_size

from .client import Answer, Client, Quit, Server
from .texts import conversations, question

_CONVERSATIONS = 32
_LENGTHS = (4, 12, 24, 48)
_NOVEL = 0.25  # of the requests are sampled from new prompts, so that the cache has to evict
_SAMPLES = 120
_FAULTS_KEPT = 20
_SAMPLES_SHOWN = 10


@dataclass(frozen=True)
class Solo:
    """A greedy request, and its answer from a server that has nothing else to do."""

    body: dict[str, Any]
    answer: Answer


@dataclass(frozen=True)
class Memory:
    """One rank's memory through the soak."""

    rank: int
    private_bytes: list[int]  # at Soak.times_s
    growth_bytes: int
    is_flat: bool


@dataclass(frozen=True)
class Soak:
    """The soak's counts and its verdict."""

    clients: int
    seconds: float
    counts: dict[str, int]  # of the requests, by what became of them
    tokens: int  # of the replies that reported their usage
    faults: list[str]  # the first few
    times_s: list[float]
    memory: list[Memory]
    passed: bool

    def lines(self) -> Iterator[str]:
        counts = ", ".join(f"{n} {what.replace('_', ' ')}" for what, n in self.counts.items())
        yield f"Soak: {self.clients} clients, {self.seconds:.0f} s, {self.tokens} tokens; {counts}"
        yield from (f"  fault: {fault[:600]!a}" for fault in self.faults)
        for rank in self.memory:
            step = max(len(rank.private_bytes) // _SAMPLES_SHOWN, 1)
            sizes = " ".join(f"{size / 2**20:.0f}" for size in rank.private_bytes[step - 1 :: step])
            verdict = "flat" if rank.is_flat else "NOT flat (over --max-growth)"
            grown = rank.growth_bytes / 2**20
            yield f"  rank {rank.rank}: {sizes} MiB; {grown:+.1f} MiB, {verdict}"
        yield "The soak passed." if self.passed else "The soak FAILED."


def run_solos(client: Client, params: ServeParams) -> list[Solo]:
    """The greedy requests, each with what it gets when it runs alone."""
    random = Random(params.seed)
    bodies = [
        {"messages": messages, "temperature": 0, "max_tokens": random.choice(_LENGTHS)}
        for messages in conversations(random, _CONVERSATIONS)
    ]
    return [Solo(body, client.chat(body | {"stream": True})) for body in bodies]


def growth(series: Sequence[int]) -> int:
    """From the middle third to the last, by their medians. In the first, the caches fill."""
    third = max(len(series) // 3, 1)
    return int(median(series[-third:]) - median(series[-2 * third : -third] or series))


def outcome(answer: Answer, solo: Answer | None, gave_up: bool) -> str:
    """What became of a request. "wrong" is a fault."""
    if answer.finish_reason in (None, "cancelled"):
        # A cancel may cut a character in two.
        fits = solo is None or solo.text.startswith(answer.text.rstrip("\ufffd"))
        return "wrong" if not (gave_up and fits) else answer.finish_reason or "hung_up"
    if solo is None:
        return "sampled"
    tokens = solo.usage["completion_tokens"]
    same = (answer.text, answer.finish_reason) == (solo.text, solo.finish_reason)
    return "equal" if same and answer.usage.get("completion_tokens", tokens) == tokens else "wrong"


class _Clients:
    """The soak's clients, a thread each, and the tally of what became of their requests."""

    def __init__(self, client: Client, solos: list[Solo], params: ServeParams) -> None:
        self._client, self._solos, self._params = client, solos, params
        self.counts: Counter[str] = Counter()
        self.tokens = 0
        self.faults: list[str] = []
        self.stop = threading.Event()
        self._lock = threading.Lock()
        self._usual_s = 1.0  # how long the last whole reply took, its wait included

    def run_client(self, number: int) -> None:
        random = Random(f"{self._params.seed} {number}")
        while not self.stop.is_set():
            try:
                self._ask(random)
            except Exception as error:
                self.note("error", fault=f"{type(error).__name__}: {error}")
                self.stop.wait(1)

    def note(self, what: str, tokens: int = 0, fault: str = "") -> None:
        with self._lock:
            self.counts[what] += 1
            self.tokens += tokens
            if fault and len(self.faults) < _FAULTS_KEPT:
                self.faults.append(fault)

    def _ask(self, random: Random) -> None:
        solo = None if random.random() < _NOVEL else random.choice(self._solos)
        body = solo.body if solo else _novel(random)
        body = body | {"stream": random.random() < 0.7, "request_id": f"{random.getrandbits(64):x}"}
        quit = None
        if random.random() < self._params.cancels:
            chunks = random.choice((0, random.randrange(body["max_tokens"])))  # 0 is in the queue
            quit = Quit(chunks, random.uniform(0, self._usual_s), random.random() < 0.5)
        began = time.monotonic()
        answer = self._client.chat(body, quit)
        if not quit:
            self._usual_s = time.monotonic() - began
        alone = solo.answer if solo else None
        what = outcome(answer, alone, bool(quit))
        fault = f"got {answer}, and alone {alone}" if what == "wrong" else ""
        self.note(what, answer.usage.get("completion_tokens", 0), fault)


def _novel(random: Random) -> dict[str, Any]:
    return {
        "messages": question(random, random.choice((2, 4, 8))),
        "max_tokens": random.choice(_LENGTHS),
        "seed": random.getrandbits(32),
        "logprobs": random.random() < 0.5,
    }


def _private_bytes(rank: psutil.Process) -> int:
    """Without pages of files, where the system says: it may drop them, and so hide a leak."""
    memory = rank.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def run_soak(server: Server, solos: list[Solo], params: ServeParams, progress: Progress) -> Soak:
    clients, logged = _Clients(server.client, solos, params), len(server.log)
    threads = [
        threading.Thread(target=clients.run_client, args=(number,), daemon=True)
        for number in range(params.clients)
    ]
    began = time.monotonic()
    times: list[float] = []
    series: list[list[int]] = [[] for _ in server.ranks]
    for thread in threads:
        thread.start()
    try:
        for index in range(1, _SAMPLES + 1):
            time.sleep(max(began + params.seconds * index / _SAMPLES - time.monotonic(), 0))
            now = list(map(_private_bytes, server.ranks))
            times.append(round(time.monotonic() - began, 2))
            for kept, size in zip(series, now, strict=True):
                kept.append(size)
            if index % (_SAMPLES // 10) == 0:
                shown = ", ".join(map(shown_size, now))
                progress(f"soak: {times[-1]:.0f} s, {clients.counts.total()} requests, {shown}")
    except psutil.Error:
        clients.note("error", fault="a rank's process ended")
    finally:
        clients.stop.set()
    for thread in threads:
        thread.join()
    for line in server.log[logged:]:  # a recovery, say, which no client would have noticed
        clients.note("error", fault=f"the server logged: {line}")
    if not clients.counts["equal"]:
        clients.faults.append("no greedy reply finished")
    memory = [
        Memory(rank, sizes, growth(sizes), growth(sizes) <= params.max_growth)
        for rank, sizes in enumerate(series)
        if sizes
    ]
    passed = not clients.faults and all(one.is_flat for one in memory)
    counts, seconds = dict(sorted(clients.counts.items())), time.monotonic() - began
    return Soak(
        params.clients, seconds, counts, clients.tokens, clients.faults, times, memory, passed
    )
