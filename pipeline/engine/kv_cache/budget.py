"""An upper bound on the state that each rank holds, worked out on the head.

All ranks hold the same sequences, so the head counts pages, states and rows, and each rank has its
own prices for them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

from pipeline.engine.request import MAX_AHEAD
from pipeline.kernels.interface.attention import PAGE_TOKENS
from pipeline.model.state.recurrent import MAX_SNAPSHOTS, SNAPSHOT_EVERY
from pipeline.placement import CHUNK_TOKENS

from .sequences import MARGIN, REACH


class UnitBytes(NamedTuple):
    """Bytes, over one rank's layers."""

    pages: tuple[int, ...]  # for each of the budget's windows
    state: int  # of the recurrent layers
    row: int  # of their input, kept for a replay


class Reservation(NamedTuple):
    """The most that a sequence takes, with its bookmarks."""

    pages: list[object]  # one for each page of positions; sequences that share it have the same
    # Where sliding windows begin to hold `pages`. Without it, they count under `own` alone.
    committed: int | None
    own: tuple[int, ...]  # what it shares with none: pages for each window, states, and rows


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_TOKENS)


def forked(pages: list[object], length: int, positions: int) -> list[object]:
    """The pages of a fork at `length` that may grow to `positions`. A part page is copied."""
    shared = pages[: length // PAGE_TOKENS]
    return shared + [object() for _ in range(pages_for(positions) - len(shared))]


class Budget:
    """`windows` are the sizes that the model's layers have, with 0, for no window, first."""

    def __init__(
        self,
        windows: Sequence[int] = (0,),
        unit_bytes: Sequence[UnitBytes] = (),
        chunk: int | None = None,
    ) -> None:
        self.windows = tuple(windows)
        self._unit_bytes = [(*one.pages, one.state, one.row) for one in unit_bytes]
        self._chunk = chunk or CHUNK_TOKENS
        self.limits: Sequence[float] = [float("inf")] * len(unit_bytes)  # on everything, by rank
        self.kept_limits: Sequence[float] = self.limits  # on the kept prefixes among it
        # On a sequence with nothing beside it. The plan has room for the usual one of its length,
        # so that is not refused for a worst case.
        self.lone_limits: Sequence[float] = self.limits

    def bytes(self, counts: Sequence[int]) -> list[int]:
        """By rank."""
        return [sum(map(mul, unit_bytes, counts)) for unit_bytes in self._unit_bytes]

    def alone(self, reservation: Reservation) -> list[int]:
        return self.bytes(Usage(self, [reservation]).counts)

    def allows(self, reservation: Reservation) -> bool:
        """Whether it fits when the ranks hold nothing else."""
        return Usage(self, [reservation]).is_within(self.lone_limits)

    def running(self, pages: list[object], snapshots: int | None) -> Reservation:
        """A request, or with a number of bookmarks a conversation, which commits later."""
        lag = MAX_AHEAD + (0 if snapshots is None else REACH)
        own = self._own(len(pages), self._chunk + lag, 1 + MAX_SNAPSHOTS, self.rows(snapshots))
        marks = snapshots or 0
        counts = [count * (1 + marks) for count in own]
        # A bookmark outlasts a rewind of the pages that it shared, as far back as its commit.
        counts[0] += marks * pages_for(min(self.windows[1:], default=0) + 4 * MARGIN + 1)
        return Reservation(pages, None, tuple(counts))

    def loaded(self, length: int, committed: int, rows: int) -> Reservation:
        """A sequence that is made from dumps."""
        pages = forked([], 0, length)
        return Reservation(pages, None, self._own(len(pages), length - committed, 1, rows))

    def kept(self, pages: list[object], committed: int, rows: int) -> Reservation:
        """A fork that is never written to."""
        return Reservation(pages, committed, (*[0] * len(self.windows), 1, rows))

    def rows(self, snapshots: int | None) -> int:
        """The most rows that a recurrent layer keeps for a sequence that is not committed whole."""
        lag = 0 if snapshots is None else self._chunk + REACH + 3 * MARGIN
        return SNAPSHOT_EVERY + 2 * MAX_AHEAD + lag

    def _own(self, pages: int, uncommitted: int, states: int, rows: int) -> tuple[int, ...]:
        windows = (min(pages, pages_for(size + uncommitted) + 1) for size in self.windows[1:])
        return 0, *windows, states, min(rows, pages * PAGE_TOKENS)


class Usage:
    """The total of some holdings, with a shared page counted once."""

    def __init__(self, budget: Budget, reservations: Iterable[Reservation] = ()) -> None:
        self._budget = budget
        self._holders: list[Counter[object]] = [Counter() for _ in budget.windows]
        self._own = [0] * (len(budget.windows) + 2)
        self.reservations = 0
        for reservation in reservations:
            self.add(reservation)

    @property
    def counts(self) -> list[int]:
        shared = [*map(len, self._holders), 0, 0]
        return [a + b for a, b in zip(shared, self._own, strict=True)]

    def is_within(self, limits: Sequence[float]) -> bool:
        pairs = zip(self._budget.bytes(self.counts), limits, strict=True)
        return all(size <= limit for size, limit in pairs)

    def has_room_for(self, reservation: Reservation, limits: Sequence[float]) -> bool:
        self.add(reservation)
        fits = self.is_within(limits)
        self.remove(reservation)
        return fits

    def add(self, reservation: Reservation) -> None:
        self.reservations += 1
        self._own = [a + b for a, b in zip(self._own, reservation.own, strict=True)]
        for holders, pages in self._pages(reservation):
            holders.update(pages)

    def remove(self, reservation: Reservation) -> None:
        self.reservations -= 1
        self._own = [a - b for a, b in zip(self._own, reservation.own, strict=True)]
        for holders, pages in self._pages(reservation):
            for page in pages:
                if (left := holders.pop(page) - 1) > 0:
                    holders[page] = left

    def _pages(self, reservation: Reservation) -> Iterable[tuple[Counter[object], list[object]]]:
        yield self._holders[0], reservation.pages
        if reservation.committed is not None:
            for size, holders in zip(self._budget.windows[1:], self._holders[1:], strict=True):
                yield (
                    holders,
                    reservation.pages[max(reservation.committed + 1 - size, 0) // PAGE_TOKENS :],
                )
