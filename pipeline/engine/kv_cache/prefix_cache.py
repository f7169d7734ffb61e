"""What the ranks hold and what it takes: running requests, kept prefixes, idle conversations."""

from collections import defaultdict

from .budget import Budget, Reservation, Usage, forked
from .radix_tree import Match, Prefix, RadixTree
from .sequences import CacheSalt, History, SequenceTable

MAX_PREFIXES = 512  # since one that shares all its pages costs next to nothing


class PrefixCache:
    """Only what is `taken` cannot be evicted."""

    def __init__(self, table: SequenceTable, budget: Budget) -> None:
        self._table, self.budget = table, budget
        self._all, self._taken, self._kept = Usage(budget), Usage(budget), Usage(budget)
        self._trees: defaultdict[CacheSalt, RadixTree] = defaultdict(RadixTree)
        self._prefixes: dict[Prefix, RadixTree] = {}  # the least recently used first
        self._idle: dict[History, Reservation] = {}  # likewise

    @property
    def held(self) -> list[int]:
        """At most this many bytes, by rank."""
        return self.budget.bytes(self._all.counts)

    def can_take(self, reservation: Reservation) -> bool:
        limits = self.budget.limits if self._taken.reservations else self.budget.lone_limits
        return self._taken.has_room_for(reservation, limits)

    def take(self, reservation: Reservation) -> None:
        """Count it, and evict to make room."""
        self._taken.add(reservation)
        self._all.add(reservation)
        while not self._all.is_within(self.budget.limits) and (self._prefixes or self._idle):
            if self._prefixes:
                self.drop(next(iter(self._prefixes)))
            else:
                self.forget(next(iter(self._idle)))

    def give_back(self, reservation: Reservation) -> None:
        self._taken.remove(reservation)
        self._all.remove(reservation)

    def rest(self, history: History, reservation: Reservation) -> None:
        """A conversation waits for its next turn, with what it has just given back."""
        self._idle[history] = reservation
        self._all.add(reservation)

    def reservation_of(self, history: History) -> Reservation | None:
        return self._idle.get(history)

    def wake(self, history: History) -> None:
        if reservation := self._idle.pop(history, None):
            self._all.remove(reservation)

    def forget(self, history: History) -> None:
        self.wake(history)
        self._table.forget(history)

    def find(self, tokens: list[int], salt: CacheSalt) -> Match:
        return self._trees[salt].find(tokens)

    def use(self, match: Match) -> None:
        """Matching just a prefix's start says little about the rest, so that does not count."""
        if match.prefix and 2 * match.position >= match.prefix.length:
            self._prefixes[match.prefix] = self._prefixes.pop(match.prefix)

    def keep(
        self, tokens: list[int], salt: CacheSalt, source: int, pages: list[object], rows: int
    ) -> Prefix | None:
        """Fork a sequence that begins with `tokens`, unless they are kept or there is no room."""
        length, tree, budget = len(tokens), self._trees[salt], self.budget
        if (match := tree.find(tokens)).position == length:
            self.use(match)
            return None
        is_open = length <= self._table.forgets_after
        reservation = budget.kept(forked(pages, length, length), 0 if is_open else length, rows)
        if not Usage(budget, [reservation]).is_within(budget.kept_limits):
            return None
        if not self._taken.has_room_for(reservation, budget.limits):
            return None
        prefix = Prefix(self._table.fork(source, length), length, is_open, reservation)
        if not is_open:
            self._table.commit(prefix.sequence, length)
        self._prefixes[prefix] = tree
        self._kept.add(reservation)
        self._all.add(reservation)
        for useless in tree.add(tokens, prefix):
            self.drop(useless)
        while self._prefixes and (
            len(self._prefixes) > MAX_PREFIXES
            or not self._kept.is_within(budget.kept_limits)
            or not self._all.is_within(budget.limits)
        ):
            self.drop(next(iter(self._prefixes)))
        return prefix

    def drop(self, prefix: Prefix) -> None:
        if tree := self._prefixes.pop(prefix, None):
            tree.remove(prefix)
            self._kept.remove(prefix.reservation)
            self._all.remove(prefix.reservation)
            self._table.release(prefix.sequence)

    def evict_all(self) -> None:
        for prefix in list(self._prefixes):
            self.drop(prefix)
        for history in list(self._idle):
            self.forget(history)
