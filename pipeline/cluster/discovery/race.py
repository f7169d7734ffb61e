"""Which of one rank's addresses answer, and which of those is the fastest."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.address import Address
from pipeline.cluster.protocol import Tag
from pipeline.comm.calls import Call, CallRefused
from pipeline.comm.keys import ClusterKey
from pipeline.comm.wire import pack
from pipeline.errors import RingError

_PATIENCE_S = 2.0
_GRACE_S = 0.3  # how long after the first address another may answer
_BYTES = 256 << 10  # between a token's activations and a prompt chunk's: delay and rate both count
_ROUNDS = 5
_BUDGET_S = 0.5  # no round starts after this


def race(
    addresses: Sequence[Address], key: ClusterKey, check: Callable[[], None]
) -> dict[Address, float]:
    """The seconds of a transfer at each address that answers, infinite for one far behind.

    Raises CallRefused if none answers and one refuses.
    """
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(Call(one, key, _PATIENCE_S, check)) for one in addresses]
        calls = _answering(calls)
        seconds = {call.address: math.inf for call in calls}
        if len(calls) < 2:
            return seconds
        noise = np.frombuffer(os.urandom(_BYTES), np.float32)  # which no tunnel can compress
        frames = pack(Tag.PING, {"x": noise})
        deadline = time.monotonic() + _BUDGET_S
        for _ in range(_ROUNDS):
            for call in list(calls):
                limit = min(4 * min(seconds.values()) + 0.05, _PATIENCE_S)
                taken = _round_trip(call, frames, limit)
                seconds[call.address] = min(seconds[call.address], taken)  # noise only adds time
                if taken == math.inf:
                    calls.remove(call)
            if time.monotonic() > deadline:
                break
        return seconds


def _answering(calls: list[Call]) -> list[Call]:
    """In the order of their answers. All are asked at once, as a dead one takes long to tell."""
    waiting, answered, refusal = list(calls), [], None
    for call in calls:
        call.send(Tag.PING)
    deadline = time.monotonic() + _PATIENCE_S
    while waiting and time.monotonic() < deadline:
        for call in list(waiting):
            try:
                if not call.poll(10):
                    continue
                call.receive()
                answered.append(call)
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            except CallRefused as error:
                refusal = error
            except RingError:
                pass
            waiting.remove(call)
    if refusal and not answered:
        raise refusal
    return answered


def _round_trip(call: Call, frames: list[bytes], limit: float) -> float:
    began = time.perf_counter()
    with contextlib.suppress(RingError):
        call.send_frames(frames)
        if call.poll(math.ceil(limit * 1000)):
            call.receive_frames()
            return time.perf_counter() - began
    return math.inf
