"""Timing a link, by sending a rank messages that it answers as soon as it has all of one."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import zmq

from ..address import Address
from ..errors import RingError
from .links import new_socket
from .wire import pack

_SIZES = [1024 * 4**step for step in range(7)]  # to 4 MiB
_LONG_ENOUGH_S = 0.03  # a transfer that takes this long stands clear of the noise
_BUDGET_S = 2.0  # no message starts after this, once each figure has one reading
_PATIENCE_S = 30.0


class LinkSpeed(NamedTuple):
    bytes_per_s: float
    delay_s: float  # one way: half of an empty round trip


def measure(
    round_trip: Callable[[int], float], clock: Callable[[], float] = time.monotonic
) -> LinkSpeed:
    """`round_trip(size)` gives the seconds from sending that many bytes to the answer.

    Noise only ever adds time, so each figure is the least of a few readings.
    """
    round_trip(0)  # which also connects
    began = clock()

    def readings(size: int, count: int, until: float) -> list[float]:
        return [round_trip(size) for _ in range(count) if clock() - began < until]

    empty = min([round_trip(0), *readings(0, 4, _BUDGET_S / 4)])
    for size in _SIZES:
        seconds = round_trip(size)
        if seconds - empty >= _LONG_ENOUGH_S or size == _SIZES[-1]:
            # The first may have waited for TCP's window to open, or spent a shaper's burst.
            seconds = min(readings(size, 2, _BUDGET_S), default=seconds)
        if seconds - empty >= _LONG_ENOUGH_S or (size > _SIZES[1] and clock() - began > _BUDGET_S):
            break
    return LinkSpeed(size / max(seconds - empty, 1e-5), empty / 2)


def probe_link(address: Address, tag: str, check: Callable[[], None]) -> LinkSpeed:
    """Blocks, on a connection of its own. `check` runs while it waits, and may raise to stop."""

    def round_trip(size: int) -> float:
        noise = np.frombuffer(os.urandom(size), np.float32)  # which no tunnel can compress
        frames = pack(tag, {"x": noise})
        began = time.perf_counter()
        link.send_multipart(frames)
        while not link.poll(100):
            check()
            if time.perf_counter() - began > _PATIENCE_S:
                raise RingError(
                    f"auto's {size} bytes to {address} had no answer in {_PATIENCE_S:g} s"
                )
        link.recv_multipart()
        return time.perf_counter() - began

    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    try:
        link = new_socket(context, zmq.DEALER, address)
        link.connect(f"tcp://{address}")
        return measure(round_trip)
    finally:
        context.destroy(0)
