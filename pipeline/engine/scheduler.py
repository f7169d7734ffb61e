"""Which tokens go into the next batch. No tensors and no sockets."""

import math
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..batch import Batch, Span
from .request import Request
from .tenancy import Tenancy

__all__ = ["Request", "Scheduler", "Work"]

_CHUNK_COST = 4.5  # in tokens: what each chunk pays for reading and unpacking the weights
_DENSE_CHUNK, _MAX_CHUNK = 128, 512
_TILES = 12  # tokens that make whole tiles on every instruction set


class Work(NamedTuple):
    batch: Batch
    tokens: list[int]


class _Flight(NamedTuple):
    batch: Batch
    requests: list[Request | None]  # for each span, unless nobody wants its rows any more
    follows: bool  # it is one run of drafts, behind another of the same request


class Scheduler:
    def __init__(
        self,
        ranks: int,
        parallel: int,
        max_tokens_in_flight: int,
        chunk_size: int | None = None,
        forgets_after: float = math.inf,
        sparsity: float = 1.0,
    ) -> None:
        """`sparsity` is the model's experts for each one that a token uses."""
        self._ranks = ranks
        self._max_tokens_in_flight = max_tokens_in_flight
        self._chunk_size = chunk_size
        self._sparsity = sparsity
        self._running: dict[Request, None] = {}  # in order of their turn
        self._in_flight: deque[_Flight] = deque()
        self._useless: list[list[int]] = []
        self.tenancy = Tenancy(parallel, forgets_after)
        self._streams_weights = False

    @property
    def running(self) -> Collection[Request]:
        return self._running.keys()

    def fit(self, ranks: int, streams_weights: bool) -> None:
        """Cut batches for this ring. Where weights come from disk, each batch costs a read."""
        self._ranks, self._streams_weights = ranks, streams_weights

    def reset(self) -> None:
        """The ranks have lost their state, and every batch in flight."""
        for request in list(self._running):
            self._set_back(request)
        self._in_flight.clear()
        self._useless.clear()
        self.tenancy.reset()

    def add(self, request: Request) -> None:
        self.tenancy.add(request)

    def remove(self, request: Request) -> None:
        """End a request, finished or not. Its rows that are still in flight will be dropped."""
        request.drop_drafts()
        self.rewind(request)
        self._running.pop(request, None)
        self.tenancy.remove(request)

    def rewind(self, request: Request) -> None:
        """Give up the request's runs in flight that it no longer counts as sent."""
        useless = []
        for batch, requests, follows in self._in_flight:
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
        """Its spans in flight, oldest first, each with its batch's id."""
        return [
            (batch.id, batch.spans[requests.index(request)])
            for batch, requests, _ in self._in_flight
            if request in requests
        ]

    def next_work(self, drafts: Callable[[Request], int] = lambda request: 0) -> Work | None:
        """Decode rows first, then prompt chunks. None while the ring is full or nothing is due.

        `drafts` says how many of a request's guesses go with its decode row.
        """
        # One batch for each rank to compute, and one for each link to carry.
        if sum(not flight.follows for flight in self._in_flight) >= 2 * self._ranks - 1:
            return None
        for request in self.tenancy.displace():
            self._set_back(request)
        self._running |= dict.fromkeys(self.tenancy.admit())
        chosen = self._choose()
        if not (chosen or self.tenancy.pending) or not self._has_room(sum(chosen.values())):
            return None
        for request in chosen:
            if request.decoding:
                chosen[request] += drafts(request)
                self._running[request] = self._running.pop(request)  # to the back of the line
        return self._work(chosen, follows=False)

    def next_run(self, request: Request, tokens: int) -> Work | None:
        """A batch of the request's next guesses, behind its runs in flight."""
        return self._work({request: tokens}, follows=True) if self._has_room(tokens) else None

    def complete(self, batch: Batch) -> list[Request | None]:
        """Whose each wanted row of the oldest batch is; None for a row that is of no use now."""
        sent, requests, follows = self._in_flight.popleft() if self._in_flight else (None, [], 0)
        if sent and follows and requests == [None] and not batch.spans:  # a rank skipped it
            sent, requests = sent._replace(spans=(), drafted=0), []
        if sent != batch._replace(decoding=(), lap=0, solo=(), peer_use=0, slowest_us=0):
            raise ValueError(f"batch {batch.id} came back, but is not the one that was sent")
        self.tenancy.returned(batch)
        owners: list[Request | None] = []
        for request, span in zip(requests, batch.spans, strict=True):
            if request:
                request.back = span.start + span.tokens
                request.peer_use |= 0 if request.solo else batch.peer_use
            owners += [request if request in self._running else None] * span.wanted
        return owners

    def _has_room(self, tokens: int) -> bool:
        flying = sum(flight.batch.tokens for flight in self._in_flight)
        return not flying or flying + tokens <= self._max_tokens_in_flight

    def _work(self, chosen: dict[Request, int], follows: bool) -> Work:
        spans, tokens, solo, drafted = [], [], [], 0
        for request, size in chosen.items():
            start, request.sent = request.sent, request.sent + size
            wanted = max(request.sent - max(start, request.first_wanted), 0)
            spans.append(Span(request.sequence, start, size, wanted))
            self.tenancy.note(request, spans[-1])
            tokens += request.tokens[start : request.sent]
            if request.unsent < 0:
                guesses = request.ahead[max(start - len(request.tokens), 0) : -request.unsent]
                tokens += [guess.token for guess in guesses]
                request.drafts.add(drafted=len(guesses))
                drafted += len(guesses)
            if request.solo:
                solo.append(request.sequence)
        batch = self.tenancy.batch(spans)._replace(drafted=drafted)
        self._in_flight.append(_Flight(batch, list(chosen), follows))
        return Work(batch._replace(solo=tuple(solo)) if solo else batch, tokens)

    def _set_back(self, request: Request) -> None:
        """A request has lost its state, and its rows in flight.

        It starts again with all its tokens as the prompt, and wants logits from the first position
        that it has not had them for.
        """
        request.drop_drafts()
        lost = request.sent
        for batch, requests, _ in reversed(self._in_flight):
            if request in requests:
                index = requests.index(request)
                lost, requests[index] = batch.spans[index].start, None
        request.first_wanted = max(request.first_wanted, lost)
        request.sent = request.reused = request.back = 0
        del self._running[request]

    def _choose(self) -> dict[Request, int]:
        # Streams are dealt into as many batches as there are ranks, so that all have work, and
        # into no more, since each batch costs every rank a pass over its weights.
        decoding = [request for request in self._running if request.decoding]
        batches = sum(bool(one.batch.wanted) and not one.follows for one in self._in_flight)
        hands = 1 if self._streams_weights else self._ranks
        share = -(-len(decoding) // hands) if batches < hands else 0
        chosen = dict.fromkeys([one for one in decoding if one.unsent > 0][:share], 1)
        prompts = [request for request in self._running if not request.decoding]
        room = self._chunk(sum(len(request.tokens) - request.reused for request in prompts))
        for request in prompts:
            if room:
                chosen[request] = self.tenancy.fit(request, min(request.unsent, room))
                room -= chosen[request]
        return chosen

    def _chunk(self, prompt_tokens: int) -> int:
        """Large chunks reuse each weight more, and small ones fill the ring sooner."""
        if self._chunk_size:
            return self._chunk_size
        if self._streams_weights:
            return _MAX_CHUNK
        # An expert sees only its share of a chunk, so sparse models need larger ones.
        largest = min(int(_DENSE_CHUNK * self._sparsity), _MAX_CHUNK)
        largest = max(min(largest, self._max_tokens_in_flight // self._ranks), _DENSE_CHUNK)
        if self._ranks == 1:
            return largest
        # This size minimises the chunks' fixed costs plus the wait for the first to get round.
        best = math.sqrt(_CHUNK_COST * self._sparsity * prompt_tokens / (self._ranks - 1))
        return min(max(_TILES * round(best / _TILES), 2 * _TILES), largest)
