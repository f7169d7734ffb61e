"""The scheduler, which chooses the tokens of each batch. It has no tensors and no sockets."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from pipeline.batch import Batch, Span
from pipeline.placement import CHUNK_TOKENS, Plan

from .kv_cache.manager import CacheConfig, CacheManager
from .request import Request

_CHUNK_COST = 4.5  # in tokens: what each chunk pays for reading and unpacking the weights
_DENSE_CHUNK = 128  # beyond which a dense model on a processor gains nothing
_TILES = 12  # tokens that make whole tiles on every instruction set
_SMALLEST = 2 * _TILES
# How long the chunks in flight may take: with a client perhaps to come, and with streams to serve.
_ALONE_S, _BESIDE_STREAMS_S = 0.5, 0.15

_STREAMS_SHARE = 0.36  # of the time, and so at least of the speed that they would have alone
_LONGEST_DEBT_S = 0.3  # which ends the prompts' turn early

_LEAST_TURN = 16  # tokens that a prompt counts as when it overtakes, since any batch has a cost


class RingShape(NamedTuple):
    """What the scheduler needs to know of a ring."""

    ranks: int  # a group counts as one
    laps: int = 1
    chunk_tokens: int = CHUNK_TOKENS  # the most that suits every rank's backend
    streams_weights: bool = False
    streams_experts: bool = False
    has_groups: bool = False

    @property
    def batches(self) -> int:
        """In flight at once: one for each rank to compute, and one for each link to carry."""
        return 2 * self.ranks - 1


class Work(NamedTuple):
    """A batch to send, and its tokens."""

    batch: Batch
    tokens: list[int]


class _Flight(NamedTuple):
    """A batch that is on its way round the ring."""

    batch: Batch
    requests: list[Request | None]  # for each span, unless nobody wants its rows any more
    follows: bool  # it is one run of drafts, behind another of the same request
    prompt: Request | None  # that has the largest chunk in it


class Scheduler:
    """Packs the running requests' decode rows and prompt chunks into batches, and tracks those.

    `sparsity` is the model's experts for each one that a token uses. A server keeps the chunks
    even of a lone prompt short, for the client that may come next. Otherwise they depend on no
    timing, so that a run repeats exactly on any backend.
    """

    def __init__(
        self,
        ranks: int,
        parallel: int,
        max_tokens_in_flight: int,
        chunk_size: int | None = None,
        cache: CacheConfig | None = None,
        sparsity: float = 1.0,
        *,
        is_server: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._is_server, self._clock = is_server, clock
        self._max_tokens_in_flight = max_tokens_in_flight
        self._fixed, self._sparsity = chunk_size, sparsity
        self._running: dict[Request, None] = {}  # in order of their turn
        self._in_flight: deque[_Flight] = deque()
        self._head_s: dict[int, float] = {}  # the head's longest lap of each batch in flight
        self._useless: list[list[int]] = []
        self.cache_manager = CacheManager(parallel, cache or CacheConfig())
        self._overtaken = 0  # tokens of other prompts, since the oldest had a chunk
        self._use_shape(RingShape(ranks))

    @property
    def running(self) -> Collection[Request]:
        return self._running.keys()

    @property
    def undisturbed_streams(self) -> int:
        """How many requests are decoding; 0 while a prompt is on the ring, or is due to go."""
        streams = sum(map(_is_stream, self._running))
        is_due = streams < len(self._running) and not self._time.prompts_pause
        return 0 if is_due or self._chunks_in_flight() else streams

    def adopt(self, plan: Plan) -> None:
        """Cut batches for this ring."""
        assignments = plan.assignments
        weights = any(one.weight_budget is not None for one in assignments)
        experts = any(one.expert_budget is not None for one in assignments)
        laps = len(assignments[0].windows)
        stages = len(plan.leaders)
        has_groups = stages < len(plan.members)
        self._use_shape(RingShape(stages, laps, plan.chunk_tokens, weights, experts, has_groups))

    def reset(self) -> None:
        """The ranks have lost their state, and every batch in flight."""
        for request in list(self._running):
            self._preempt(request)
        self._in_flight.clear()
        self._head_s.clear()
        self._useless.clear()
        self._count_time()
        self.cache_manager.reset()

    def add(self, request: Request) -> None:
        self.cache_manager.add(request)

    def remove(self, request: Request) -> None:
        """End a request, finished or not. Its rows that are still in flight will be dropped."""
        request.drop_drafts()
        self.rewind(request)
        self._running.pop(request, None)
        self._chunks.forget(request)
        self.cache_manager.remove(request)

    def rewind(self, request: Request) -> None:
        """Give up the request's runs in flight that it no longer counts as sent."""
        useless = []
        for batch, requests, follows, _ in self._in_flight:
            if follows and requests[0] is request and batch.spans[0].start >= request.sent:
                requests[0] = None
                useless.append(batch.id)
        if useless:
            self._useless.append(useless)

    def take_useless(self) -> list[list[int]]:
        """The ids of the batches that ranks may now skip, in groups that must be skipped whole."""
        useless, self._useless = self._useless, []
        return useless

    def runs(self, request: Request) -> list[tuple[int, Span]]:
        """The request's spans in flight, oldest first, each with its batch's id."""
        return [
            (batch.id, batch.spans[requests.index(request)])
            for batch, requests, *_ in self._in_flight
            if request in requests
        ]

    def next_work(self, drafts: Callable[[Request], int] = lambda request: 0) -> Work | None:
        """Decode rows first, then prompt chunks. None while the ring is full or nothing is due.

        `drafts` says how many of a request's draft tokens go with its decode row.
        """
        self._count_time()
        if sum(not flight.follows for flight in self._in_flight) >= self._ring.batches:
            return None
        for request in self.cache_manager.preempt():
            self._preempt(request)
        self._running |= dict.fromkeys(self.cache_manager.admit())
        chosen = self._choose()
        if not (chosen or self.cache_manager.pending) or not self._has_room(sum(chosen.values())):
            return None
        self._count_turn(chosen)
        for request in chosen:
            if request.decoding:
                chosen[request] += drafts(request)
                self._running[request] = self._running.pop(request)  # to the back of the queue
        return self._work(chosen, follows=False)

    def next_run(self, request: Request, tokens: int) -> Work | None:
        """A batch of the request's next draft tokens, behind its runs in flight."""
        return self._work({request: tokens}, follows=True) if self._has_room(tokens) else None

    def computed(self, batch: Batch, seconds: float) -> None:
        """The head has taken this long over its own layers."""
        self._head_s[batch.id] = max(seconds, self._head_s.get(batch.id, 0))

    def complete(self, batch: Batch) -> list[Request | None]:
        """The oldest batch is back. Returns each wanted row's request, or None if it is useless."""
        self._count_time()
        if not self._in_flight:
            raise ValueError(f"batch {batch.id} came back, but none was sent")
        sent, requests, follows, prompt = self._in_flight.popleft()
        if follows and requests == [None] and not batch.spans:  # a rank skipped it
            sent, requests = sent._replace(spans=(), drafted=0), []
        if sent.identity != batch.identity:
            raise ValueError(f"batch {batch.id} came back, but is not the one that was sent")
        self.cache_manager.transfers.returned(batch)
        slowest_s = max(self._head_s.pop(batch.id, 0), batch.slowest_us / 1e6)
        if prompt in self._running:
            self._chunks.record(prompt, batch.tokens, slowest_s)
        owners: list[Request | None] = []
        for request, span in zip(requests, batch.spans, strict=True):
            if request:
                request.returned = span.start + span.tokens
                if not request.solo:
                    request.peer_use |= batch.peer_use
            owners += [request if request in self._running else None] * span.wanted
        return owners

    def _use_shape(self, ring: RingShape) -> None:
        self._ring, self._time = ring, TimeShare(self._clock, ring.batches)
        self._chunks = ChunkSizer(ring, self._fixed, self._sparsity, self._max_tokens_in_flight)

    def _chunks_in_flight(self) -> int:
        return sum(flight.prompt is not None for flight in self._in_flight)

    def _count_time(self) -> None:
        self._time.advance(any(map(_is_stream, self._running)), self._chunks_in_flight() > 0)

    def _count_turn(self, chosen: dict[Request, int]) -> None:
        prompts = self._prompts()
        if not prompts or prompts[0] in chosen:
            self._overtaken = 0
        else:
            sizes = (chosen[one] for one in prompts if one in chosen)
            self._overtaken += sum(max(size, _LEAST_TURN) for size in sizes)

    def _prompts(self) -> list[Request]:
        """The requests with more of a prompt to send, the oldest first. Some wait for an image."""
        return [one for one in self._running if not one.decoding and one.sent < one.ready]

    def _has_room(self, tokens: int) -> bool:
        flying = sum(flight.batch.tokens for flight in self._in_flight)
        return not flying or flying + tokens <= self._max_tokens_in_flight

    def _work(self, chosen: dict[Request, int], follows: bool) -> Work:
        prompts = [request for request in chosen if not request.decoding]
        prompt = max(prompts, key=chosen.__getitem__, default=None)
        spans, tokens, solo, drafted = {}, [], [], 0
        for request, size in chosen.items():
            spans[request], own = request.send(size)
            tokens += own
            if request.unsent < 0:
                drafted += min(-request.unsent, size)
            if request.solo:
                solo.append(request.sequence)
        batch = self.cache_manager.batch(spans)._replace(drafted=drafted)
        self._in_flight.append(_Flight(batch, list(chosen), follows, prompt))
        if prompt:
            self._time.count_chunk()
        return Work(batch._replace(solo=tuple(solo)) if solo else batch, tokens)

    def _preempt(self, request: Request) -> None:
        """A request has lost its state, and its rows in flight.

        It starts again with all its tokens as the prompt, and wants logits from the first position
        that it has not had them for.
        """
        request.drop_drafts()
        lost = request.sent
        for batch, requests, *_ in reversed(self._in_flight):
            if request in requests:
                index = requests.index(request)
                lost, requests[index] = min(lost, batch.spans[index].start), None
        request.first_wanted = max(request.first_wanted, lost)
        del self._running[request]

    def _choose(self) -> dict[Request, int]:
        # Streams are dealt into as many batches as there are ranks, so that all have work, and
        # into no more, since each batch costs every rank a pass over its weights.
        decoding = [request for request in self._running if request.decoding]
        batches = sum(bool(one.batch.wanted) and not one.follows for one in self._in_flight)
        microbatches = 1 if self._ring.streams_weights else self._ring.ranks
        share = math.ceil(len(decoding) / microbatches) if batches < microbatches else 0
        chosen = dict.fromkeys([one for one in decoding if one.unsent > 0][:share], 1)
        return chosen | self._choose_chunks()

    def _choose_chunks(self) -> dict[Request, int]:
        """The length of each prompt's chunk in the next batch. Nothing else decides that.

        The oldest prompt and the shortest take turns, so that neither can hold the other up.
        """
        prompts, has_streams = self._prompts(), any(map(_is_stream, self._running))
        # A stream's token waits for every chunk in flight, so each rank then has only one.
        if not prompts or (has_streams and self._chunks_in_flight() >= self._ring.ranks):
            return {}
        room = self._chunks.usual(sum(len(one.tokens) - one.reused for one in prompts))
        shorter = [one for one in prompts if one.unsent < prompts[0].unsent]
        overtakes = bool(shorter) and self._overtaken < room
        queue = sorted(shorter, key=lambda one: one.unsent) if overtakes else prompts
        if has_streams or self._is_server:
            room = self._chunks.timely(queue[0], room, has_streams)
        if self._time.prompts_pause:  # but for those that only need this one batch
            queue = [one for one in queue if overtakes and one.unsent <= room]
        chosen = {}
        for request in queue:
            if room > 0:
                stop = min(request.sent + room, self.cache_manager.next_stop(request))
                if request.images:
                    stop = request.images.uncut(int(min(stop, request.ready)), request.sent)
                chosen[request] = stop - request.sent
                room -= chosen[request]
        return chosen


