"""Means with their errors, paired intervals, and Pareto fronts."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MIN_PAIRS = 6  # with fewer, even pairs that all agree may well be chance
_BLOCKS_IN_A_WINDOW = 8
_RESAMPLES = 4000


class GroupedMean:
    """The sum of all totals over the sum of all sizes. Only the groups count as independent."""

    def __init__(self) -> None:
        self.groups = 0
        self.total = self.size = 0.0
        self._total_total = self._total_size = self._size_size = 0.0  # sums of products

    def add(self, total: float, size: float) -> None:
        self.groups += 1
        self.total += total
        self.size += size
        self._total_total += total * total
        self._total_size += total * size
        self._size_size += size * size

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def standard_error(self) -> float | None:
        if self.groups < 2:
            return None
        mean = self.mean
        squares = self._total_total - 2 * mean * self._total_size + mean * mean * self._size_size
        return math.sqrt(max(squares, 0) * self.groups / (self.groups - 1)) / self.size


class TokenMean(GroupedMean):
    """A mean over scored tokens, which are alike within a window.

    Windows are the right groups, but a few of them give an error that is often far too small, and
    one gives none. So the error is never less than that from blocks of neighbouring tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blocks = GroupedMean()

    def add_window(self, values: Sequence[float]) -> None:
        self.add(math.fsum(values), len(values))
        blocks = min(_BLOCKS_IN_A_WINDOW, len(values))
        for start, end in pairwise(len(values) * i // blocks for i in range(blocks + 1)):
            self._blocks.add(math.fsum(values[start:end]), end - start)

    @property
    def standard_error(self) -> float | None:
        errors = (super().standard_error, self._blocks.standard_error)
        return max((error for error in errors if error is not None), default=None)


class Estimate(NamedTuple):
    """A figure with its 95% interval, as far as they are known."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def paired(ours: ArrayLike, theirs: ArrayLike, seed: int) -> tuple[Estimate, Estimate]:
    """The difference and the ratio of two means, with a bootstrap that keeps each pair together."""
    pairs = np.array([ours, theirs], np.float64)
    count, (above, below) = pairs.shape[1], pairs.mean(axis=1).tolist()
    difference, ratio = Estimate(above - below), Estimate(above / below if below else None)
    # Pairs that all differ alike would give a false certainty.
    if count < MIN_PAIRS or not np.ptp(pairs[0] - pairs[1]):
        return difference, ratio
    distinct, repeats = np.unique(pairs, axis=1, return_counts=True)
    draws = np.random.default_rng(seed).multinomial(count, repeats / count, _RESAMPLES)
    aboves, belows = distinct @ draws.T / count
    ends = _tail(count), 1 - _tail(count)
    difference = Estimate(difference.value, *np.quantile(aboves - belows, ends).tolist())
    if belows.all():
        ratio = Estimate(ratio.value, *np.quantile(aboves / belows, ends).tolist())
    return difference, ratio


def paired_shares(ours: Sequence[bool], theirs: Sequence[bool]) -> Estimate:
    """The difference of two shares of the same questions, with Bonett and Price's interval.

    Few answers change under a good codec, and a bootstrap is then far too sure.
    """
    changes, count = np.subtract(ours, theirs, dtype=int), len(ours) + 2
    gained, lost = ((int(np.sum(changes == sign)) + 1) / count for sign in (1, -1))
    centre = gained - lost
    reach = NormalDist().inv_cdf(0.975) * math.sqrt((gained + lost - centre**2) / count)
    return Estimate(float(changes.mean()), max(centre - reach, -1), min(centre + reach, 1))


def _tail(count: int) -> float:
    """Less than 2.5%, since a small sample's resamples scatter less than new samples would.

    It widens the interval as Student's t does, whose quantile here is the Cornish-Fisher series.
    """
    z, freedom = NormalDist().inv_cdf(0.975), count - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    t += (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * freedom**3)
    return NormalDist().cdf(-t * math.sqrt(count / freedom))


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each (loss, speed), whether no other is as good in both and better in one."""
    front, fastest = set(), -math.inf
    for loss, speed in sorted(points, key=lambda point: (point[0], -point[1])):
        if speed > fastest:
            front.add((loss, speed))
            fastest = speed
    return [point in front for point in points]
