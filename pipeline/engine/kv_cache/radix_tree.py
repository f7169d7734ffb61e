"""Kept prefixes by their tokens. A lookup costs the prompt's length, however many there are."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .budget import Reservation


@dataclass(eq=False)
class Prefix:
    """A sequence on the ranks that requests fork from."""

    sequence: int
    length: int
    is_open: bool  # nothing is committed, so it serves any position, and not just `length`
    reservation: Reservation


class Match(NamedTuple):
    prefix: Prefix | None = None
    position: int = 0  # from which a fork of it can go on
    common: int = 0  # the most tokens that any prefix has in common, within reach or not


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    edge: list[int]
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their edge's first token
    prefix: Prefix | None = None  # that ends here
    open_below: int = 0  # prefixes, its own included


def common_length(a: list[int], b: list[int]) -> int:
    """By halves, since comparing slices is many times quicker than a loop."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


class RadixTree:
    """A radix tree. Every leaf has a prefix."""

    def __init__(self) -> None:
        self._root = _Node(None, [])
        self._nodes: dict[Prefix, _Node] = {}

    def find(self, tokens: list[int]) -> Match:
        """The furthest position in `tokens` that a prefix can reach."""
        best: _Node | None = None
        position = common = 0
        for node, common, is_whole in self._path(tokens):
            if node.open_below or (is_whole and node.prefix):
                best, position = node, common
        while best and best.open_below and not (best.prefix and best.prefix.is_open):
            best = next(child for child in best.children.values() if child.open_below)
        return Match(best.prefix if best else None, position, common)

    def add(self, tokens: list[int], prefix: Prefix) -> list[Prefix]:
        """`find` must not reach the end of `tokens`. Returns the prefixes that it makes useless."""
        node, depth, passed = self._root, 0, list[_Node]()
        for node, depth, is_whole in list(self._path(tokens)):
            if not is_whole:
                node = self._split(node, depth - sum(len(one.edge) for one in passed))
            passed.append(node)
        if depth < len(tokens):
            node.children[tokens[depth]] = node = _Node(node, tokens[depth:])
        node.prefix, self._nodes[prefix] = prefix, node
        self._count(node, prefix.is_open)
        earlier = (one.prefix for one in passed if one.prefix and one is not node)
        return list(earlier) if prefix.is_open else []

    def remove(self, prefix: Prefix) -> None:
        node = self._nodes.pop(prefix)
        node.prefix = None
        self._count(node, -prefix.is_open)
        while (parent := node.parent) and not node.prefix and len(node.children) < 2:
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

    def _split(self, node: _Node, at: int) -> _Node:
        assert node.parent
        upper = _Node(node.parent, node.edge[:at], {node.edge[at]: node}, None, node.open_below)
        node.parent.children[node.edge[0]] = upper
        node.parent, node.edge = upper, node.edge[at:]
        return upper

    def _count(self, node: _Node | None, change: int) -> None:
        while node:
            node.open_below += change
            node = node.parent
