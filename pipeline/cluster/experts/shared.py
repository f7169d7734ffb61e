"""One layer's experts, run by a rank and its peers at once."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import Array, Floats, Ops, Routes
from pipeline.model.experts import ExpertStore, join, partial_sum

from .balance import Pace, used_subtrees
from .job import Job, most_rows
from .link import Link, Sums

_WORTH_SELECTING = 0.9  # a peer that needs less than this share of the rows gets only those
_TAKING_S = 1e-4  # to take an answer that is already there


@dataclass
class Sharing:
    """The settings and measurements that all of a rank's shared layers have in common."""

    keeps_copy: bool  # the rank has every expert in memory, so it runs a part of each peer's
    adapts: Callable[[Link], bool]  # whether timings may move the cut
    solo: NDArray[np.bool_] | None = None  # which rows of the batch are solo; None if none is
    solo_wanted: NDArray[np.bool_] | None = None  # the same in the model's last layer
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
        self,
        ops: Ops,
        layer: int,
        is_last: bool,
        count: int,
        own: ExpertStore,
        links: Sequence[Link],
        sharing: Sharing,
    ) -> None:
        self._ops, self._layer, self._is_last, self._count = ops, layer, is_last, count
        self._own, self._links, self._sharing = own, links, sharing

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        if self._sharing.keeps_copy:  # or it would read from disk what the peer is about to run
            self._own.foresee(choose)

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        rows, sharing = len(h), self._sharing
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
                job = job._replace(
                    h=job.h[needed], ids=job.ids[needed], weights=job.weights[needed]
                )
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
