"""Whose state is where: which requests run, what they reuse, and what is committed or freed.

Requests are admitted in order of arrival, each with memory for its tokens so far. When the running
ones outgrow the memory, the youngest gives way and is replayed. So the oldest always gets on.
"""

import math
from bisect import insort
from collections.abc import Callable, Collection
from itertools import count

from ..batch import Batch, Excess, Span
from ..errors import PipelineError
from ..kernels.interface.attention import PAGE_TOKENS
from ..model.config.attention import RopeConfig
from .history import MAX_BOOKMARKS, Flavour, History, Ledger
from .request import MAX_AHEAD, Request
from .reuse.budget import Budget, Holding, forked, pages_for
from .reuse.limits import too_large
from .reuse.moves import Moves
from .reuse.store import Store
from .reuse.tenant import GAP, TAIL, Rules, Tenant
from .reuse.tree import Match, common_length


class Tenancy:
    """`refuse` is told of a request that can never fit, and is to have it removed."""

    def __init__(self, parallel: int, forgets_after: float = math.inf) -> None:
        self.refuse: Callable[[Request, PipelineError], None] = lambda request, error: None
        self._parallel, self.forgets_after = parallel, forgets_after
        self._tickets = count()
        self._waiting: list[Tenant] = []  # by ticket
        self._running: dict[Request, Tenant] = {}
        self._noted: list[Tenant] = []  # in the batch that is being made
        self._is_full = False  # and trying again is useless until something is freed
        self._ledger = Ledger(forgets_after)
        self.rules = Rules()
        self.turn_ends: Collection[int] = ()  # the tokens that close a chat message
        self.rope: RopeConfig | None = None  # the model's, if it depends on a sequence's length
        self._begin(Budget())

    @property
    def pending(self) -> bool:
        """Whether a batch is due even with no spans."""
        return self._ledger.pending or self.moves.pending

    def settle(self, budget: Budget) -> None:
        """For a ring that holds nothing yet."""
        self._begin(budget)
        self.is_settled = True

    def outdate(self) -> None:
        """All state so far was computed in another way than from now on."""
        self.store.evict_all()
        self.moves.outdate()
        for tenant in self._running.values():
            tenant.is_stale = True

    def add(self, request: Request) -> None:
        self._waiting.append(Tenant(request, next(self._tickets), len(request.tokens)))

    def remove(self, request: Request) -> None:
        """End a request, finished or not."""
        if tenant := self._running.get(request):
            self._vacate(tenant, keeps=not tenant.is_stale)
        else:
            self._waiting = [one for one in self._waiting if one.request is not request]
        self._freed()

    def forget(self, history: History) -> None:
        """Free a conversation's state, once it has no request under way."""
        self.store.forget(history)

    def reset(self) -> None:
        """The ranks have lost their state. Whatever ran waits again."""
        for tenant in self._running.values():
            self._wait(tenant)
        self._running, self._noted, self._is_full = {}, [], False
        self._ledger.reset()
        self.moves.lose()
        self._begin(self.store.budget)

    def displace(self) -> list[Request]:
        """The running requests that have now lost their state, and wait again.

        Another needs their memory, or they have grown to a length with another rope.
        """
        displaced = []

        def displace(tenant: Tenant) -> None:
            self._vacate(tenant, keeps=False)
            self._wait(tenant)
            displaced.append(tenant.request)
            self._freed()

        for request, tenant in list(self._running.items()):
            if tenant.holding and len(request.tokens) > request.valid_to:
                displace(tenant)
            positions = len(request.tokens) + MAX_AHEAD
            while (old := tenant.holding) and len(old.pages) * PAGE_TOKENS < positions:
                pages = forked(old.pages, len(old.pages) * PAGE_TOKENS, positions)
                if not self._exchange(tenant, self.store.budget.running(pages, tenant.bookmarks)):
                    displace(max(self._running.values(), key=lambda one: one.ticket))
        return displaced

    def admit(self) -> list[Request]:
        """The requests that now begin to run, with `sequence`, `reused` and `sent` set."""
        admitted: list[Request] = []
        self._is_full = self._is_full or not self.moves.admit()
        passed = 0  # one that waits for another's prefix keeps its place
        while not self._is_full and passed < min(
            len(self._waiting), self._parallel - len(self._running)
        ):
            tenant = self._waiting[passed]
            if not self._is_held_up(tenant) and self._try(tenant):
                admitted.append(tenant.request)
            passed += self._waiting[passed : passed + 1] == [tenant]
        return admitted + self._admit_other_groups()

    def fit(self, request: Request, tokens: int) -> int:
        """How many of a prompt's next `tokens` go in one span: at least 1. It changes nothing."""
        tokens = self._running[request].fit(tokens)
        return self._ledger.fit(tokens, request.sent, request.history, request.first_wanted + 1)

    def note(self, request: Request, span: Span) -> None:
        """For each span of the next batch, once `request.sent` counts it."""
        tenant = self._running[request]
        tenant.end = span.start + span.tokens
        end = min(tenant.end, request.confirmed)
        if end > tenant.committed:
            start = min(span.start, end)
            confirmed = span._replace(start=start, tokens=end - start)
            self._ledger.note(confirmed, request.history, request.reused, request.first_wanted + 1)
            tenant.committed = end
            self._noted.append(tenant)

    def batch(self, spans: list[Span]) -> Batch:
        """With the forks, releases and commits that are due. It must be sent."""
        batch, noted, self._noted = self._ledger.batch(spans), self._noted, []
        if self.rope:
            excess = {one.sequence: one.rope_excess for one in self._running if one.rope_excess}
            scaled = (Excess(one, excess[one]) for one, *_ in spans if one in excess)
            batch = batch._replace(rope_excess=tuple(scaled))
        self.moves.sent(batch)
        for tenant in noted if self.rules.prefix_cache else ():  # these forks ride with the next
            if tenant.is_due(tenant.committed, self.forgets_after):
                self._keep(tenant, tenant.committed)
        return batch

    def returned(self, batch: Batch) -> None:
        """Every rank has done this batch."""
        self.moves.returned(batch)

    def flavour(self, solo: bool, rope_excess: int) -> Flavour:
        return Flavour(solo and self.rules.solo_differs, rope_excess)

    def _flavour_of(self, request: Request) -> Flavour:
        return self.flavour(request.solo, request.rope_excess)

    def _begin(self, budget: Budget) -> None:
        self.store = Store(self._ledger, budget)
        self.moves = Moves(self._ledger, self.store, self._freed)
        self.is_settled = False

    def _freed(self) -> None:
        self._is_full = False

    def _wait(self, tenant: Tenant) -> None:
        tenant.holding = None
        insort(self._waiting, tenant, key=lambda one: one.ticket)

    def _admit_other_groups(self) -> list[Request]:
        """One group may take every place, so up to `parallel` groups always have one each."""
        admitted: list[Request] = []
        if self._waiting and len(self._running) >= self._parallel:
            groups = {request.group or request for request in self._running}
            for tenant in list(self._waiting):
                if self._is_full or len(groups) >= self._parallel:
                    break
                group = tenant.request.group or tenant.request
                if group not in groups and not self._is_held_up(tenant) and self._try(tenant):
                    admitted.append(tenant.request)
                    groups.add(group)
        return admitted

    def _is_held_up(self, tenant: Tenant) -> bool:
        if tenant.awaits:
            leader, position = tenant.awaits
            if leader.holding and leader.request.confirmed < position:
                return True
            tenant.awaits = None
        return self.moves.uses(tenant.request.history)

    def _try(self, tenant: Tenant) -> bool:
        """Start it if it is best started now, and there is room."""
        request, store, history = tenant.request, self.store, tenant.request.history
        if rope := self.rope:
            request.rope_excess = rope.excess(tenant.prompt, len(request.tokens))
            changes = rope.excess(tenant.prompt, rope.original_context + 1) > request.rope_excess
            request.valid_to = rope.original_context if changes else math.inf
        # The last position is computed in any case, for its logits.
        tokens = request.tokens[: self._exact(tenant, request.first_wanted)]
        flavour, idle = self._flavour_of(request), store.holding_of(history) if history else None
        if history and not (idle and history.flavour == flavour):
            store.forget(history)
            history.flavour, idle = flavour, None
        unchanged = common_length(history.cached, tokens) if history else 0
        own = history.reach(unchanged) if history else 0
        match = store.find(tokens, flavour) if self.rules.prefix_cache else Match()
        if self.rules.prefix_cache and self._follow(tenant, tokens, max(own, match.position)):
            return False

        prefix, positions = match.prefix if match.position > own else None, len(request.tokens)
        if prefix or not idle:
            pages = forked(prefix.holding.pages if prefix else [], match.position, positions)
        else:  # the ranks keep all of its last turn until its first span
            pages = forked(
                idle.pages, own, max(positions, len(idle.pages) * PAGE_TOKENS - MAX_AHEAD)
            )
        pages += forked([], 0, MAX_AHEAD)
        holding = self._largest(tenant, pages)
        if not store.budget.allows(holding):
            if history and idle:
                store.forget(history)
                return self._try(tenant)
            self._waiting.remove(tenant)
            self.refuse(request, too_large(positions, store.budget, holding))
            return False
        if not store.can_take(holding):
            self._is_full = True
            return False

        if prefix:
            store.use(match)
            request.sequence = self._ledger.fork(prefix.sequence, match.position)
            request.reused = match.position
            if history:
                store.forget(history)
                history.sequence = request.sequence
                history.committed = 0 if prefix.is_open else prefix.length
        elif history:
            store.wake(history)
            request.sequence, request.reused = self._ledger.resume(history, unchanged)
        else:
            request.sequence, request.reused = self._ledger.new_sequence(), 0
        if history:
            self._ledger.limit_bookmarks(history, tenant.bookmarks or 0)
        request.sent = tenant.committed = request.reused
        store.take(holding)  # after the fork, whose source this may evict
        self._waiting.remove(tenant)
        self._running[request], tenant.holding = tenant, holding
        forgets_after = self.forgets_after if self.rules.prefix_cache else math.inf
        tenant.begin(match.common, forgets_after, self.turn_ends)
        return True

    def _largest(self, tenant: Tenant, pages: list[object]) -> Holding:
        """A conversation has fewer bookmarks if the memory would not hold all."""
        most = MAX_BOOKMARKS if self.forgets_after < math.inf else 0
        for bookmarks in range(most, -1, -1) if tenant.request.history else [None]:
            tenant.bookmarks, holding = bookmarks, self.store.budget.running(pages, bookmarks)
            if self.store.budget.allows(holding):
                break
        return holding

    def _follow(self, tenant: Tenant, tokens: list[int], reached: int) -> bool:
        """Whether to wait for an older request, which is about to compute much of the same."""
        flavour, furthest = self._flavour_of(tenant.request), reached + GAP - 1
        for other in self._running.values():
            request, length = other.request, other.request.first_wanted + 1
            is_alike = self._flavour_of(request) == flavour and not other.is_stale
            if is_alike and other.ticket < tenant.ticket and request.confirmed < length:
                shared = self._exact(other, min(common_length(request.tokens, tokens), length))
                if shared > self.forgets_after:
                    shared = min(shared, max(length - TAIL, int(self.forgets_after)))
                if shared > max(furthest, request.confirmed):
                    tenant.awaits, furthest = (other, shared), shared
        if tenant.awaits and tenant.awaits[0].request.first_wanted >= self.forgets_after:
            tenant.awaits[0].stops.add(furthest)
        return tenant.awaits is not None

    def _exact(self, tenant: Tenant, position: int) -> int:
        """As much of its state up to `position` as is what any prompt of those tokens gives."""
        return min(position, tenant.prompt) if self.rules.replies_differ else position

    def _exchange(self, tenant: Tenant, holding: Holding) -> bool:
        assert tenant.holding
        self.store.give_back(tenant.holding)
        if fits := self.store.can_take(holding):
            tenant.holding = holding
        self.store.take(tenant.holding)
        return fits

    def _keep(self, tenant: Tenant, position: int) -> None:
        request, tenant.kept = tenant.request, position
        if tenant.holding and not tenant.is_stale and self._exact(tenant, position) == position:
            # A scan that has run past the position leaves rows to replay.
            most = self.store.budget.rows(tenant.bookmarks)
            rows = 0 if tenant.end == position else min(most, position)
            source = self._flavour_of(request), request.sequence, tenant.holding.pages
            prefix = self.store.keep(request.tokens[:position], *source, rows)
            if prefix and (outdated := tenant.outdated(prefix)):
                self.store.drop(outdated)

    def _vacate(self, tenant: Tenant, keeps: bool) -> None:
        request, history, holding = tenant.request, tenant.request.history, tenant.holding
        assert holding
        del self._running[request]
        self.store.give_back(holding)
        has_run = tenant.end >= 0
        if history and keeps:
            history.cached = request.tokens[: self._exact(tenant, request.confirmed)]
            used = pages_for(len(request.tokens) + MAX_AHEAD) if has_run else None
            rest = self.store.budget.running(holding.pages[:used], len(history.bookmarks))
            self.store.rest(history, rest)
        if keeps and has_run and self.rules.prefix_cache:
            self._keep(tenant, request.confirmed)
        if not history:
            self._ledger.release(request.sequence)
        elif not keeps:
            self._ledger.forget(history)
        tenant.holding = None
