"""`pipeline-bench serve`: what HTTP costs, what a second turn saves, and a soak.

It starts a real `pipeline-run --serve`. Its client is plain, to add little work of its own, and its
prompts are made up, so that none has been seen before unless it is meant to have been.
"""

import contextlib
import json
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from multiprocessing.connection import wait
from random import Random
from statistics import median
from typing import Any, NamedTuple

import psutil

from pipeline.engine.api.engine import Engine
from pipeline.engine.api.provenance import Provenance, provenance
from pipeline.errors import InputError, PipelineError
from pipeline.options import flag, shown_size
from pipeline.params import ContextParams

from .output import Progress, Report
from .params import ServeParams
from .process import Child
from .ratios import Ratio, compare, in_turn

Messages = list[dict[str, str]]

_WHO = ("The baker", "A sailor", "My aunt", "The mayor", "An old teacher", "Our neighbour")
_DID = ("found", "painted", "sold", "repaired", "lost", "described", "borrowed", "buried")
_WHAT = ("a red boat", "the clock", "two maps", "a violin", "the lantern", "some letters")
_WHERE = ("by the river", "in the attic", "at the market", "near the mill", "after the storm")
_ASKS = ("What happened next?", "Tell it as a poem.", "Sum this up.", "Why would that be?")
_PATIENCE_S = 900  # for any one read
_TURN_TOKENS = 32
_CONVERSATIONS = 32
_LENGTHS = (4, 12, 24, 48)
_NOVEL = 0.25  # of the requests are sampled from new prompts, so that the cache has to evict
_SAMPLES = 120
_FAULTS_KEPT = 20
_SAMPLES_SHOWN = 10
_PLAIN = {"prefix_cache": "off", "draft": "none"}  # what a solo run is
_SOAK_CACHE = "64MiB"  # which fills soon; until it has, memory is meant to grow
_ROOM = 200  # in the context, beyond a part's longest prompt or reply


def _story(random: Random, sentences: int) -> str:
    parts = _WHO, _DID, _WHAT, _WHERE
    return " ".join(" ".join(map(random.choice, parts)) + "." for _ in range(sentences))


def _question(random: Random, sentences: int) -> Messages:
    return [{"role": "user", "content": f"{_story(random, sentences)} {random.choice(_ASKS)}"}]


def _conversations(random: Random, count: int) -> list[Messages]:
    """Short and long ones. Some share their start, and some go on from an earlier one."""
    shared = _story(random, 8)
    found: list[Messages] = []
    for index in range(count):
        messages = _question(random, random.choice((1, 1, 2, 6)))
        if index % 4 == 1:
            messages[0]["content"] = f"{shared} {messages[0]['content']}"
        elif index % 4 == 2:
            reply = {"role": "assistant", "content": _story(random, 2)}
            messages = [*found[-1], reply, *messages]
        found.append(messages)
    return found


@dataclass
class Answer:
    """A reply of the server, or as much of it as the client waited for."""

    text: str = ""  # its thinking too
    finish_reason: str | None = None  # None if the client left first
    usage: dict[str, Any] = field(default_factory=dict)
    first_text_s: float = 0.0  # of a stream


class Quit(NamedTuple):
    """When a client gives up: after this many chunks of a stream, or else after these seconds."""

    chunks: int
    seconds: float
    hangs_up: bool  # rather than call /v1/cancel, and read on


class Client:
    """The server's chat API. Each call has its own connection, so threads may share a client."""

    def __init__(self, port: int) -> None:
        self.port = port

    def chat(self, body: dict[str, Any], quit: Quit | None = None) -> Answer:
        """To quit by /v1/cancel, the body needs a request_id."""
        began = time.perf_counter()
        if body.get("stream"):
            body = body | {"stream_options": {"include_usage": True}}
        with self._sent("/v1/chat/completions", body) as connection:
            if quit and not body.get("stream") and not wait([connection.sock], quit.seconds):
                if quit.hangs_up:
                    return Answer()
                self._cancel(body)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise PipelineError(f"status {response.status}: {response.read()[:300]!r}")
                if body.get("stream"):
                    return self._read_stream(response, body, quit, began)
                reply = json.load(response)
        (choice,) = reply["choices"]
        return Answer(_text(choice["message"]), choice["finish_reason"], reply["usage"])

    def _read_stream(
        self, response: HTTPResponse, body: dict[str, Any], quit: Quit | None, began: float
    ) -> Answer:
        answer = Answer()
        for count, chunk in enumerate(_chunks(response)):
            answer.usage = chunk.get("usage") or answer.usage
            for choice in chunk["choices"]:
                answer.text += _text(choice["delta"])
                answer.finish_reason = choice["finish_reason"]
            if not answer.first_text_s and (answer.text or answer.finish_reason):
                answer.first_text_s = time.perf_counter() - began
            if quit and count == quit.chunks:
                if quit.hangs_up:
                    return answer
                self._cancel(body)
        if not answer.finish_reason:
            raise PipelineError("a stream ended without a finish_reason")
        return answer

    def _cancel(self, body: dict[str, Any]) -> None:
        with self._sent("/v1/cancel", {"id": body["request_id"]}) as connection:
            response = connection.getresponse()
            response.read()
        if response.status not in (200, 404):  # it may have just ended
            raise PipelineError(f"/v1/cancel gave status {response.status}")

    @contextlib.contextmanager
    def _sent(self, path: str, body: object) -> Iterator[HTTPConnection]:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, _PATIENCE_S)) as connection:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
            yield connection


