"""Compares two series of alternating runs, assuming nothing about how their noise is spread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Ratio:
    of_medians: float
    paired: float  # the median of each round's own ratio, which cancels slow drift
    interval: tuple[float, float] | None  # 95% for `paired`; None below six pairs


def compare(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    pairs = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return Ratio(median(numerators) / median(denominators), median(pairs), median_interval(pairs))


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The sign test's interval: the narrowest pair of order statistics that covers 95% or more."""
    count, ordered = len(values), sorted(values)
    # The median lies below the k-th smallest value when fewer than k of `count` fair coins land up.
    k, tail = 0, 1
    while 40 * tail <= 2**count:
        k += 1
        tail += math.comb(count, k)
    return (ordered[k - 1], ordered[-k]) if k else None
