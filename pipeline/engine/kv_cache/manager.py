"""The cache manager: which requests run, what each reuses, and what is committed or freed.

Requests are admitted in order of arrival, each with memory for its tokens so far. When the running
ones outgrow the memory, the youngest is preempted and replayed later. So the oldest always gets on.
"""

import math
from bisect import insort
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pipeline.batch import Batch, Excess, Span
from pipeline.engine.request import MAX_DRAFT_TOKENS, Request
from pipeline.errors import InputError
from pipeline.kernels.interface import PAGE_TOKENS
from pipeline.model.config.attention import RopeConfig

from .budget import (
    MAX_STATES,
    MAX_UNCOMMITTED,
    REWIND_MARGIN,
    Budget,
    Reservation,
    forked,
    too_large,
)
from .prefix_cache import PrefixCache, SequenceTable
from .radix_tree import CacheSalt, Match, Place, Prefix, common_length
from .transfers import StateTransfers

MIN_GAIN = 16  # tokens; fewer are not worth a prefix, or a wait for one
TAIL = 16  # tokens at a prompt's end that a chat template may write anew in the next turn
STRIDE = 128  # the least distance between the prefixes of a long prompt or reply
REPLY_STRIDE = 64  # and between the last two of a reply, whose end a client may trim
MAX_PINNED = 4  # prefixes of a conversation, besides its end
_MAX_STRIDES = 8  # in a prompt


class CacheConfig(NamedTuple):
    """The settings that last for the engine's whole life."""

    # Up to this position a commit frees nothing, so none is made and any rewind stays possible.
    # It is 0 with a recurrent layer, and otherwise the shortest sliding window, if there is one.
    forgets_after: float = math.inf
    prefix_cache: bool = False  # whether a request may reuse the state of any other
    turn_ends: Collection[int] = ()  # the tokens that close a chat message
    rope: RopeConfig | None = None  # the model's, if it depends on a sequence's length


class Provenance(NamedTuple):
    """A ring's lossy codecs. Rings with one provenance give the same state under any split."""

    # For each lossy cut: the number of layers before it, and its types for prefill and decode.
    losses: tuple[tuple[int, str, str], ...] = ()
    experts: str | None = None  # the lossy type in which the head's expert peers get activations
    groups: tuple[str, ...] = ()  # each one's lossy exchange, with its layers and shares

    @property
    def replies_differ(self) -> bool:
        """Whether a link codes a generated token unlike the same token in a prompt."""
        return any(prefill != decode for _, prefill, decode in self.losses)

    def __str__(self) -> str:
        parts = []
        for layer, prefill, decode in self.losses:
            types = prefill if prefill == decode else f"{prefill}/{decode}"
            parts.append(f"{types} before layer {layer}")
        if self.experts:
            parts.append(f"{self.experts} to expert peers")
        return ", ".join([*parts, *self.groups]) or "exact links"


