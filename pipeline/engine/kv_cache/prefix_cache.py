"""The prefix cache: all state that outlives a request, and the memory that is left for it.

A prefix is either pinned by a conversation or shared. Shared prefixes are evicted first, and exist
only under --prefix-cache. Without that option, a pinned prefix serves only its own conversation.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.engine.request import Pin

from .budget import Budget, Reservation, Usage
from .radix_tree import CacheSalt, Match, Place, Prefix, RadixTree

MAX_SHARED = 512  # prefixes, since one that shares all its pages costs next to nothing


class SequenceTable:
    """Gives out sequence ids, and collects forks, releases and commits for the next batch."""

    def __init__(self) -> None:
        self._sequence_ids = count()
        self.reset()

    def reset(self) -> None:
        """Begin with a new ring, which holds nothing."""
        self._forks: list[Fork] = []
        self._released: list[int] = []
        self._commits: list[Commit] = []
        self._batch_ids = count()

    @property
    def pending(self) -> bool:
        return bool(self._forks or self._released)

    def new_sequence(self) -> int:
        return next(self._sequence_ids)

    def fork(self, source: int, length: int) -> int:
        """A new sequence. The source's spans up to `length` must be in earlier batches."""
        target = self.new_sequence()
        self._forks.append(Fork(source, target, length))
        return target

    def commit(self, sequence: int, position: int) -> None:
        self._commits.append(Commit(sequence, position))

    def release(self, sequence: int) -> None:
        self._released.append(sequence)
        self._commits = [commit for commit in self._commits if commit.sequence != sequence]

    def batch(self, spans: tuple[Span, ...]) -> Batch:
        released, forks, commits = tuple(self._released), tuple(self._forks), tuple(self._commits)
        self._released, self._forks, self._commits = [], [], []
        return Batch(next(self._batch_ids), spans, released, forks=forks, commits=commits)


