"""Timing a link, by sending a rank messages that it answers as soon as it has all of one."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .calls import Call
from .wire import pack

_SIZES = [1024 * 4**step for step in range(7)]  # to 4 MiB
_LONG_ENOUGH_S = 0.03  # a transfer that takes this long stands clear of the noise
_BUDGET_S = 2.0  # no message starts after this, once each figure has one reading
_CHECK_S, _CHECK_SHARE, _JITTER_S = 0.01, 0.25, 5e-4


class LinkSpeed(NamedTuple):
    """A link's rate and delay, as measured."""

    bytes_per_s: float
    delay_s: float  # one way: half of an empty round trip


def measure(
    round_trip: Callable[[int], float],
    clock: Callable[[], float] = time.monotonic,
    largest: int = _SIZES[-1],
) -> LinkSpeed:
    """`round_trip(size)` gives the seconds from sending that many bytes to the answer.

    Noise only ever adds time, so each figure is the least of a few readings.
    """
    round_trip(0)  # which also connects
    began = clock()

    def readings(size: int, count: int, until: float) -> list[float]:
        return [round_trip(size) for _ in range(count) if clock() - began < until]

    empty = min([round_trip(0), *readings(0, 4, _BUDGET_S / 4)])
    sizes = [size for size in _SIZES if size <= largest]
    for size in sizes:
        seconds = round_trip(size)
        if seconds - empty >= _LONG_ENOUGH_S or size == sizes[-1]:
            # The first may have waited for TCP's window to open, or spent a shaper's burst.
            seconds = min(readings(size, 2, _BUDGET_S), default=seconds)
        if seconds - empty >= _LONG_ENOUGH_S or (size > _SIZES[1] and clock() - began > _BUDGET_S):
            break
    return LinkSpeed(size / max(seconds - empty, 1e-5), empty / 2)


def still_holds(link: LinkSpeed, round_trip: Callable[[int], float]) -> bool:
    """Whether a few short messages bear out an earlier measurement."""
    round_trip(0)
    for size in 0, 4 * min(int(link.bytes_per_s * _CHECK_S) // 4 + 256, 1 << 16):
        expected = 2 * link.delay_s + size / link.bytes_per_s
        seconds = min(round_trip(size), round_trip(size))
        if abs(seconds - expected) > _CHECK_SHARE * min(seconds, expected) + _JITTER_S:
            return False
    return True


def round_trips(call: Call, tag: str) -> Callable[[int], float]:
    def round_trip(size: int) -> float:
        noise = np.frombuffer(os.urandom(size), np.float32)  # which no tunnel can compress
        frames = pack(tag, {"x": noise})
        began = time.perf_counter()
        call.send_frames(frames)
        call.receive_frames()
        return time.perf_counter() - began

    return round_trip