def _text(part: dict[str, Any]) -> str:
    return str((part.get("reasoning_content") or "") + (part.get("content") or ""))


def _chunks(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line[6:])
            if "error" in chunk:
                raise PipelineError(f"a stream failed: {chunk['error']['message']}")
            yield chunk
    raise PipelineError("a stream was cut off")


class Server(NamedTuple):
    """A running server: its client, its processes and its log."""

    client: Client
    ranks: list[psutil.Process]
    log: list[str]  # which goes on growing


@contextlib.contextmanager
def _started(command: Sequence[str]) -> Iterator[Server]:
    """`command` is pipeline-run with its flags. It serves on loopback, until the block ends."""
    with Child([*command, "--serve", "0"], {"PIPELINE_API_KEY": ""}) as child:
        while not (ready := re.search(r"is ready at \S+:([0-9]+)/v1", "\n".join(child.lines))):
            if child.has_ended():
                raise child.failure("did not start")
            time.sleep(0.05)
        head = child.await_port(port := int(ready[1]), _PATIENCE_S)
        workers = [process for process in head.children() if "--rank" in process.cmdline()]
        workers.sort(key=lambda worker: int(worker.cmdline()[-1]))
        yield Server(Client(port), [head, *workers], child.lines)


@dataclass(frozen=True)
class Overhead:
    """The speed through HTTP against that through Python, for one number of streams."""

    streams: int
    http: list[float]  # tokens a second in all, from the requests to their ends
    python: list[float]
    ratio: Ratio


@dataclass(frozen=True)
class Turns:
    """The time to the first text in each chat's first turn, and in its second."""

    prompt_tokens: list[int]  # of each chat's first turn
    first_s: list[float]  # until the first text
    second_s: list[float]
    computed_tokens: list[int]  # of each second turn's prompt
    ratio: Ratio


def _measure_overhead(
    client: Client, ring: Engine, streams: int, params: ServeParams, progress: Progress
) -> Overhead:
    """Streamed chats against `Generation.result()`, which is the API at its fastest."""
    random, count = Random(params.seed), params.decode_tokens
    prompts = [_question(random, 1) for _ in range(streams)]
    body = {"stream": True, "temperature": 0, "max_tokens": count, "ignore_eos": True}

    def over_http() -> list[int]:
        answers = threads.map(client.chat, [body | {"messages": one} for one in prompts])
        return [answer.usage["completion_tokens"] for answer in answers]

    def in_python() -> list[int]:
        started = [ring.stream(one, temp=0, max_tokens=count, ignore_eos=True) for one in prompts]
        return [len(generation.result().tokens) for generation in started]

    def rate(run: Callable[[], list[int]]) -> float:
        began = time.perf_counter()
        if run() != [count] * streams:
            raise PipelineError(f"a reply had fewer than {count} tokens; is -c large enough?")
        return streams * count / (time.perf_counter() - began)

    http, python = list[float](), list[float]()
    sides = [(over_http, http), (in_python, python)]
    with ThreadPoolExecutor(streams) as threads:
        for run, _ in sides:  # from here on, both have the prompts in their caches
            rate(run)
        for index in range(params.runs):
            progress(f"overhead with {streams} at once: run {index + 1} of {params.runs}")
            for run, rates in in_turn(sides, index):
                rates.append(rate(run))
    return Overhead(streams, http, python, compare(http, python))


def _measure_turns(client: Client, ring: Engine, params: ServeParams, progress: Progress) -> Turns:
    """`ring` only counts tokens."""
    random = Random(params.seed)
    body = {"stream": True, "temperature": 0, "max_tokens": _TURN_TOKENS}
    client.chat(body | {"messages": _question(random, 1)})  # the server's own first request is slow
    firsts, seconds = [], []
    for index in range(params.chats):
        progress(f"turns: chat {index + 1} of {params.chats}")
        messages = _long_chat(random, ring, params.chat_tokens)
        firsts.append(client.chat(body | {"messages": messages}))
        messages += [{"role": "assistant", "content": firsts[-1].text}, *_question(random, 1)]
        seconds.append(client.chat(body | {"messages": messages}))
    first_s, second_s = ([one.first_text_s for one in turns] for turns in (firsts, seconds))
    usages = [one.usage for one in seconds]
    computed = [u["prompt_tokens"] - u["prompt_tokens_details"]["cached_tokens"] for u in usages]
    prompt_tokens = [one.usage["prompt_tokens"] for one in firsts]
    return Turns(prompt_tokens, first_s, second_s, computed, compare(first_s, second_s))


