"""Which of a rank's matrices stay in memory, and how large a pool the rest pass through.

Every layer streams about the same number of bytes. A slot of the pool is then only that large,
and the drive has work while any layer computes. Nothing here reads a file, so the planner can ask.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

BUFFER_BYTES = 8 << 20  # the part of a budget that is left for reading
_MAX_BUFFER_SHARE = 8  # a budget below 64 MiB leaves an eighth
_WIDENING = 1.125  # in memory, some types are larger than as stored
_LEAST_AHEAD_BYTES = 16 << 20  # so that the drive works on while a batch crosses a link
_SMALL_SLOTS = 3


class Layout(NamedTuple):
    """Which matrices of each layer are streamed, and the pool that they pass through."""

    streamed: tuple[tuple[int, ...], ...]  # for each layer, which of its matrices
    slots: int  # each takes what one layer streams
    slot_bytes: int


class Estimate(NamedTuple):
    """A prediction of what streaming costs, for the planner."""

    streamed: int  # bytes read for each batch
    pool: int  # bytes that may be read ahead


def least_budget(sizes: Sequence[int]) -> int:
    """The least memory in which layers of these stored sizes run, one at a time."""
    return math.ceil(max(sizes) * _WIDENING + sum(sizes) / 1000) + BUFFER_BYTES


def room_in(budget: int) -> int:
    """What a budget leaves for weights, once some are streamed."""
    return budget - min(BUFFER_BYTES, budget // _MAX_BUFFER_SHARE)


def estimate(
    sizes: Sequence[int], budget: int | None, laps: int, ring_share: float, prefetch: bool
) -> Estimate:
    """What `lay_out` comes to, as if matrices could be cut anywhere.

    `ring_share` is the share of the model's layers that these are.
    """
    total, count = sum(sizes), len(sizes)
    if budget is None or total <= budget:
        return Estimate(0, 0)
    room = room_in(budget)
    slots = _count_slots(total, count, room, laps, ring_share) if prefetch else 1
    slot = min((total - room) / max(count - slots, 1), max(sizes))
    return Estimate(min(round(slot * count), total), round(slot * slots) if prefetch else 0)


def lay_out(
    layers: Sequence[Sequence[int]], room: int, laps: int, ring_share: float, prefetch: bool
) -> Layout | None:
    """Lay out layers whose matrices, of these sizes, exceed `room`. None if one layer does."""
    total = sum(map(sum, layers))
    most = _count_slots(total, len(layers), room, laps, ring_share) if prefetch else 1
    for slots in range(most, 0, -1):
        if layout := _with_slots([tuple(layer) for layer in layers], room, slots):
            return layout
    return None


def _count_slots(total: int, count: int, room: int, laps: int, ring_share: float) -> int:
    """A larger pool leaves less resident, but is filled in each lap while other ranks compute."""

    def slot(slots: int) -> float:
        return (total - room) / (count - slots)

    def bytes_waited_for(slots: int) -> float:
        """In one token's way round a ring of ranks like this, each with a drive of its own."""
        return slot(slots) * max(count, (count - laps * slots) / ring_share)

    possible = [slots for slots in range(2, count) if slots * slot(slots) <= room]
    if not possible:
        return 1
    best = min(possible, key=bytes_waited_for) if laps > 1 else 2
    small = [slots for slots in possible[: _SMALL_SLOTS - 1] if slots * 4 <= count]
    return max([best, *(s for s in small if (s - 1) * slot(s - 1) < _LEAST_AHEAD_BYTES)])


def _with_slots(layers: list[tuple[int, ...]], room: int, slots: int) -> Layout | None:
    """The layout that reads least. A slot may as well be the size of some layer's subset."""
    total, subsets = sum(map(sum, layers)), cache(_subsets)
    best: tuple[int, Layout] | None = None
    for size in sorted({size for layer in set(layers) for size, _ in subsets(layer)}):
        needed = total - room + slots * size
        if best and needed >= best[0]:
            break
        if size * len(layers) < needed:
            continue
        picks = [_largest_within(subsets(layer), size) for layer in layers]
        if (spare := sum(pick[0] for pick in picks) - needed) < 0:
            continue
        for index in _spread(len(layers)):  # what the slots leave over stays resident
            options = subsets(layers[index])
            smaller = options[bisect_left(options, (picks[index][0] - spare, ()))]
            spare -= picks[index][0] - smaller[0]
            picks[index] = smaller
        read = sum(pick[0] for pick in picks)
        if not best or read < best[0]:
            best = read, Layout(tuple(pick[1] for pick in picks), slots, size)
    return best[1] if best else None


_Subset = tuple[int, tuple[int, ...]]  # its size, and its matrices


def _subsets(sizes: tuple[int, ...]) -> list[_Subset]:
    """One subset of the matrices for each total size that is possible, in rising order."""
    found: dict[int, tuple[int, ...]] = {0: ()}
    for index, size in enumerate(sizes):
        found = {total + size: (*some, index) for total, some in found.items()} | found
    return sorted(found.items())


def _largest_within(subsets: list[_Subset], size: int) -> _Subset:
    return subsets[bisect_left(subsets, (size + 1, ())) - 1]


def _spread(count: int) -> list[int]:
    """`range(count)` in an order of which every prefix is evenly spaced."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])
