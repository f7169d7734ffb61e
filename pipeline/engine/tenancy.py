"""Whose state is where: which requests run, what they reuse, and what is committed or freed."""

import math
from collections import deque
from itertools import islice

from ..batch import Batch, Span
from .history import History, Ledger
from .request import Request


class Tenancy:
    def __init__(self, parallel: int, forgets_after: float = math.inf) -> None:
        self._parallel = parallel
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, None] = {}
        self._ledger = Ledger(forgets_after)

    @property
    def pending(self) -> bool:
        """Whether a batch is due even with no spans."""
        return self._ledger.pending

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        """End a request, finished or not."""
        if request in self._running:
            del self._running[request]
            if request.history:
                request.history.cached = request.tokens[: request.confirmed]
            else:
                self._ledger.release(request.sequence)
        elif request in self._waiting:
            self._waiting.remove(request)

    def forget(self, history: History) -> None:
        """Free a conversation's state, once it has no request under way."""
        self._ledger.forget(history)

    def reset(self) -> None:
        """The ranks have lost their state. Whatever ran waits again, ahead of the rest."""
        self._waiting.extendleft(reversed(self._running))
        self._running.clear()
        self._ledger.reset()

    def displace(self) -> list[Request]:
        """The running requests that have now lost their state to others, and wait again."""
        return []

    def admit(self) -> list[Request]:
        """The requests that now begin to run, with `sequence`, `reused` and `sent` set."""
        admitted = []
        while self._waiting and len(self._running) < self._parallel:
            admitted.append(request := self._waiting.popleft())
            history, unchanged = request.history or History(), 0
            if self._ledger.is_lost(history):
                self._ledger.forget(history)
            pairs = zip(history.cached, request.tokens, strict=False)
            for cached, token in islice(pairs, request.first_wanted):
                if cached != token:
                    break
                unchanged += 1
            request.sequence, request.reused = self._ledger.resume(history, unchanged)
            request.sent = request.reused
            self._running[request] = None
        return admitted

    def fit(self, request: Request, tokens: int) -> int:
        """How many of a prompt's next `tokens` go in one span: at least 1. It changes nothing."""
        return self._ledger.fit(tokens, request.sent, request.history, request.first_wanted + 1)

    def note(self, request: Request, span: Span) -> None:
        """For each span of the next batch, once `request.sent` counts it."""
        confirmed = span._replace(tokens=min(span.tokens, request.confirmed - span.start))
        if confirmed.tokens > 0:
            self._ledger.note(confirmed, request.history, request.reused, request.first_wanted + 1)

    def batch(self, spans: list[Span]) -> Batch:
        """With the forks, releases and commits that are due. It must be sent."""
        return self._ledger.batch(spans)

    def returned(self, batch: Batch) -> None:
        """Every rank has done this batch."""
