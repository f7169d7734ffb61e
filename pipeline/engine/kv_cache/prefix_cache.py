"""The prefix cache: all state that outlives a request, and the memory that is left for it.

A prefix is either pinned by a conversation or shared. Shared prefixes are evicted first, and exist
only under --prefix-cache. Without that option, a pinned prefix serves only its own conversation.
A transfer takes a pinned prefix to a session's file, or makes one from it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.engine.request import Pin
from pipeline.errors import RingError

from .budget import Budget, Reservation, Usage

MAX_SHARED = 512  # prefixes, since one that shares all its pages costs next to nothing


class CacheSalt(NamedTuple):
    """What a request's state depends on besides its tokens. Only the same salt can reuse it."""

    solo: bool = False  # it did without expert peers whose links are lossy
    rope_excess: int = 0


class Place(IntEnum):
    """Where in its conversation a pinned prefix was made. The lowest is evicted first."""

    REPLY = 0
    PROMPT = 1
    END = 2


@dataclass(eq=False)
class Prefix:
    """A sequence on the ranks that a request can fork at any position from `committed` on."""

    sequence: int
    salt: CacheSalt
    committed: int
    length: int
    reservation: Reservation
    pin: Pin | None = None
    place: Place = Place.END


class Match(NamedTuple):
    """The prefix that takes a prompt furthest."""

    prefix: Prefix | None = None
    position: int = 0  # from which a fork of it can go on
    common: int = 0  # the most tokens that any prefix has in common, within reach or not


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    edge: list[int]
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their edge's first token
    ending: list[Prefix] = field(default_factory=list)  # the prefixes that end here
    passing: list[Prefix] = field(default_factory=list)  # those that end here or further down


def common_length(a: list[int], b: list[int]) -> int:
    """The length of the common start. It bisects, since comparing slices beats a loop by far."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


class RadixTree:
    """The prefixes of one cache salt. Every leaf has a prefix."""

    def __init__(self) -> None:
        self._root = _Node(None, [])
        self._nodes: dict[Prefix, _Node] = {}

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix in self._nodes

    def find(self, tokens: list[int], pin: Pin | None, own_only: bool) -> Match:
        """The furthest position in `tokens` that a prefix can reach. `pin`'s own win a tie."""
        path = list(self._path(tokens))
        common = path[-1][1] if path else 0
        for node, depth, _ in reversed(path):
            usable = [prefix for prefix in node.passing if prefix.committed <= depth]
            own = [prefix for prefix in usable if prefix.pin is pin]
            if candidates := own if own or own_only else usable:
                nearest = min(candidates, key=lambda one: (depth - one.committed, one.length))
                return Match(nearest, depth, common)
        return Match(None, 0, common)

    def tokens_of(self, prefix: Prefix) -> list[int]:
        nodes = reversed(list(_upwards(self._nodes[prefix])))
        return [token for node in nodes for token in node.edge]

    def is_redundant(self, prefix: Prefix) -> bool:
        """Whether an unpinned prefix serves every position that this one does, and more."""
        return any(
            other.committed < prefix.committed or other.length > prefix.length
            for other in self._nodes[prefix].passing
            if not other.pin and other.committed <= prefix.committed
        )

    def superseded_by(self, prefix: Prefix) -> list[Prefix]:
        """The other unpinned prefixes that serve no position that this one does not."""
        return [
            other
            for node in _upwards(self._nodes[prefix])
            for other in node.ending
            if other is not prefix and not other.pin and other.committed >= prefix.committed
        ]

    def add(self, tokens: list[int], prefix: Prefix) -> None:
        node, depth = self._root, 0
        for child, reached, is_whole in list(self._path(tokens)):
            node = child if is_whole else _split(child, reached - depth)
            depth = reached
        if depth < len(tokens):
            leaf = _Node(node, tokens[depth:])
            node.children[tokens[depth]] = leaf
            node = leaf
        self._nodes[prefix] = node
        node.ending.append(prefix)
        for above in _upwards(node):
            above.passing.append(prefix)

    def remove(self, prefix: Prefix) -> None:
        node = self._nodes.pop(prefix)
        node.ending.remove(prefix)
        for above in _upwards(node):
            above.passing.remove(prefix)
        while (parent := node.parent) and not node.ending and len(node.children) < 2:
            if node.children:
                (child,) = node.children.values()
                child.parent, child.edge = parent, node.edge + child.edge
                parent.children[node.edge[0]] = child
                return
            del parent.children[node.edge[0]]
            node = parent

    def _path(self, tokens: list[int]) -> Iterator[tuple[_Node, int, bool]]:
        """Each node that `tokens` enter, how many of them match so far, and if all its edge did."""
        node, depth = self._root, 0
        while depth < len(tokens) and (child := node.children.get(tokens[depth])):
            part = tokens[depth : depth + len(child.edge)]
            if part != child.edge:
                yield child, depth + common_length(part, child.edge), False
                return
            node, depth = child, depth + len(part)
            yield node, depth, True


