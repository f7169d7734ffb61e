"""One layer's experts, run by a rank and its peers at once.

Each peer holds a fixed range of ids. Where the rank has its own copy, it cuts that range for each
batch, and keeps the part below the cut. Exact sums are the same for any cut, so the cut can follow
the measured speeds. For a few tokens between native ops, the C does all this by itself.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.expert_exchange import MAX_TOKENS, run_shared
from pipeline.kernels.interface import Array, Floats, Routes
from pipeline.model.experts import ExpertStore, ResidentExperts, join, partial_sum, subtrees
from pipeline.model.loader import Loader

from .link import Job, Link, Sums, experts_of, most_rows

_WORTH_SELECTING = 0.9  # a peer that needs less than this share of the rows gets only those
_TAKING_S = 1e-4  # to take an answer that is already there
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


@dataclass
class Sharing:
    """The settings and measurements that all of a rank's shared layers have in common."""

    keeps_copy: bool  # the rank has every expert in memory, so it runs a part of each peer's
    adapts: Callable[[Link], bool]  # whether timings may move the cut
    solo: NDArray[np.bool_] | None = None  # which rows of the batch are solo; None if none is
    solo_wanted: NDArray[np.bool_] | None = None  # the same in the model's last layer
    in_c: bool = False  # this batch's jobs go over the links' exchanges
    may_be_in_c: bool = True  # every shared layer has its own copy in the memory of the native ops
    used: bool = False  # a peer has computed for this batch
    paces: dict[tuple[Link, int], Pace] = field(default_factory=lambda: defaultdict(Pace))


class _Sent(NamedTuple):
    """A job that a peer is running."""

    link: Link
    job: Job
    rows: NDArray[np.intp] | None  # the batch's rows that the job has; None for all
    uses: int  # how many pairs of a token and an expert it has
    pace: Pace
    at: float


