"""How a layer's experts are divided between a rank and its peers.

Each peer holds a fixed range of ids. Where the rank has its own copy, it cuts that range for each
batch, and keeps the part below the cut. Exact sums are the same for any cut, so the cut can follow
the measured speeds.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from pipeline.model.experts import subtrees

_SUBTREE_COST = 0.3  # of a further partial sum of a token, in runs of one expert on that token
_DECAY = 0.8  # the weight of the past in a measured time


def deal(count: int, peers: int) -> list[range]:
    """Give the peers nearly equal ranges of a few subtrees each. Some ranges may be empty."""
    unit = _power_of_two(count // (4 * peers))
    edges = [round(count * i / peers / unit) * unit for i in range(peers)]
    return [range(*pair) for pair in pairwise([*edges, count])]


def used_subtrees(ids: range, count: int, below: Sequence[int]) -> tuple[range, ...]:
    """The subtrees of `ids` in use. `below[e]` counts the uses of the experts before e."""
    return tuple(tree for tree in _subtrees(ids, count) if below[tree.stop] > below[tree.start])


class Pace:
    """The speeds of a rank and one peer on batches of one size. They count as equal at first."""

    def __init__(self) -> None:
        self._own = self._peer = 1.0  # seconds for one expert on one token
        self._lag = 0.0  # seconds of a round trip with one sum, beyond the peer's computing
        self._measured = False

    def cut(self, held: range, count: int, below: Sequence[int], rows: int, peers: int) -> int:
        """The cut at which the later side ends soonest. The peer always gets some of the work."""
        own, peer, lag = self._own * peers, self._peer, self._lag
        extra = _SUBTREE_COST * rows * min(own, peer)
        first, last = below[held.start], below[held.stop]
        best, soonest = held.start, float("inf")
        for cut, kept, sent in _cuts(held, count):
            if (uses := below[cut]) == last:
                break
            peer_ends = (last - uses) * peer + lag * _trips(rows, sent)
            ends = max((uses - first) * own, peer_ends) + (kept + sent) * extra
            if ends < soonest:
                best, soonest = cut, ends
        return best

    def learn(
        self, own: float | None, peer: float, lag: float, waited: bool, rows: int = 1, sums: int = 1
    ) -> None:
        """`own` is None if the rank ran nothing. Unless it waited, `lag` is only an upper bound."""
        lag /= _trips(rows, sums)
        if not self._measured:
            self._own, self._peer, self._measured = own or peer, peer, True
        self._peer = _blend(self._peer, peer)
        self._own = _blend(self._own, own or min(self._own, peer))  # so that it tries again
        self._lag = _blend(self._lag, lag if waited else min(lag, self._lag / 2))


def _trips(rows: int, sums: int) -> float:
    """The length of a round trip against one with a single sum. Few rows cost only the delay."""
    return 1 + (sums - 1) * rows / (2 * rows + 64)


def _blend(old: float, new: float) -> float:
    return _DECAY * old + (1 - _DECAY) * new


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