class PrefixCache:
    """Owns the prefixes' sequences, and evicts them to make room for what is reserved."""

    def __init__(self, table: SequenceTable, budget: Budget, is_sharing: bool) -> None:
        self._table, self.budget, self._is_sharing = table, budget, is_sharing
        self._trees: defaultdict[CacheSalt, RadixTree] = defaultdict(RadixTree)
        self._shared: dict[Prefix, None] = {}  # the least recently used first
        self._pinned: dict[Pin, list[Prefix]] = {}  # likewise; each list is in order of position
        self._reserved = Usage(budget)  # by running requests and transfers, so never evicted
        self._shared_usage = Usage(budget)
        self._total = Usage(budget)

    def can_reserve(self, reservation: Reservation) -> bool:
        limits = self.budget.limits if self._reserved else self.budget.lone_limits
        return self._reserved.has_room_for(reservation, limits)

    def reserve(self, reservation: Reservation, pin: Pin | None = None) -> None:
        """Count the reservation, and evict to make room. `pin`'s own prefixes go last."""
        self._reserved.add(reservation)
        self._total.add(reservation)
        self._evict(pin)

    def free(self, reservation: Reservation) -> None:
        self._reserved.remove(reservation)
        self._total.remove(reservation)

    def find(self, tokens: list[int], salt: CacheSalt, pin: Pin | None) -> Match:
        return self._trees[salt].find(tokens, pin, own_only=not self._is_sharing)

    def tokens_of(self, prefix: Prefix) -> list[int]:
        return self._trees[prefix.salt].tokens_of(prefix)

    def pinned(self, pin: Pin | None) -> list[Prefix]:
        return list(self._pinned.get(pin, [])) if pin else []

    def end_of(self, pin: Pin) -> Prefix | None:
        """A conversation's whole state. None during a turn, or once it is evicted or lost."""
        return next((prefix for prefix in self.pinned(pin) if prefix.place is Place.END), None)

    def sequence_from(self, match: Match, pin: Pin | None) -> int:
        """A sequence for a request to go on in. Unpins the prefixes that its turn replaces."""
        source = match.prefix
        if not source:
            sequence = self._table.new_sequence()
        elif pin and source.pin is pin and match.position == source.length:
            # The turn takes the sequence itself, since a fork would empty a codec's state.
            sequence = source.sequence
            self._remove(source)
        else:
            sequence = self._table.fork(source.sequence, match.position)
            # Matching only a prefix's start says little about the rest, so that is no use of it.
            if source in self._shared and 2 * match.position >= source.length:
                self._shared[source] = self._shared.pop(source)
        if pin:
            self.unpin(pin, source.committed if source and source.pin is pin else 0)
        return sequence

    def insert(self, tokens: list[int], prefix: Prefix) -> None:
        """Take over a prefix of these tokens. It is released at once if it has no room or use."""
        self._trees[prefix.salt].add(tokens, prefix)
        self._total.add(prefix.reservation)
        if not prefix.pin:
            return self._share(prefix)
        self._pinned.setdefault(prefix.pin, []).append(prefix)
        if self._reserved.has_room_for(prefix.reservation, self._own_limits()):
            return self._evict(prefix.pin)
        return self.drop(prefix)

    def unpin(self, pin: Pin, start: int = 0) -> None:
        """Let go of the prefixes from position `start` on. The conversation's end is shared."""
        for prefix in self.pinned(pin):
            if prefix.committed < start:
                continue
            if self._is_sharing and prefix.place is Place.END:
                self._unlist(prefix)
                prefix.pin = None
                self._share(prefix)
            else:
                self.drop(prefix)

    def drop(self, prefix: Prefix) -> None:
        if prefix in self._trees[prefix.salt]:
            self._remove(prefix)
            self._table.release(prefix.sequence)

    def drop_all(self) -> None:
        for prefixes in [self._shared, *self._pinned.values()]:
            for prefix in list(prefixes):
                self.drop(prefix)

    def _share(self, prefix: Prefix) -> None:
        tree, budget, reservation = self._trees[prefix.salt], self.budget, prefix.reservation
        self._shared[prefix] = None
        self._shared_usage.add(reservation)
        if (
            tree.is_redundant(prefix)
            or not Usage(budget, [reservation]).is_within(budget.shared_limits)
            or not self._reserved.has_room_for(reservation, budget.limits)
        ):
            self.drop(prefix)
        else:
            for other in tree.superseded_by(prefix):
                self.drop(other)
            self._evict_shared()

    def _evict_shared(self) -> None:
        while self._shared and (
            len(self._shared) > MAX_SHARED
            or not self._shared_usage.is_within(self.budget.shared_limits)
            or not self._total.is_within(self.budget.limits)
        ):
            self.drop(next(iter(self._shared)))

    def _evict(self, in_use: Pin | None) -> None:
        self._evict_shared()
        if in_use in self._pinned:
            self._pinned[in_use] = self._pinned.pop(in_use)
        for pin, prefixes in list(self._pinned.items()):
            limits = self._own_limits() if pin is in_use else self.budget.limits
            for prefix in sorted(prefixes, key=lambda one: one.place):
                if self._total.is_within(limits):
                    return
                self.drop(prefix)

    def _own_limits(self) -> Sequence[float]:
        """The limits up to which a conversation in use keeps its prefixes, once all others go."""
        return self.budget.limits if len(self._reserved) > 1 else self.budget.lone_limits

    def _remove(self, prefix: Prefix) -> None:
        self._unlist(prefix)
        self._trees[prefix.salt].remove(prefix)
        self._total.remove(prefix.reservation)

    def _unlist(self, prefix: Prefix) -> None:
        if prefix.pin:
            self._pinned[prefix.pin].remove(prefix)
            if not self._pinned[prefix.pin]:
                del self._pinned[prefix.pin]
        else:
            del self._shared[prefix]
            self._shared_usage.remove(prefix.reservation)