class SharedExperts:
    """The ExpertStore of a layer whose experts a rank shares with its peers.

    `own` has every expert, in memory or on disk, and runs whatever no peer does.
    """

    def __init__(
        self, load: Loader, layer: int, own: ExpertStore, links: Sequence[Link], sharing: Sharing
    ) -> None:
        self._ops, self._layer, self._is_last = load.ops, layer, layer == load.config.layers - 1
        self._count = experts_of(load.config, layer).count
        self._own, self._links, self._sharing = own, links, sharing
        self._in_c = own.in_c if isinstance(own, ResidentExperts) else None
        sharing.may_be_in_c &= self._in_c is not None

    def replays(self) -> bool:
        return self._sharing.in_c

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        if self._sharing.keeps_copy:  # or it would read from disk what the peer is about to run
            self._own.foresee(choose)

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        rows, sharing = len(h), self._sharing
        if sharing.in_c and self._in_c and only is None and 0 < rows <= MAX_TOKENS:
            peers = [
                (link.exchange, link.held[self._layer]) for link in self._links if link.exchange
            ]
            return run_shared(self._in_c, self._layer, peers, h, routes, add_to)
        solo = sharing.solo_wanted if self._is_last else sharing.solo
        alone = solo is not None and solo.all()
        if alone or only is not None or not rows or not any(link.lease for link in self._links):
            return self._own.run(h, routes, add_to, only)
        most = most_rows(h.shape[1])
        if solo is None and rows <= most:
            return self._share(h, routes, add_to)
        shared = np.arange(rows) if solo is None else np.flatnonzero(~solo)
        ops, x = self._ops, np.empty(tuple(h.shape), np.float32)
        ids, weights = ops.download_ids(routes), ops.download(routes.weights)

        def run_rows(
            chosen: NDArray[np.intp], run: Callable[[Array, Routes, Array], Array]
        ) -> None:
            some = chosen.tolist()
            own_routes = ops.upload_routes(ids[chosen], weights[chosen])
            x[chosen] = ops.download(run(ops.select(h, some), own_routes, ops.select(add_to, some)))

        for first in range(0, len(shared), most):
            run_rows(shared[first : first + most], self._share)
        if solo is not None and solo.any():
            run_rows(np.flatnonzero(solo), self._own.run)
        return ops.upload(x)

    def _share(self, h: Array, routes: Routes, add_to: Array) -> Array:
        """Send each peer its part, run the rest here meanwhile, and add up all the partial sums."""
        ops, count = self._ops, self._count
        chosen, weights = ops.download_ids(routes), ops.download(routes.weights)
        whole = Job(self._layer, (), ops.download(h), chosen, weights)
        below = [0, *np.bincount(chosen.ravel(), minlength=count).cumsum().tolist()]
        sent: list[_Sent] = []
        kept: list[range] = []
        for link in self._links:  # their ranges of experts ascend, and leave no gap
            held = link.held[self._layer]
            cut, one = self._send(link, whole, below)
            if one:
                sent.append(one)
            start = kept.pop().start if kept and kept[-1].stop == held.start else held.start
            kept.append(range(start, cut))

        began = time.perf_counter()
        parts = [
            (subtree, partial_sum(ops, self._own, h, routes, subtree))
            for ids in kept
            for subtree in used_subtrees(ids, count, below)
        ]
        own_s = time.perf_counter() - began
        own_uses = below[-1] - sum(one.uses for one in sent)
        for one in sent:
            if sums := one.link.receive():
                self._learn(one, sums, own_s, own_uses)
                values = [_for_all_rows(values, one.rows, whole) for values in sums.values]
            else:
                values = [partial_sum(ops, self._own, h, routes, tree) for tree in one.job.subtrees]
            parts += zip(one.job.subtrees, values, strict=True)
        return ops.upload(join(parts, ops.download(add_to)))

    def _send(self, link: Link, whole: Job, below: list[int]) -> tuple[int, _Sent | None]:
        """The first expert that this peer runs, and its job, if it gets one."""
        held, rows, sharing = link.held[self._layer], len(whole.ids), self._sharing
        if not link.lease or below[held.start] == below[held.stop]:
            return held.stop, None
        pace, cut = sharing.paces[link, rows.bit_length()], held.start
        if sharing.keeps_copy:
            cut = pace.cut(held, self._count, below, rows, len(self._links))
        job = whole._replace(subtrees=used_subtrees(range(cut, held.stop), self._count, below))
        chosen = None
        if rows > 1:
            needed = np.flatnonzero(((job.ids >= cut) & (job.ids < held.stop)).any(axis=1))
            if len(needed) < _WORTH_SELECTING * rows:
                chosen = needed
                h, ids, weights = job.h[needed], job.ids[needed], job.weights[needed]
                job = job._replace(h=h, ids=ids, weights=weights)
        if not link.send(job):
            return held.stop, None
        uses = below[held.stop] - below[cut]
        return cut, _Sent(link, job, chosen, uses, pace, time.perf_counter())

    def _learn(self, sent: _Sent, sums: Sums, own_s: float, own_uses: int) -> None:
        self._sharing.used = True
        trip_s = time.perf_counter() - sent.at
        if self._sharing.adapts(sent.link) and 0 < sums.compute_s < trip_s:
            sent.pace.learn(
                own_s / own_uses if own_uses else None,
                sums.compute_s / sent.uses,
                trip_s - sums.compute_s,
                sums.waited_s > _TAKING_S + 0.05 * own_s,
                len(sent.job.h),
                len(sent.job.subtrees),
            )


def _for_all_rows(sums: Floats, rows: NDArray[np.intp] | None, whole: Job) -> Floats:
    """A peer's sums, with a row for each of the batch's."""
    if rows is None:
        return sums
    values = np.full(whole.h.shape, -0.0, np.float32)  # x + -0.0 is x
    values[rows] = sums
    return values
