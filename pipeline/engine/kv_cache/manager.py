"""Whose state is where: which requests run, what they reuse, and what is committed or freed.

Requests are admitted in order of arrival, each with memory for its tokens so far. When the running
ones outgrow the memory, the youngest gives way and is replayed. So the oldest always gets on.
"""

import math
from bisect import insort
from collections.abc import Callable, Collection
from itertools import count

from pipeline.batch import Batch, Excess, Span
from pipeline.engine.request import MAX_AHEAD, Request
from pipeline.errors import PipelineError
from pipeline.kernels.interface.attention import PAGE_TOKENS
from pipeline.model.config.attention import RopeConfig

from .budget import Budget, Reservation, forked, pages_for
from .limits import too_large
from .prefix_cache import PrefixCache
from .radix_tree import Match, common_length
from .request_state import GAP, TAIL, RequestCacheState, ReusePolicy
from .sequences import MAX_KEPT_SNAPSHOTS, CacheSalt, History, SequenceTable
from .transfers import StateTransfers


class CacheManager:
    """`refuse` is told of a request that can never fit, and is to have it removed."""

    def __init__(self, parallel: int, forgets_after: float = math.inf) -> None:
        self.refuse: Callable[[Request, PipelineError], None] = lambda request, error: None
        self._parallel, self.forgets_after = parallel, forgets_after
        self._tickets = count()
        self._waiting: list[RequestCacheState] = []  # by ticket
        self._running: dict[Request, RequestCacheState] = {}
        self._noted: list[RequestCacheState] = []  # in the batch that is being made
        self._is_full = False  # and trying again is useless until something is freed
        self._table = SequenceTable(forgets_after)
        self.policy = ReusePolicy()
        self.turn_ends: Collection[int] = ()  # the tokens that close a chat message
        self.rope: RopeConfig | None = None  # the model's, if it depends on a sequence's length
        self._begin(Budget())

    @property
    def pending(self) -> bool:
        """Whether a batch is due even with no spans."""
        return self._table.pending or self.transfers.pending

    def settle(self, budget: Budget) -> None:
        """For a ring that holds nothing yet."""
        self._begin(budget)
        self.is_settled = True

    def outdate(self) -> None:
        """All state so far was computed in another way than from now on."""
        self.cache.evict_all()
        self.transfers.outdate()
        for state in self._running.values():
            state.is_stale = True

    def add(self, request: Request) -> None:
        self._waiting.append(RequestCacheState(request, next(self._tickets), len(request.tokens)))

    def remove(self, request: Request) -> None:
        """End a request, finished or not."""
        if state := self._running.get(request):
            self._release(state, keeps=not state.is_stale)
        else:
            self._waiting = [one for one in self._waiting if one.request is not request]
        self._freed()

    def forget(self, history: History) -> None:
        """Free a conversation's state, once it has no request under way."""
        self.cache.forget(history)

    def reset(self) -> None:
        """The ranks have lost their state. Whatever ran waits again."""
        for state in self._running.values():
            self._wait(state)
        self._running, self._noted, self._is_full = {}, [], False
        self._table.reset()
        self.transfers.lose()
        self._begin(self.cache.budget)

    def preempt(self) -> list[Request]:
        """The running requests that have now lost their state, and wait again.

        Another needs their memory, or they have grown to a length with another rope.
        """
        preempted = []

        def preempt(state: RequestCacheState) -> None:
            self._release(state, keeps=False)
            self._wait(state)
            preempted.append(state.request)
            self._freed()

        for request, state in list(self._running.items()):
            if state.reservation and len(request.tokens) > request.valid_to:
                preempt(state)
            positions = len(request.tokens) + MAX_AHEAD
            while (old := state.reservation) and len(old.pages) * PAGE_TOKENS < positions:
                pages = forked(old.pages, len(old.pages) * PAGE_TOKENS, positions)
                if not self._exchange(state, self.cache.budget.running(pages, state.snapshots)):
                    preempt(max(self._running.values(), key=lambda one: one.ticket))
        return preempted

    def admit(self) -> list[Request]:
        """The requests that now begin to run, with `sequence`, `reused` and `sent` set."""
        admitted: list[Request] = []
        self._is_full = self._is_full or not self.transfers.admit()
        passed = 0  # one that waits for another's prefix keeps its place
        while not self._is_full and passed < min(
            len(self._waiting), self._parallel - len(self._running)
        ):
            state = self._waiting[passed]
            if not self._is_held_up(state) and self._try(state):
                admitted.append(state.request)
            passed += self._waiting[passed : passed + 1] == [state]
        return admitted + self._admit_other_groups()

    def fit(self, request: Request, tokens: int) -> int:
        """How many of a prompt's next `tokens` go in one span: at least 1. It changes nothing."""
        tokens = self._running[request].fit(tokens)
        return self._table.fit(tokens, request.sent, request.history, request.first_wanted + 1)

    def note(self, request: Request, span: Span) -> None:
        """For each span of the next batch, once `request.sent` counts it."""
        state = self._running[request]
        state.end = span.start + span.tokens
        end = min(state.end, request.confirmed)
        if end > state.committed:
            start = min(span.start, end)
            confirmed = span._replace(start=start, tokens=end - start)
            self._table.note(confirmed, request.history, request.reused, request.first_wanted + 1)
            state.committed = end
            self._noted.append(state)

    def batch(self, spans: list[Span]) -> Batch:
        """With the forks, releases and commits that are due. It must be sent."""
        batch, noted, self._noted = self._table.batch(spans), self._noted, []
        if self.rope:
            excess = {one.sequence: one.rope_excess for one in self._running if one.rope_excess}
            scaled = (Excess(one, excess[one]) for one, *_ in spans if one in excess)
            batch = batch._replace(rope_excess=tuple(scaled))
        self.transfers.sent(batch)
        for state in noted if self.policy.prefix_cache else ():  # these forks ride with the next
            if state.is_due(state.committed, self.forgets_after):
                self._keep(state, state.committed)
        return batch

    def returned(self, batch: Batch) -> None:
        """Every rank has done this batch."""
        self.transfers.returned(batch)

    def salt(self, solo: bool, rope_excess: int) -> CacheSalt:
        return CacheSalt(solo and self.policy.solo_differs, rope_excess)

    def _salt_of(self, request: Request) -> CacheSalt:
        return self.salt(request.solo, request.rope_excess)

    def _begin(self, budget: Budget) -> None:
        self.cache = PrefixCache(self._table, budget)
        self.transfers = StateTransfers(self._table, self.cache, self._freed)
        self.is_settled = False

    def _freed(self) -> None:
        self._is_full = False

    def _wait(self, state: RequestCacheState) -> None:
        state.reservation = None
        insort(self._waiting, state, key=lambda one: one.ticket)

    def _admit_other_groups(self) -> list[Request]:
        """One group may take every place, so up to `parallel` groups always have one each."""
        admitted: list[Request] = []
        if self._waiting and len(self._running) >= self._parallel:
            groups = {request.group or request for request in self._running}
            for state in list(self._waiting):
                if self._is_full or len(groups) >= self._parallel:
                    break
                group = state.request.group or state.request
                if group not in groups and not self._is_held_up(state) and self._try(state):
                    admitted.append(state.request)
                    groups.add(group)
        return admitted

    def _is_held_up(self, state: RequestCacheState) -> bool:
        if state.awaits:
            leader, position = state.awaits
            if leader.reservation and leader.request.confirmed < position:
                return True
            state.awaits = None
        return self.transfers.uses(state.request.history)

    def _try(self, state: RequestCacheState) -> bool:
        """Start it if it is best started now, and there is room."""
        request, cache, history = state.request, self.cache, state.request.history
        if rope := self.rope:
            request.rope_excess = rope.excess(state.prompt, len(request.tokens))
            changes = rope.excess(state.prompt, rope.original_context + 1) > request.rope_excess
            request.valid_to = rope.original_context if changes else math.inf
        # The last position is computed in any case, for its logits.
        tokens = request.tokens[: self._exact(state, request.first_wanted)]
        salt, idle = self._salt_of(request), cache.reservation_of(history) if history else None
        if history and not (idle and history.salt == salt):
            cache.forget(history)
            history.salt, idle = salt, None
        unchanged = common_length(history.cached, tokens) if history else 0
        own = history.reach(unchanged) if history else 0
        match = cache.find(tokens, salt) if self.policy.prefix_cache else Match()
        if self.policy.prefix_cache and self._follow(state, tokens, max(own, match.position)):
            return False

        prefix, positions = match.prefix if match.position > own else None, len(request.tokens)
        if prefix or not idle:
            pages = forked(prefix.reservation.pages if prefix else [], match.position, positions)
        else:  # the ranks keep all of its last turn until its first span
            pages = forked(
                idle.pages, own, max(positions, len(idle.pages) * PAGE_TOKENS - MAX_AHEAD)
            )
        pages += forked([], 0, MAX_AHEAD)
        reservation = self._largest(state, pages)
        if not cache.budget.allows(reservation):
            if history and idle:
                cache.forget(history)
                return self._try(state)
            self._waiting.remove(state)
            self.refuse(request, too_large(positions, cache.budget, reservation))
            return False
        if not cache.can_take(reservation):
            self._is_full = True
            return False

        if prefix:
            cache.use(match)
            request.sequence = self._table.fork(prefix.sequence, match.position)
            request.reused = match.position
            if history:
                cache.forget(history)
                history.sequence = request.sequence
                history.committed = 0 if prefix.is_open else prefix.length
        elif history:
            cache.wake(history)
            request.sequence, request.reused = self._table.resume(history, unchanged)
        else:
            request.sequence, request.reused = self._table.new_sequence(), 0
        if history:
            self._table.limit_snapshots(history, state.snapshots or 0)
        request.sent = state.committed = request.reused
        cache.take(reservation)  # after the fork, whose source this may evict
        self._waiting.remove(state)
        self._running[request], state.reservation = state, reservation
        forgets_after = self.forgets_after if self.policy.prefix_cache else math.inf
        state.begin(match.common, forgets_after, self.turn_ends)
        return True

    def _largest(self, state: RequestCacheState, pages: list[object]) -> Reservation:
        """A conversation has fewer bookmarks if the memory would not hold all."""
        most = MAX_KEPT_SNAPSHOTS if self.forgets_after < math.inf else 0
        for snapshots in range(most, -1, -1) if state.request.history else [None]:
            state.snapshots, reservation = snapshots, self.cache.budget.running(pages, snapshots)
            if self.cache.budget.allows(reservation):
                break
        return reservation

    def _follow(self, state: RequestCacheState, tokens: list[int], reached: int) -> bool:
        """Whether to wait for an older request, which is about to compute much of the same."""
        salt, furthest = self._salt_of(state.request), reached + GAP - 1
        for other in self._running.values():
            request, length = other.request, other.request.first_wanted + 1
            is_alike = self._salt_of(request) == salt and not other.is_stale
            if is_alike and other.ticket < state.ticket and request.confirmed < length:
                shared = self._exact(other, min(common_length(request.tokens, tokens), length))
                if shared > self.forgets_after:
                    shared = min(shared, max(length - TAIL, int(self.forgets_after)))
                if shared > max(furthest, request.confirmed):
                    state.awaits, furthest = (other, shared), shared
        if state.awaits and state.awaits[0].request.first_wanted >= self.forgets_after:
            state.awaits[0].stops.add(furthest)
        return state.awaits is not None

    def _exact(self, state: RequestCacheState, position: int) -> int:
        """As much of its state up to `position` as is what any prompt of those tokens gives."""
        return min(position, state.prompt) if self.policy.replies_differ else position

    def _exchange(self, state: RequestCacheState, reservation: Reservation) -> bool:
        assert state.reservation
        self.cache.give_back(state.reservation)
        if fits := self.cache.can_take(reservation):
            state.reservation = reservation
        self.cache.take(state.reservation)
        return fits

    def _keep(self, state: RequestCacheState, position: int) -> None:
        request, state.kept = state.request, position
        if state.reservation and not state.is_stale and self._exact(state, position) == position:
            # A scan that has run past the position leaves rows to replay.
            most = self.cache.budget.rows(state.snapshots)
            rows = 0 if state.end == position else min(most, position)
            source = self._salt_of(request), request.sequence, state.reservation.pages
            prefix = self.cache.keep(request.tokens[:position], *source, rows)
            if prefix and (outdated := state.outdated(prefix)):
                self.cache.drop(outdated)

    def _release(self, state: RequestCacheState, keeps: bool) -> None:
        request, history, reservation = state.request, state.request.history, state.reservation
        assert reservation
        del self._running[request]
        self.cache.give_back(reservation)
        has_run = state.end >= 0
        if history and keeps:
            history.cached = request.tokens[: self._exact(state, request.confirmed)]
            used = pages_for(len(request.tokens) + MAX_AHEAD) if has_run else None
            rest = self.cache.budget.running(reservation.pages[:used], len(history.snapshots))
            self.cache.rest(history, rest)
        if keeps and has_run and self.policy.prefix_cache:
            self._keep(state, request.confirmed)
        if not history:
            self._table.release(request.sequence)
        elif not keeps:
            self._table.forget(history)
        state.reservation = None