@dataclass(eq=False)
class RequestCacheState:
    """One request, waiting or running: where it commits its state, and where it leaves prefixes.

    Full attention can go back anywhere, so one prefix serves every position before its end.
    Recurrent and sliding-window layers can go back only to the last commit, and need memory for
    each position after it. With those:

    - A plain request commits as it goes, so each of its prefixes serves one position. Its chunks
      are made to end where a later prompt is likely to part from it.
    - A conversation's turn commits a little behind its end, and first pins a prefix of the
      positions that it is about to lose.
    """

    request: Request
    config: CacheConfig
    arrival: int  # counts the requests
    reservation: Reservation | None = None  # while it runs
    awaits: "tuple[RequestCacheState, int] | None" = None  # an older one, and the position wanted
    is_stale: bool = False  # some of its state came through codecs that are no longer in use
    may_hold_drafts: bool = True  # its sequence may go on past the confirmed tokens
    committed: int = 0  # its sequence's last commit
    stops: set[int] = field(default_factory=set)  # positions at which to leave a shared prefix
    last_shared: int = 0  # where it last left one
    recent: list[Prefix] = field(default_factory=list)  # the last two that its reply left
    last_lasting: int = 0  # where the last one before those is

    def begin(self, match: Match, reservation: Reservation) -> None:
        length, forgets_after = self.request.prompt_length, self.config.forgets_after
        self.reservation, self.is_stale, self.may_hold_drafts = reservation, False, True
        self.committed = match.prefix.committed if match.prefix else 0
        self.stops, self.last_shared = set(), match.position
        self.recent, self.last_lasting = [], length
        if self.config.prefix_cache and length > forgets_after:
            # The first message is the system's, and the last is the one that gets edited.
            tokens = self.request.tokens
            ends = [at + 1 for at in range(length) if tokens[at] in self.config.turn_ends]
            least = forgets_after
            stops = [int(forgets_after), length - TAIL, match.common, *ends[:1], *ends[-2:-1]]
            if images := self.request.images:
                stops = list(map(images.uncut, stops))
                least = stops[0]
                if max(match.position, forgets_after) < images.end < length:
                    self.stops.add(images.end)  # for the next question about the same image
            for stop in stops:
                others = (match.position, *self.stops)
                is_apart = all(abs(stop - other) >= MIN_GAIN for other in others)
                if is_apart and max(match.position, least) <= stop < length:
                    self.stops.add(stop)

    def next_stop(self) -> int:
        """The next position that no span may run past."""
        request, forgets_after = self.request, self.config.forgets_after
        stops = [*self.stops, len(request.tokens)]
        if request.pin and forgets_after < math.inf:
            stops.append(request.prompt_length)  # which a replay would run past
            # If a commit lay far inside a chunk, a rewind would scan all of the chunk again.
            commit = request.prompt_length - REWIND_MARGIN
            if not forgets_after and commit - request.sent > 2 * REWIND_MARGIN:
                stops.append(commit)
        return min(stop for stop in stops if stop > request.sent)

    def next_commit(self, start: int) -> int | None:
        """The position to commit along with the span from `start`, if there is one."""
        request, floor = self.request, max(self.committed, self.config.forgets_after)
        end = request.confirmed
        if not request.pin:
            position = end
        elif start < request.prompt_length:
            position = min(end, request.prompt_length - REWIND_MARGIN)
        else:
            position = end - REWIND_MARGIN if end - floor > MAX_UNCOMMITTED else 0
        return position if position > floor else None

    def length_to_pin(self, start: int) -> int:
        """The length of the prefix that a turn pins before it commits; 0 for none.

        The commit would lose an earlier turn's end, a part of the reply, or the first window.
        """
        request, floor = self.request, max(self.committed, int(self.config.forgets_after))
        if request.reused < start < request.prompt_length and self.committed == floor:
            return 0
        return min(start, floor + 2 * REWIND_MARGIN)

    def least_useful(self, pinned: list[Prefix]) -> Prefix:
        """The pinned prefix whose loss leaves the shortest stretch to compute again.

        The last one in the prompt is spared: a reply whose thinking is stripped differs from there.
        """
        edges = [0, *(prefix.length for prefix in pinned), self.request.confirmed]
        gaps = {prefix: edges[index + 2] - edges[index] for index, prefix in enumerate(pinned)}
        if in_prompt := [one for one in pinned if one.committed < self.request.prompt_length]:
            del gaps[in_prompt[-1]]
        return min(gaps, key=gaps.__getitem__)

    def is_due_to_share(self) -> bool:
        """Whether to leave a shared prefix, now that the confirmed tokens have been sent."""
        position, length = self.request.confirmed, self.request.prompt_length
        forgets, gain = position > self.config.forgets_after, position - self.last_shared
        if position > length:
            return forgets and gain >= REPLY_STRIDE
        stride = max(STRIDE, length // _MAX_STRIDES) if forgets else 1
        return gain >= (1 if position in self.stops else stride)

    def record_shared(self, prefix: Prefix) -> Prefix | None:
        """Note a shared prefix. Returns an earlier one of the reply, if that can now go."""
        self.last_shared = prefix.length
        if (reply := prefix.length - self.request.prompt_length) > 0:
            self.recent.append(prefix)
        if len(self.recent) <= 2:
            return None
        oldest = self.recent.pop(0)
        if self.recent[0].length - self.last_lasting <= max(STRIDE, reply // 4):
            return oldest
        self.last_lasting = oldest.length
        return None


class CacheManager:
    """Admits requests into the ranks' memory, and puts the state they leave in the prefix cache."""

    def __init__(self, parallel: int, config: CacheConfig) -> None:
        self._parallel, self.config = parallel, config
        self.provenance = Provenance()
        self.refused: list[tuple[Request, InputError]] = []  # for the engine to take out and fail
        self._table, self._arrivals = SequenceTable(), count()
        self._waiting: list[RequestCacheState] = []  # in order of arrival
        self._running: dict[Request, RequestCacheState] = {}
        self._is_full = False  # so admitting is useless until something is freed
        self.set_budget(None)

    @property
    def pending(self) -> bool:
        """Whether a batch is due even with no spans."""
        return self._table.pending or self.transfers.pending

    def set_budget(self, budget: Budget | None) -> None:
        """Begin with a ring that holds nothing. Without a budget, memory has no limit."""
        self.has_budget = budget is not None
        self._table.reset()
        self.cache = PrefixCache(self._table, budget or Budget(), self.config.prefix_cache)
        self.transfers = StateTransfers(self._table, self.cache, self._retry_admission)

    def set_provenance(self, provenance: Provenance) -> None:
        """Name the ring's codecs. State that came through others is not reused."""
        if provenance != self.provenance:
            self.provenance = provenance
            self.cache.drop_all()
            self.transfers.invalidate()
            for state in self._running.values():
                state.is_stale = True

    def reset(self) -> None:
        """The ranks have lost their state. Whatever ran waits again."""
        for state in self._running.values():
            self._enqueue(state)
        self._running, self._is_full = {}, False
        self.transfers.fail()
        self.set_budget(None)

    def salt(self, solo: bool, rope_excess: int, user: str) -> CacheSalt:
        solo_differs = self.config.prefix_cache and self.provenance.experts is not None
        return CacheSalt(solo and solo_differs, rope_excess, user)

    def add(self, request: Request) -> None:
        self._enqueue(RequestCacheState(request, self.config, next(self._arrivals)))

    def remove(self, request: Request) -> None:
        """End a request, finished or not."""
        if state := self._running.get(request):
            self._release(state, keeps_state=True)
        else:
            self._waiting = [one for one in self._waiting if one.request is not request]
            self._retry_admission()

    def preempt(self) -> list[Request]:
        """Give the running requests room to grow. Returns those that lost their state, and wait.

        Another needs their memory, or they have grown to a length with another rope.
        """
        preempted = []
        for request, state in list(self._running.items()):
            length = len(request.tokens)
            if state.reservation and length > request.rope_limit:
                preempted.append(self._preempt(state))
            while state.reservation and not self._grow(state, length + MAX_DRAFT_TOKENS):
                youngest = max(self._running.values(), key=lambda one: one.arrival)
                preempted.append(self._preempt(youngest))
        return preempted

    def admit(self) -> list[Request]:
        """Start the waiting requests that have room, and return them."""
        admitted: list[Request] = []
        self._is_full = self._is_full or not self.transfers.admit()
        index = 0  # a request that waits for another's prefix keeps its place
        while not self._is_full and index < len(self._waiting):
            if len(self._running) + index >= self._parallel:
                return admitted + self._admit_other_groups()
            state = self._waiting[index]
            if self._awaits_prefix(state):
                index += 1
            elif self._start(state):
                admitted.append(state.request)
        return admitted

    def next_stop(self, request: Request) -> int:
        """The position at which the request's next chunk must end, if it gets so far."""
        return self._running[request].next_stop()

    def batch(self, spans: dict[Request, Span]) -> Batch:
        """A batch of the spans, with the forks, releases and commits that are due. Send it."""
        for request, span in spans.items():
            self._commit(self._running[request], min(span.start, request.confirmed))
        batch = self._table.batch(tuple(spans.values()))
        if self.config.rope:
            scaled = (Excess(one.sequence, one.rope_excess) for one in spans if one.rope_excess)
            batch = batch._replace(rope_excess=tuple(scaled))
        self.transfers.sent(batch)
        if self.config.prefix_cache:
            for request in spans:
                state = self._running[request]
                state.may_hold_drafts = request.unsent < 0
                if state.is_due_to_share():
                    self._share(state)  # its fork rides with the next batch
        return batch

    def _salt_of(self, request: Request) -> CacheSalt:
        return self.salt(request.solo, request.rope_excess, request.user)

    def _reusable(self, request: Request, position: int) -> int:
        """How much of the state up to `position` is the same as those tokens give in a prompt."""
        if self.config.prefix_cache and self.provenance.replies_differ:
            return min(position, request.prompt_length)
        return position

    def _retry_admission(self) -> None:
        self._is_full = False

    def _enqueue(self, state: RequestCacheState) -> None:
        request, state.reservation = state.request, None
        if rope := self.config.rope:
            request.rope_excess = rope.excess(request.prompt_length, len(request.tokens))
            later = rope.excess(request.prompt_length, rope.original_context + 1)
            request.rope_limit = rope.original_context if later > request.rope_excess else math.inf
        insort(self._waiting, state, key=lambda one: one.arrival)

    def _admit_other_groups(self) -> list[Request]:
        """One group may take every place, so up to `parallel` groups always have one each."""
        admitted: list[Request] = []
        if len(self._running) >= self._parallel:
            groups = {request.group or request for request in self._running}
            for state in list(self._waiting):
                if self._is_full or len(groups) >= self._parallel:
                    break
                group = state.request.group or state.request
                if group not in groups and not self._awaits_prefix(state) and self._start(state):
                    admitted.append(state.request)
                    groups.add(group)
        return admitted

    def _wanted_from_cache(self, request: Request) -> list[int]:
        """The tokens whose state may be reused. A position whose logits are needed is computed."""
        return request.keys[: self._reusable(request, request.first_wanted)]

    def _awaits_prefix(self, state: RequestCacheState) -> bool:
        """Whether to wait for an older request, which is about to compute much of the same."""
        if not self.config.prefix_cache:
            return False
        if state.awaits:
            older, position = state.awaits
            if older.reservation and older.request.confirmed < position:
                return True
            state.awaits = None
        tokens, salt = self._wanted_from_cache(state.request), self._salt_of(state.request)
        furthest = self.cache.find(tokens, salt, state.request.pin).position + MIN_GAIN - 1
        forgets_after = self.config.forgets_after
        for request, older in self._running.items():
            length, is_alike = request.prompt_length, self._salt_of(request) == salt
            if is_alike and not older.is_stale and older.arrival < state.arrival:
                shared = min(common_length(request.keys, tokens), length)
                if shared > forgets_after:
                    shared = min(shared, max(length - TAIL, int(forgets_after)))
                if shared > max(furthest, request.confirmed):
                    state.awaits, furthest = (older, shared), shared
        if state.awaits and state.awaits[0].request.prompt_length > forgets_after:
            state.awaits[0].stops.add(furthest)
        return state.awaits is not None

    def _start(self, state: RequestCacheState) -> bool:
        """Run a waiting request. If that fails, it is refused or the memory is marked as full."""
        request, cache = state.request, self.cache
        match = cache.find(self._wanted_from_cache(request), self._salt_of(request), request.pin)
        reservation = self._first_reservation(request, match)
        if not cache.budget.allows(reservation):  # it may need less without the prefix
            match = Match()
            reservation = self._first_reservation(request, match)
        if not cache.budget.allows(reservation):
            self._waiting.remove(state)
            error = too_large(len(request.tokens), cache.budget, reservation)
            self.refused.append((request, error))
            return False
        if not cache.can_reserve(reservation):
            self._is_full = True
            return False
        self._waiting.remove(state)
        self._running[request] = state
        state.begin(match, reservation)
        request.start(cache.sequence_from(match, request.pin), match.position)
        cache.reserve(reservation, request.pin)  # after the fork, whose source this may evict
        if request.pin and request.reused and self.config.prefix_cache:
            self._share(state)  # for others, since the turn may have taken the prefix for itself
        return True

    def _first_reservation(self, request: Request, match: Match) -> Reservation:
        pages, commits_late = list[object](), request.pin is not None
        if source := match.prefix:
            pages = source.reservation.pages
            # Until its first commit, a fork holds the source's uncommitted positions.
            commits_late |= source.length > max(source.committed, self.config.forgets_after)
        pages = forked(pages, match.position, len(request.tokens) + MAX_DRAFT_TOKENS)
        return self.cache.budget.running(pages, commits_late)

    def _grow(self, state: RequestCacheState, positions: int) -> bool:
        """Whether a running request has, or has now got, the memory for so many positions."""
        old, pin, cache = state.reservation, state.request.pin, self.cache
        assert old
        if (reserved := len(old.pages) * PAGE_TOKENS) >= positions:
            return True
        new = cache.budget.running(forked(old.pages, reserved, positions), pin is not None)
        cache.free(old)
        state.reservation = new if cache.can_reserve(new) else old
        cache.reserve(state.reservation, pin)
        return state.reservation is new

    def _commit(self, state: RequestCacheState, start: int) -> None:
        """Commit what may be, along with the request's span from `start`."""
        request, position = state.request, state.next_commit(start)
        if position is None:
            return
        if request.pin:
            place = Place.PROMPT if state.committed < request.prompt_length else Place.REPLY
            self._pin_fork(state, state.length_to_pin(start), place)
            if len(pinned := self.cache.pinned(request.pin)) > MAX_PINNED:
                self.cache.drop(state.least_useful(pinned))
        state.committed = position
        self._table.commit(request.sequence, position)

    def _share(self, state: RequestCacheState) -> None:
        """Leave a shared prefix of the request's confirmed tokens."""
        request, budget, length = state.request, self.cache.budget, state.request.confirmed
        if state.is_stale or self._reusable(request, length) < length:
            return
        assert state.reservation
        sequence = self._table.fork(request.sequence, length)
        committed = length if length > self.config.forgets_after else 0
        if committed > state.committed:
            self._table.commit(sequence, committed)
        # A scan that has run past the position leaves rows to replay.
        rows = budget.rows(length, request.pin is not None) if state.may_hold_drafts else 0
        pages = forked(state.reservation.pages, length, length)
        reservation = budget.prefix(pages, committed, 1, rows)
        prefix = Prefix(sequence, self._salt_of(request), committed, length, reservation)
        self.cache.insert(request.keys[:length], prefix)
        if needless := state.record_shared(prefix):
            self.cache.drop(needless)

    def _pin_fork(self, state: RequestCacheState, length: int, place: Place) -> None:
        """Pin a fork of a turn's first `length` positions, or of as many as can be reused."""
        length = self._reusable(state.request, length)
        if length >= max(state.committed, 1) and not state.is_stale:
            sequence = self._table.fork(state.request.sequence, length)
            self._pin(state, sequence, length, length, place)

    def _pin(
        self, state: RequestCacheState, sequence: int, length: int, held: int, place: Place
    ) -> None:
        """Pin a sequence of a turn's first `length` tokens, which may hold `held` positions."""
        request, budget, salt = state.request, self.cache.budget, self._salt_of(state.request)
        assert state.reservation
        pages, rows = forked(state.reservation.pages, length, held), budget.rows(held, True)
        reservation = budget.prefix(pages, state.committed, MAX_STATES, rows)
        prefix = Prefix(sequence, salt, state.committed, length, reservation, request.pin, place)
        self.cache.insert(request.keys[:length], prefix)

    def _preempt(self, state: RequestCacheState) -> Request:
        self._release(state, keeps_state=False)
        self._enqueue(state)
        return state.request

    def _release(self, state: RequestCacheState, keeps_state: bool) -> None:
        request, length = state.request, state.request.confirmed
        assert state.reservation
        del self._running[request]
        self.cache.free(state.reservation)
        keeps_state = keeps_state and length > 0 and not state.is_stale
        if keeps_state and request.pin and self._reusable(request, length) == length:
            # The sequence itself is pinned, with any drafts, so that a codec's state lives on.
            self._pin(state, request.sequence, length, length + MAX_DRAFT_TOKENS, Place.END)
        else:
            if keeps_state and request.pin:
                self._pin_fork(state, length, Place.END)
            elif keeps_state and self.config.prefix_cache and length > request.reused:
                self._share(state)
            self._table.release(request.sequence)
        state.reservation = None
        self._retry_admission()
