"""Memory for a fixed number of experts, and which of them is evicted for the next.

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
from pipeline.kernels.read_queue import Job
from pipeline.model.files.disk_reader import DiskReader

from .store import StoredExperts

_HALF_LIFE = 16  # tokens
_MOST_WEIGHT = 8  # tokens, of one batch
_EMPTY = -1.0  # the score of a slot that holds nothing
_WINDOW_BYTES = 32 << 20  # enough on its way to keep a drive busy


class ExpertTable:
    """For each expert of one layer: how much it is used, its slot, and where it lies on disk."""

    def __init__(self, ops: Ops, reader: DiskReader, stored: StoredExperts) -> None:
        self.stored = stored
        matrices = stored.matrices(0)
        self.sizes = [ops.matrix_bytes(matrix) for matrix in matrices]
        self.layout = stored.activation, *((m.type, m.rows, m.columns) for m in matrices)
        self.use = np.zeros(stored.count)
        self.slot_of = np.full(stored.count, -1)  # -1 while it is not in memory
        places = [reader.locate(stored.matrices(expert)) for expert in range(stored.count)]
        self.places = np.array(places) if all(places) else None

    def count(self, uses: NDArray[np.intp], tokens: int) -> None:
        """`uses` is how many of a batch's tokens chose each expert."""
        weight = min(tokens, _MOST_WEIGHT)
        self.use *= 0.5 ** (weight / _HALF_LIFE)
        self.use += uses * (weight / tokens)


class Slots:
    """A cache of experts in slots of one size, which evicts the least used.

    A pinned slot is never taken: its expert is being read, or is about to run.
    """

    def __init__(self, ops: Ops, reader: DiskReader, count: int, size: int, now: bool) -> None:
        self.count, self.size = count, size
        self._ops, self._reader = ops, reader
        self._memory = ops.memory(count * size, now)
        self._score = np.full(count, _EMPTY)
        self._pins = np.zeros(count)  # infinite where pinned
        self._owners: list[tuple[ExpertTable, int] | None] = [None] * count
        self._jobs: list[Job | None] = [None] * count
        self._views: list[tuple[Hashable, Mlp] | None] = [None] * count

    def window(self, used: int) -> int:
        """The most experts to have on their way. Each displaces one, so a scan gets few."""
        return max(min(self.count // 4, _WINDOW_BYTES // self.size), used, 2)

    def rescore(self, table: ExpertTable) -> None:
        present = table.slot_of >= 0
        self._score[table.slot_of[present]] = table.use[present]

    def pin(self, slots: Sequence[int]) -> None:
        self._pins[slots] = np.inf

    def unpin(self, slots: Sequence[int]) -> None:
        self._pins[slots] = 0

    def fetch(self, table: ExpertTable, expert: int, prefetch: bool = False) -> int | None:
        """Starts to read an expert into a slot, and pins that. None if all are pinned."""
        slot = int((self._score + self._pins).argmin())
        if self._pins[slot]:
            return None
        self._evict(slot)
        if (earlier := self._jobs[slot]) and not earlier.done:
            earlier.cancel()
        matrices = self._view(slot, table)[:3]
        self._jobs[slot] = self._reader.fill_from(
            self._ops,
            None if table.places is None else table.places[expert].tolist(),
            matrices,
            lambda: zip(table.stored.matrices(expert), matrices, strict=True),
            prefetch,
        )
        self._owners[slot], table.slot_of[expert] = (table, expert), slot
        self._score[slot], self._pins[slot] = table.use[expert], np.inf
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
        """Unpin a slot. An expert that has not wholly arrived is forgotten."""
        job = self.job(slot)
        if not job.filled:
            job.drop()
            self._evict(slot)
        self._pins[slot] = 0

    def close(self) -> None:
        for slot, job in enumerate(self._jobs):
            self._evict(slot)
            if job:
                job.cancel()

    def _view(self, slot: int, table: ExpertTable) -> Mlp:
        view = self._views[slot]
        if not view or view[0] != table.layout:
            offsets = accumulate(table.sizes[:2], initial=slot * self.size)
            gate, up, down = (
                self._ops.matrix_in(matrix, self._memory, offset)
                for matrix, offset in zip(table.stored.matrices(0), offsets, strict=True)
            )
            view = self._views[slot] = table.layout, Mlp(gate, up, down, table.stored.activation)
        return view[1]

    def _evict(self, slot: int) -> None:
        if owner := self._owners[slot]:
            table, expert = owner
            table.slot_of[expert] = -1
        self._owners[slot], self._score[slot] = None, _EMPTY
