"""Another rank's clock, as seen from the head. All times are in nanoseconds.

A rank reads its clock between the head's asking and hearing, so each round trip bounds the offset
from both sides, whatever the delays were. The estimate is the line that keeps farthest from all
the bounds. A queue on the link only loosens a bound, so it cannot pull the line as it would a mean.
"""

from typing import NamedTuple

_KEPT = 64
_MAX_DRIFT = 2e-3  # NTP slews each clock by 5e-4 at most
_WANDER = 1e-4  # how far the true drift is taken to be from the estimate, at most
_BASELINE = 0.5e9  # bounds that are closer in time than this show noise, not drift


class _Bounds(NamedTuple):
    """What one round trip shows of the offset between two clocks."""

    at: int  # on their clock
    low: int  # of their clock minus ours
    high: int


class Estimate(NamedTuple):
    """Another rank's clock: at its time `at` it is `offset` ahead, and gains `drift` a unit."""

    at: int
    offset: int
    drift: float
    bounds: tuple[_Bounds, ...]

    def ours(self, theirs: int) -> int:
        return theirs - self.offset - round(self.drift * (theirs - self.at))

    def uncertainty(self, theirs: int) -> float:
        """The most by which `ours` can be wrong at that time."""
        below = above = float("inf")
        for at, low, high in self.bounds:
            offset, slack = at - self.ours(at), _WANDER * abs(theirs - at)
            below, above = min(below, offset - low + slack), min(above, high - offset + slack)
        return max(below, above)


class Clock:
    """The round trips to one rank, from which its clock's offset and drift are estimated."""

    def __init__(self) -> None:
        self.round_trips = 0
        self._bounds: list[_Bounds] = []

    def add(self, asked: int, theirs: int, heard: int) -> None:
        self.round_trips += 1
        self._bounds.append(_Bounds(theirs, theirs - heard, theirs - asked))
        if len(self._bounds) > _KEPT:
            # The slowest goes, but age counts too, so that the line follows a changing drift.
            older = self._bounds[: -_KEPT // 4]
            self._bounds.remove(max(older, key=lambda b: b.high - b.low - b.at * _WANDER / 10))

    def estimate(self) -> Estimate:
        """Needs one round trip. Forgets the oldest while no line fits, as after a clock's jump."""
        while True:
            last = self._bounds[-1]
            lows = [(at - last.at, low - last.low) for at, low, _ in self._bounds]
            highs = [(at - last.at, high - last.low) for at, _, high in self._bounds]
            drift = _widest_drift(lows, highs)
            floor = max(low - drift * at for at, low in lows)
            ceiling = min(high - drift * at for at, high in highs)
            if floor <= ceiling or len(self._bounds) == 1:
                offset = last.low + round((floor + ceiling) / 2)
                return Estimate(last.at, offset, drift, tuple(self._bounds))
            del self._bounds[: max(len(self._bounds) // 4, 1)]


def _widest_drift(lows: list[tuple[int, int]], highs: list[tuple[int, int]]) -> float:
    """The gap between the bounds is concave in the drift, so bisection finds its top."""

    def slope(drift: float) -> float:
        floor = max((low - drift * at, at) for at, low in lows)
        ceiling = min((high - drift * at, at) for at, high in highs)
        return floor[1] - ceiling[1]

    if abs(at_zero := slope(0)) <= _BASELINE:
        return 0.0
    sign = 1 if at_zero > 0 else -1
    least, most = 0.0, _MAX_DRIFT
    for _ in range(16):
        middle = (least + most) / 2
        least, most = (middle, most) if sign * slope(sign * middle) > _BASELINE else (least, middle)
    return sign * most
