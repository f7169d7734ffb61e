"""Memory for a fixed number of experts, and which of them gives way to the next.

Decode visits the layers in a cycle, on which evicting the least recent expert misses every time
once a token's experts outnumber the slots. So the least used goes. Use is counted for every expert,
in memory or not, and fades. A batch counts as a few tokens at most, so a prefill's scan adds little
to any but its own favourites, and what it reads in is the first to go again.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import Ops
from pipeline.kernels.interface.base import Mlp
from pipeline.model.files.direct import DirectReader, Job

from .store import StoredExperts

_HALF_LIFE = 16  # tokens
_MOST_WEIGHT = 8  # tokens, of one batch
_EMPTY = -1.0  # the worth of a slot that holds nothing
_WINDOW_BYTES = 32 << 20  # enough on its way to keep a drive busy


class Shelf:
    """One layer's experts, as the slots know them."""

    def __init__(self, ops: Ops, reader: DirectReader, stored: StoredExperts) -> None:
        self.stored = stored
        matrices = stored.matrices(0)
        self.sizes = [ops.matrix_bytes(matrix) for matrix in matrices]
        self.layout = stored.activation, *((m.type, m.rows, m.columns) for m in matrices)
        self.use = np.zeros(stored.count)
        self.homes = np.full(stored.count, -1)  # each one's slot
        places = [reader.locate(stored.matrices(expert)) for expert in range(stored.count)]
        self.places = np.array(places) if all(places) else None

    def count(self, uses: NDArray[np.intp], tokens: int) -> None:
        """`uses` is how many of a batch's tokens chose each expert."""
        weight = min(tokens, _MOST_WEIGHT)
        self.use *= 0.5 ** (weight / _HALF_LIFE)
        self.use += uses * (weight / tokens)


class Slots:
    """A pinned slot is never taken. Its expert is on its way, or is about to run."""

    def __init__(self, ops: Ops, reader: DirectReader, count: int, size: int, now: bool) -> None:
        self.count, self.size = count, size
        self._ops, self._reader = ops, reader
        self._memory = ops.memory(count * size, now)
        self._worth = np.full(count, _EMPTY)
        self._pins = np.zeros(count)  # infinite where pinned
        self._owners: list[tuple[Shelf, int] | None] = [None] * count
        self._jobs: list[Job | None] = [None] * count
        self._views: list[tuple[Hashable, Mlp] | None] = [None] * count

    def window(self, used: int) -> int:
        """The most experts to have on their way. Each displaces one, so a scan gets few."""
        return max(min(self.count // 4, _WINDOW_BYTES // self.size), used, 2)

    def revalue(self, shelf: Shelf) -> None:
        present = shelf.homes >= 0
        self._worth[shelf.homes[present]] = shelf.use[present]

    def pin(self, slots: Sequence[int]) -> None:
        self._pins[slots] = np.inf

    def unpin(self, slots: Sequence[int]) -> None:
        self._pins[slots] = 0

    def fetch(self, shelf: Shelf, expert: int, prefetch: bool = False) -> int | None:
        """Starts to read an expert into a slot, and pins that. None if all are pinned."""
        slot = int((self._worth + self._pins).argmin())
        if self._pins[slot]:
            return None
        self._vacate(slot)
        if (earlier := self._jobs[slot]) and not earlier.done:
            earlier.cancel()
        matrices = self._view(slot, shelf)[:3]
        self._jobs[slot] = self._reader.fill_from(
            self._ops,
            None if shelf.places is None else shelf.places[expert].tolist(),
            matrices,
            lambda: zip(shelf.stored.matrices(expert), matrices, strict=True),
            prefetch,
        )
        self._owners[slot], shelf.homes[expert] = (shelf, expert), slot
        self._worth[slot], self._pins[slot] = shelf.use[expert], np.inf
        return slot

    def job(self, slot: int) -> Job:
        job = self._jobs[slot]
        assert job
        return job

    def expert(self, slot: int) -> Mlp:
        view = self._views[slot]
        assert view
        return view[1]

    def abandon(self, slot: int) -> None:
        """Unpins it. An expert that has not wholly arrived is forgotten."""
        job = self.job(slot)
        if not job.filled:
            job.drop()
            self._vacate(slot)
        self._pins[slot] = 0

    def close(self) -> None:
        for slot, job in enumerate(self._jobs):
            self._vacate(slot)
            if job:
                job.cancel()

    def _view(self, slot: int, shelf: Shelf) -> Mlp:
        view = self._views[slot]
        if not view or view[0] != shelf.layout:
            offsets = accumulate(shelf.sizes[:2], initial=slot * self.size)
            gate, up, down = (
                self._ops.matrix_in(matrix, self._memory, offset)
                for matrix, offset in zip(shelf.stored.matrices(0), offsets, strict=True)
            )
            view = self._views[slot] = shelf.layout, Mlp(gate, up, down, shelf.stored.activation)
        return view[1]

    def _vacate(self, slot: int) -> None:
        if owner := self._owners[slot]:
            shelf, expert = owner
            shelf.homes[expert] = -1
        self._owners[slot], self._worth[slot] = None, _EMPTY
