"""Who runs which of a layer's experts.

Each peer holds a fixed range of ids. Where the rank has its own copy, it cuts that range for each
batch, and keeps the part below the cut. Exact sums are the same for any cut, so it can follow the
measured speeds.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from pipeline.model.experts import subtrees

_SUBTREE_COST = 0.3  # of a further partial sum of a token, in runs of one expert on that token
_MEMORY = 0.8  # the weight of the past in a measured time


def deal(count: int, peers: int) -> list[range]:
    """Nearly equal ranges, each of a few subtrees. With more peers than experts, some are empty."""
    unit = _power_of_two(count // (4 * peers))
    edges = [round(count * i / peers / unit) * unit for i in range(peers)]
    return [range(*pair) for pair in pairwise([*edges, count])]


def used_subtrees(ids: range, count: int, below: Sequence[int]) -> tuple[range, ...]:
    """Those that any token uses. `below[e]` counts the uses of the experts before e."""
    return tuple(tree for tree in _subtrees(ids, count) if below[tree.stop] > below[tree.start])


class Pace:
    """How fast the two sides have been on batches of one size. Until measured, they are alike."""

    def __init__(self) -> None:
        self._own = self._far = 1.0  # seconds for one expert on one token
        self._lag = 0.0  # seconds of a round trip with one sum, beyond the peer's computing
        self._measured = False

    def cut(self, held: range, count: int, below: Sequence[int], rows: int, peers: int) -> int:
        """The cut at which the later side ends soonest. The peer always gets some of the work."""
        own, far, lag = self._own * peers, self._far, self._lag
        extra = _SUBTREE_COST * rows * min(own, far)
        first, last = below[held.start], below[held.stop]
        best, soonest = held.start, float("inf")
        for cut, kept, sent in _cuts(held, count):
            if (uses := below[cut]) == last:
                break
            there = (last - uses) * far + lag * _trips(rows, sent)
            ends = max((uses - first) * own, there) + (kept + sent) * extra
            if ends < soonest:
                best, soonest = cut, ends
        return best

    def learn(
        self, own: float | None, far: float, lag: float, waited: bool, rows: int = 1, sums: int = 1
    ) -> None:
        """`own` is None if the rank ran nothing. Unless it waited, `lag` is only an upper bound."""
        lag /= _trips(rows, sums)
        if not self._measured:
            self._own, self._far, self._measured = own or far, far, True
        self._far = _blend(self._far, far)
        self._own = _blend(self._own, own or min(self._own, far))  # so that it tries again
        self._lag = _blend(self._lag, lag if waited else min(lag, self._lag / 2))


def _trips(rows: int, sums: int) -> float:
    """The length of a round trip against one with a single sum. Few rows cost only the delay."""
    return 1 + (sums - 1) * rows / (2 * rows + 64)


def _blend(old: float, new: float) -> float:
    return _MEMORY * old + (1 - _MEMORY) * new


@cache
def _cuts(held: range, count: int) -> list[tuple[int, int, int]]:
    """Each possible cut, with the numbers of partial sums below and above it."""
    step = _power_of_two(len(held) // 8)
    cuts = {held.start, *range(-(-held.start // step) * step, held.stop, step)}

    def sums(start: int, stop: int) -> int:
        return len(_subtrees(range(start, stop), count))

    return [(cut, sums(held.start, cut), sums(cut, held.stop)) for cut in sorted(cuts)]


@cache
def _subtrees(ids: range, count: int) -> list[range]:
    return subtrees(ids, count) if ids else []


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
