"""The radix tree that finds prefixes by their tokens, in time that grows only with the prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from pipeline.engine.request import Pin

from .budget import Reservation


class CacheSalt(NamedTuple):
    """What a request's state depends on besides its tokens. Only the same salt can reuse it."""

    solo: bool = False  # it did without expert peers whose links are lossy
    rope_excess: int = 0
    user: str = ""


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
