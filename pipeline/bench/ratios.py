"""Compares two series of alternating runs, assuming nothing about how their noise is spread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

Side = TypeVar("Side")


@dataclass(frozen=True)
class Ratio:
    """One series of runs over another."""

    of_medians: float
    paired: float  # the median of each round's own ratio, which cancels slow drift
    interval: tuple[float, float] | None  # 95% for `paired`; None below six pairs

    def shown(self, digits: int = 2) -> str:
        """The paired ratio, with its interval if it has one."""
        interval = " to ".join(f"{end:.{digits}f}" for end in self.interval or ())
        return f"{self.paired:.{digits}f}x" + (f" ({interval})" if interval else "")


def in_turn(sides: Sequence[Side], round_number: int) -> Sequence[Side]:
    """The sides in their order for a round: reversed in odd ones, so that drift favours none."""
    return sides[::-1] if round_number % 2 else sides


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