class ChunkSizer:
    """Says how many prompt tokens a batch of one ring has room for.

    Large chunks reuse each weight more. Small ones fill the ring sooner, and hold up for less time
    whatever has to follow them round.

    `fixed` is --chunk-size, and `sparsity` the model's experts for each one that is used.
    """

    def __init__(
        self, ring: RingShape, fixed: int | None, sparsity: float, max_tokens_in_flight: int
    ) -> None:
        self._ring, self._fixed = ring, fixed
        # An expert sees only its share of a chunk, and a backend that asks for larger chunks pays
        # more for each. The best size goes with the root of that cost.
        scale = sparsity * (ring.chunk_tokens / CHUNK_TOKENS) ** 2
        self._cost = _CHUNK_COST * scale
        halves = 1 + ring.has_groups  # a group gathers one while it computes the other
        largest = min(int(_DENSE_CHUNK * scale) * halves, max_tokens_in_flight // ring.ranks)
        self._largest = min(max(largest, _DENSE_CHUNK), ring.chunk_tokens)
        self._least = _whole_tiles(self._largest / 4)  # a smaller one is mostly fixed cost
        # Seconds for a token on the busiest rank. They grow along a prompt, as attention does.
        self._token_s: dict[Hashable, float] = {}
        self._best_token_s = math.inf

    def usual(self, prompt_tokens: int) -> int:
        """The size that is fastest for prompts of this many tokens in all."""
        ring = self._ring
        if self._fixed:
            return self._fixed
        if ring.streams_weights:
            return ring.chunk_tokens
        if ring.ranks == 1:
            return self._largest
        # This size minimises the chunks' fixed costs plus the wait for the first to get round.
        best = math.sqrt(self._cost * prompt_tokens / (ring.ranks - 1))
        return min(_whole_tiles(best), self._largest)

    def timely(self, prompt: Hashable, usual: int, has_streams: bool) -> int:
        """`usual`, or less if that much of this prompt would keep others waiting too long."""
        ring, best_s = self._ring, self._best_token_s
        reads_disk = ring.streams_weights or ring.streams_experts  # a small chunk is no quicker
        if self._fixed or reads_disk or best_s == math.inf:
            return usual
        # Alone, a chunk may take as long as the largest does at its best, so no speed is lost.
        alone_s = max(_ALONE_S, self._largest * best_s * ring.ranks)
        allowed_s = _BESIDE_STREAMS_S / ring.ranks if has_streams else alone_s / ring.batches
        tokens = allowed_s / self._token_s.get(prompt, best_s)
        return min(max(_whole_tiles(tokens), self._least), usual)

    def record(self, prompt: Hashable, tokens: int, slowest_s: float) -> None:
        """A batch with a chunk of this prompt took that long on its slowest rank, in one lap."""
        if tokens >= _SMALLEST and slowest_s:
            self._token_s[prompt] = token_s = slowest_s * self._ring.laps / tokens
            self._best_token_s = min(self._best_token_s, token_s)

    def forget(self, prompt: Hashable) -> None:
        self._token_s.pop(prompt, None)


def _whole_tiles(tokens: float) -> int:
    return max(_TILES * round(tokens / _TILES), _SMALLEST)


class TimeShare:
    """Divides the ring's time between prompts and streams, while there are both.

    A stream's token waits for every chunk ahead of it. So prompts pause after `turn` chunks, and
    the streams get the time that they are owed. That holds however long a chunk takes.
    """

    def __init__(self, clock: Callable[[], float], turn: int) -> None:
        self._clock, self._then = clock, clock()
        self._turn, self._chunks = turn, 0
        self._owed_s = 0.0  # to the streams
        self.prompts_pause = False

    def count_chunk(self) -> None:
        self._chunks += 1

    def advance(self, has_streams: bool, had_chunks: bool) -> None:
        """Count the time since the last call, in which prompt chunks were in flight or not."""
        now = self._clock()
        passed, self._then = now - self._then, now
        change = passed * _STREAMS_SHARE / (1 - _STREAMS_SHARE) if had_chunks else -passed
        self._owed_s = max(self._owed_s + change, 0) if has_streams else 0
        if not self._owed_s:
            self.prompts_pause = False
            self._chunks = self._chunks if has_streams and had_chunks else 0
        elif self._chunks >= self._turn or self._owed_s > _LONGEST_DEBT_S:
            self.prompts_pause = True


def _is_stream(request: Request) -> bool:
    """Whether the request is decoding, and has had its first token."""
    return request.decoding and len(request.tokens) > request.first_wanted + 1
