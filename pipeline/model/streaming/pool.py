"""The slots that streamed layers take turns in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.system import watchdog

from .reads import Reading, Reads, Streamed


class Pool:
    """Part `i` always goes to slot `i % slots`, so that its matrices are made once.

    Layers run in order, lap after lap and batch after batch. So with `prefetch`, a slot that comes
    free starts at once on the next of its layers, even if that is for a token not yet chosen.
    """

    def __init__(self, parts: list[Streamed], slots: int, reads: Reads, prefetch: bool) -> None:
        self.wait_s = 0.0
        self._parts, self._reads, self._prefetch = parts, reads, prefetch
        self._index = {part.layer: index for index, part in enumerate(parts)}
        self._slots: list[Reading | None] = [None] * slots
        self._aim(0)

    @contextmanager
    def hold(self, layer: int) -> Iterator[None]:
        """Inside, the layer's matrices have their values."""
        index = self._index.get(layer)
        if index is None:
            yield
            return
        began = time.perf_counter()
        queued = sum(reading.part.size for reading in self._slots if reading)
        disk_s = (queued + self._parts[index].size) / watchdog.SLOWEST_BYTES_PER_S
        watchdog.advance(disk_s)
        self._aim(index)
        try:
            reading = self._start(index)
            watchdog.advance(disk_s + reading.due - time.monotonic())
            self._reads.finish(reading)
        except BaseException:
            self._empty(index % len(self._slots))  # so that the next try reads it again
            raise
        self.wait_s += time.perf_counter() - began
        yield
        self._aim(index + 1)

    def close(self) -> None:
        for slot in range(len(self._slots)):
            self._empty(slot)

    def _aim(self, first: int) -> None:
        """Give each slot the first of its parts from `first` on, nearest first."""
        if not self._prefetch:
            return
        count, slots = len(self._parts), len(self._slots)
        wanted: dict[int, int] = {}
        for step in range(first, first + 2 * slots):
            wanted.setdefault(step % count % slots, step % count)
        for slot, index in wanted.items():  # all first, so that none delays what is needed now
            if (reading := self._slots[slot]) and reading.part is not self._parts[index]:
                self._empty(slot)
        for index in wanted.values():
            self._start(index)

    def _start(self, index: int) -> Reading:
        slot, part = index % len(self._slots), self._parts[index]
        reading = self._slots[slot]
        if not reading or reading.part is not part:
            self._empty(slot)
            reading = self._slots[slot] = self._reads.start(part)
        return reading

    def _empty(self, slot: int) -> None:
        if reading := self._slots[slot]:
            self._slots[slot] = None
            reading.read.cancel()