def _long_chat(random: Random, ring: Engine, tokens: int) -> Messages:
    """Longer than `tokens` by less than a sentence."""
    messages = _question(random, 1)
    while (missing := tokens - len(ring.tokenize(messages))) > 0:
        more = _story(random, max(missing // 60, 1))  # no sentence has more tokens than that
        messages[0]["content"] = f"{more} {messages[0]['content']}"
    return messages


class Solo(NamedTuple):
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


def _run_solos(client: Client, params: ServeParams) -> list[Solo]:
    """The greedy requests, each with what it gets when it runs alone."""
    random = Random(params.seed)
    bodies = [
        {"messages": messages, "temperature": 0, "max_tokens": random.choice(_LENGTHS)}
        for messages in _conversations(random, _CONVERSATIONS)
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
        "messages": _question(random, random.choice((2, 4, 8))),
        "max_tokens": random.choice(_LENGTHS),
        "seed": random.getrandbits(32),
        "logprobs": random.random() < 0.5,
    }


def _private_bytes(rank: psutil.Process) -> int:
    """Without pages of files, where the system says: it may drop them, and so hide a leak."""
    memory = rank.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _run_soak(server: Server, solos: list[Solo], params: ServeParams, progress: Progress) -> Soak:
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
        if not re.search(r": (GET|POST) \S+ [24]\d\d in ", line):  # the clients judge those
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


@dataclass(frozen=True)
class ServeReport(Report):
    """The report of `pipeline-bench serve`. A part that was not asked for is empty."""

    overhead: list[Overhead]
    turns: Turns | None
    soak: Soak | None
    provenance: Provenance

    def failure(self) -> str:
        return "the soak failed" if self.soak and not self.soak.passed else ""

    def parts(self) -> Iterator[str]:
        for one in self.overhead:
            yield (
                f"{one.streams} at once: {median(one.http):.1f} tokens/s over HTTP and "
                f"{median(one.python):.1f} in Python: {one.ratio.shown(3)}"
            )
        if turns := self.turns:
            yield (
                f"First text: {median(turns.first_s):.3f} s for {median(turns.prompt_tokens):.0f} "
                f"tokens, then {median(turns.second_s):.3f} s for the next turn, which computed "
                f"{median(turns.computed_tokens):.0f}: {turns.ratio.shown(1)} sooner"
            )
        if self.soak:
            yield from self.soak.lines()


def measure_server(
    program: Sequence[str], options: Mapping[str, Any], params: ServeParams, progress: Progress
) -> ServeReport:
    """`program` starts pipeline-run, and `options` are the ring's, as the flags gave them."""

    def command(options: Mapping[str, Any], places: int) -> list[str]:
        given = {flag(name): value for name, value in options.items() if value is not False}
        flags = [name if value is True else f"{name}={value}" for name, value in given.items()]
        return [*program, *flags, f"--max-queue={places}"]

    overhead, turns, soak, made = [], None, None, None
    cached = {"prefix_cache": "on", **options}
    ring = Engine(ContextParams.of(**cached))  # started for `overhead`, or else last
    context, needs = ring.context, {"overhead": params.decode_tokens, "turns": params.chat_tokens}
    for part in params.parts:
        if (need := needs.get(part, 0) + _ROOM) > context:
            raise InputError(f"{part} needs a context of {need} tokens, and has {context} (-c)")
    if {"overhead", "turns"} & set(params.parts):
        with _started(command(cached, max(params.streams))) as server:
            if "overhead" in params.parts:
                with ring:
                    for n in params.streams:
                        overhead.append(_measure_overhead(server.client, ring, n, params, progress))
                    made = provenance(ring, params.seed)
            if "turns" in params.parts:
                turns = _measure_turns(server.client, ring, params, progress)
    if "soak" in params.parts:
        progress("soak: the solo runs")
        with _started(command({**options, **_PLAIN}, 1)) as server:
            solos = _run_solos(server.client, params)
        # A client that hangs up asks again at once, and its old place takes a moment to clear.
        places = 4 * params.clients
        with _started(command({"prefix_cache": _SOAK_CACHE, **options}, places)) as server:
            soak = _run_soak(server, solos, params, progress)
    if not made:
        with ring:
            made = provenance(ring, params.seed)
    return ServeReport(overhead, turns, soak, made)
