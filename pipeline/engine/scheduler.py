"""Which tokens go into the next batch. No tensors and no sockets."""

import math
from collections import deque
from collections.abc import Collection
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
        self._in_flight: deque[tuple[Batch, list[Request | None]]] = deque()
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
        self.tenancy.reset()

    def add(self, request: Request) -> None:
        self.tenancy.add(request)

    def remove(self, request: Request) -> None:
        """End a request, finished or not. Its rows that are still in flight will be dropped."""
        self._running.pop(request, None)
        self.tenancy.remove(request)

    def next_work(self) -> Work | None:
        """Decode rows first, then prompt chunks. None while the ring is full or nothing is due."""
        # One batch for each rank to compute, and one for each link to carry.
        if len(self._in_flight) >= 2 * self._ranks - 1:
            return None
        for request in self.tenancy.displace():
            self._set_back(request)
        self._running |= dict.fromkeys(self.tenancy.admit())
        chosen = self._choose()
        if not chosen and not self.tenancy.pending:
            return None
        flying = sum(batch.tokens for batch, _ in self._in_flight)
        if flying and flying + sum(chosen.values()) > self._max_tokens_in_flight:
            return None

        spans, tokens, solo = [], [], []
        for request, size in chosen.items():
            start, request.sent = request.sent, request.sent + size
            wanted = max(request.sent - max(start, request.first_wanted), 0)
            spans.append(Span(request.sequence, start, size, wanted))
            self.tenancy.note(request, spans[-1])
            tokens += request.tokens[start : request.sent]
            if request.solo:
                solo.append(request.sequence)
            if request.decoding:
                self._running[request] = self._running.pop(request)  # to the back of the line
        batch = self.tenancy.batch(spans)
        self._in_flight.append((batch, list(chosen)))
        return Work(batch._replace(solo=tuple(solo)) if solo else batch, tokens)

    def complete(self, batch: Batch) -> list[Request | None]:
        """Whose each wanted row of the oldest batch is; None for a request that has ended."""
        sent, requests = self._in_flight.popleft() if self._in_flight else (None, [])
        if sent != batch and sent != batch._replace(decoding=(), lap=0, solo=(), peer_use=0):
            raise ValueError(f"batch {batch.id} came back, but is not the one that was sent")
        self.tenancy.returned(batch)
        for request in filter(None, requests) if batch.peer_use else ():
            request.peer_use |= 0 if request.solo else batch.peer_use
        return [
            request if request in self._running else None
            for request, span in zip(requests, batch.spans, strict=True)
            for _ in range(span.wanted)
        ]

    def _set_back(self, request: Request) -> None:
        """A request has lost its state, and its rows in flight.

        It starts again with all its tokens as the prompt, and wants logits from the first position
        that it has not had them for.
        """
        lost = request.sent
        for batch, requests in reversed(self._in_flight):
            if request in requests:
                index = requests.index(request)
                lost, requests[index] = batch.spans[index].start, None
        request.first_wanted = max(request.first_wanted, lost)
        request.sent = request.reused = 0
        del self._running[request]

    def _choose(self) -> dict[Request, int]:
        # Streams are dealt into as many batches as there are ranks, so that all have work, and
        # into no more, since each batch costs every rank a pass over its weights.
        decoding = [request for request in self._running if request.decoding]
        batches = sum(any(span.wanted for span in batch.spans) for batch, _ in self._in_flight)
        hands = 1 if self._streams_weights else self._ranks
        share = -(-len(decoding) // hands) if batches < hands else 0
        chosen = dict.fromkeys([request for request in decoding if request.unsent][:share], 1)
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
