"""What the ranks hold and what it takes: running requests, kept prefixes, idle conversations."""

from collections import defaultdict

from ..history import Flavour, History, Ledger
from .budget import Budget, Holding, Tally, forked
from .tree import Match, Prefix, Tree

MAX_PREFIXES = 512  # since one that shares all its pages costs next to nothing


class Store:
    """Only what is `taken` cannot be evicted."""

    def __init__(self, ledger: Ledger, budget: Budget) -> None:
        self._ledger, self.budget = ledger, budget
        self._all, self._taken, self._kept = Tally(budget), Tally(budget), Tally(budget)
        self._trees: defaultdict[Flavour, Tree] = defaultdict(Tree)
        self._prefixes: dict[Prefix, Tree] = {}  # the least recently used first
        self._idle: dict[History, Holding] = {}  # likewise

    @property
    def held(self) -> list[int]:
        """At most this many bytes, by rank."""
        return self.budget.bytes(self._all.counts)

    def can_take(self, holding: Holding) -> bool:
        limits = self.budget.limits if self._taken.holdings else self.budget.lone_limits
        return self._taken.has_room_for(holding, limits)

    def take(self, holding: Holding) -> None:
        """Count it, and evict to make room."""
        self._taken.add(holding)
        self._all.add(holding)
        while not self._all.is_within(self.budget.limits) and (self._prefixes or self._idle):
            if self._prefixes:
                self.drop(next(iter(self._prefixes)))
            else:
                self.forget(next(iter(self._idle)))

    def give_back(self, holding: Holding) -> None:
        self._taken.remove(holding)
        self._all.remove(holding)

    def rest(self, history: History, holding: Holding) -> None:
        """A conversation waits for its next turn, with what it has just given back."""
        self._idle[history] = holding
        self._all.add(holding)

    def holding_of(self, history: History) -> Holding | None:
        return self._idle.get(history)

    def wake(self, history: History) -> None:
        if holding := self._idle.pop(history, None):
            self._all.remove(holding)

    def forget(self, history: History) -> None:
        self.wake(history)
        self._ledger.forget(history)

    def find(self, tokens: list[int], flavour: Flavour) -> Match:
        return self._trees[flavour].find(tokens)

    def use(self, match: Match) -> None:
        """Matching just a prefix's start says little about the rest, so that does not count."""
        if match.prefix and 2 * match.position >= match.prefix.length:
            self._prefixes[match.prefix] = self._prefixes.pop(match.prefix)

    def keep(
        self, tokens: list[int], flavour: Flavour, source: int, pages: list[object], rows: int
    ) -> Prefix | None:
        """Fork a sequence that begins with `tokens`, unless they are kept or there is no room."""
        length, tree, budget = len(tokens), self._trees[flavour], self.budget
        if (match := tree.find(tokens)).position == length:
            self.use(match)
            return None
        is_open = length <= self._ledger.forgets_after
        holding = budget.kept(forked(pages, length, length), 0 if is_open else length, rows)
        if not Tally(budget, [holding]).is_within(budget.kept_limits):
            return None
        if not self._taken.has_room_for(holding, budget.limits):
            return None
        prefix = Prefix(self._ledger.fork(source, length), length, is_open, holding)
        if not is_open:
            self._ledger.commit(prefix.sequence, length)
        self._prefixes[prefix] = tree
        self._kept.add(holding)
        self._all.add(holding)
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
            self._kept.remove(prefix.holding)
            self._all.remove(prefix.holding)
            self._ledger.release(prefix.sequence)

    def evict_all(self) -> None:
        for prefix in list(self._prefixes):
            self.drop(prefix)
        for history in list(self._idle):
            self.forget(history)