def _upwards(node: _Node) -> Iterator[_Node]:
    """The node and its ancestors, without the root."""
    while node.parent:
        yield node
        node = node.parent


def _split(node: _Node, at: int) -> _Node:
    """Cut the node's edge in two. Returns the new node above it."""
    assert node.parent
    upper = _Node(node.parent, node.edge[:at], {node.edge[at]: node}, [], list(node.passing))
    node.parent.children[node.edge[0]] = upper
    node.parent, node.edge = upper, node.edge[at:]
    return upper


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


class StateLostError(RingError):
    """The ranks do not hold the state: it was evicted, or the ring or its codecs have changed."""


@dataclass(eq=False)
class StateTransfer:
    """One save or load. Once it is `ready`, the ranks may be asked for `sequence`, or given it."""

    sequence: int
    reservation: Reservation
    ready: Future[None] = field(default_factory=Future)
    batch: int | None = None  # the id of the batch that has to come back first
    is_void: bool = False  # the ring or its codecs have changed

    def check(self) -> None:
        if self.is_void:
            raise StateLostError


class StateTransfers:
    """Reserves memory for the transfers of one ring. It belongs to the compute thread.

    `on_change` is called when it is worth trying again to admit whatever waits for memory.
    """

    def __init__(
        self, table: SequenceTable, cache: PrefixCache, on_change: Callable[[], None]
    ) -> None:
        self._table, self._cache, self._on_change = table, cache, on_change
        self._waiting: deque[StateTransfer] = deque()  # for memory
        self._open: list[StateTransfer] = []

    @property
    def pending(self) -> bool:
        return any(transfer.batch is None for transfer in self._open)

    def begin_saving(self, prefix: Prefix) -> StateTransfer:
        """The fork cuts off any drafts, and shares the prefix's memory even if that is evicted."""
        sequence = self._table.fork(prefix.sequence, prefix.length)
        self._open.append(transfer := StateTransfer(sequence, prefix.reservation))
        self._cache.reserve(prefix.reservation, prefix.pin)
        return transfer

    def begin_loading(self, reservation: Reservation) -> StateTransfer:
        self._waiting.append(transfer := StateTransfer(self._table.new_sequence(), reservation))
        self._on_change()
        return transfer

    def fork(self, transfer: StateTransfer, length: int) -> int:
        """A sequence with the loaded state, which outlasts the transfer."""
        transfer.check()
        return self._table.fork(transfer.sequence, length)

    def end(self, transfer: StateTransfer) -> None:
        if transfer in self._waiting:
            self._waiting.remove(transfer)
        elif transfer in self._open:
            self._open.remove(transfer)
            self._cache.free(transfer.reservation)
            self._table.release(transfer.sequence)
        self._on_change()

    def admit(self) -> bool:
        """Whether every load has its memory. Loads go ahead of the requests that wait."""
        while self._waiting and self._cache.can_reserve(self._waiting[0].reservation):
            self._open.append(transfer := self._waiting.popleft())
            self._cache.reserve(transfer.reservation)
        return not self._waiting

    def sent(self, batch: Batch) -> None:
        for transfer in self._open:
            if transfer.batch is None:
                transfer.batch = batch.id

    def returned(self, batch: Batch) -> None:
        for transfer in self._open:
            if transfer.batch == batch.id:
                transfer.ready.set_result(None)

    def invalidate(self) -> None:
        for transfer in (*self._waiting, *self._open):
            transfer.is_void = True

    def fail(self) -> None:
        """The ranks hold nothing any more."""
        self.invalidate()
        for transfer in (*self._waiting, *self._open):
            if not transfer.ready.done():
                transfer.ready.set_exception(StateLostError())
