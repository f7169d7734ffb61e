"""A few tokens' experts, which the C shares with peers over a group's connection.

csrc/op_expert_peers.h has the messages, and decides who runs which expert.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import WireError

from .group import Group
from .interface import MAX_EXPERTS, Floats, Routes

with suppress(ImportError):  # without the C there is no exchange
    from . import _native

MAX_TOKENS, MAX_PEERS = 32, 64
_HEADER = struct.Struct("<III")  # layer, tokens, and experts for each


class Held(NamedTuple):
    """One layer's experts in the memory of the native ops."""

    context: object
    experts: object
    used: int
    hidden: int

    @property
    def largest_job(self) -> int:
        return _HEADER.size + MAX_TOKENS * (9 * self.used + 4 * self.hidden)


class Traffic(NamedTuple):
    jobs: int
    bytes: int  # of their rows
    has_failed: bool  # the latest group


class Exchange:
    """What the compute thread knows of one peer. Any thread may read `traffic`."""

    def __init__(self) -> None:
        self.handle = _native.expert_peer()

    def use(self, group: Group | None) -> None:
        """Send jobs through this group from now on, or none."""
        _native.use_group(self.handle, group and group.handle)

    @property
    def traffic(self) -> Traffic:
        return Traffic(*_native.peer_state(self.handle))


def run_shared(
    held: Held,
    layer: int,
    peers: Sequence[tuple[Exchange, range]],
    h: Floats,
    routes: Routes,
    add_to: Floats,
) -> Floats:
    """As Ops.run_experts. `peers` have ascending ranges of ids."""
    holdings = tuple((peer.handle, ids.start, ids.stop) for peer, ids in peers)
    choices: Any = held.used, *routes, 0, MAX_EXPERTS
    _native.shared_experts(held.context, h, held.experts, choices, layer, holdings, add_to)
    return add_to


class Answerer:
    """A peer's side, for one rank's jobs."""

    def __init__(self, layers: dict[int, Held]) -> None:
        self._layers = layers
        self.largest_job = max(held.largest_job for held in layers.values())
        self._room = np.empty(
            1 + MAX_TOKENS * max(h.used * h.hidden for h in layers.values()), "f4"
        )

    def answer(self, job: bytearray) -> memoryview:
        """The result is valid until the next call."""
        layer = int.from_bytes(job[:4], "little")
        if not (held := self._layers.get(layer)):
            raise WireError(f"this peer holds no experts of layer {layer}")
        room = self._room[: 1 + MAX_TOKENS * held.used * held.hidden]
        try:
            size = _native.answer_job(held.context, held.experts, held.used, job, room)
        except ValueError as error:
            raise WireError(str(error)) from None
        return room[: size // 4].data
