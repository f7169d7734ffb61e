"""The slots that streamed layers take turns in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.system import watchdog

from .source import LayerRead, LayerSource, StreamedLayer


class Pool:
    """A ring of slots in memory, into which streamed layers are read ahead of their turn.

    Part `i` always goes to slot `i % slots`, so that its matrices are made once.
    Layers run in order, lap after lap and batch after batch. So with `prefetch`, a slot that comes
    free starts at once on the next of its layers, even if that is for a token not yet chosen.
    """

    def __init__(
        self, parts: list[StreamedLayer], slots: int, source: LayerSource, prefetch: bool
    ) -> None:
        self.wait_s = 0.0
        self._parts, self._source, self._prefetch = parts, source, prefetch
        self._index = {part.layer: index for index, part in enumerate(parts)}
        self._slots: list[LayerRead | None] = [None] * slots
        self._prefetch_from(0)

    @contextmanager
    def hold(self, layer: int) -> Iterator[None]:
        """Wait for the layer's matrices, and keep their values for as long as the block lasts."""
        index = self._index.get(layer)
        if index is None:
            yield
            return
        began = time.perf_counter()
        queued = sum(read.part.size for read in self._slots if read)
        disk_s = (queued + self._parts[index].size) / watchdog.SLOWEST_BYTES_PER_S
        watchdog.advance(disk_s)
        self._prefetch_from(index)
        try:
            read = self._start(index)
            watchdog.advance(disk_s + read.due - time.monotonic())
            self._source.finish(read)
        except BaseException:
            self._empty(index % len(self._slots))  # so that the next try reads it again
            raise
        self.wait_s += time.perf_counter() - began
        yield
        self._prefetch_from(index + 1)

    def close(self) -> None:
        for slot in range(len(self._slots)):
            self._empty(slot)

    def _prefetch_from(self, first: int) -> None:
        """Give each slot the first of its parts from `first` on, nearest first."""
        if not self._prefetch:
            return
        count, slots = len(self._parts), len(self._slots)
        wanted: dict[int, int] = {}
        for step in range(first, first + 2 * slots):
            wanted.setdefault(step % count % slots, step % count)
        for slot, index in wanted.items():  # all first, so that none delays what is needed now
            if (read := self._slots[slot]) and read.part is not self._parts[index]:
                self._empty(slot)
        for index in wanted.values():
            self._start(index)

    def _start(self, index: int) -> LayerRead:
        slot, part = index % len(self._slots), self._parts[index]
        read = self._slots[slot]
        if not read or read.part is not part:
            self._empty(slot)
            read = self._slots[slot] = self._source.start(part)
        return read

    def _empty(self, slot: int) -> None:
        if read := self._slots[slot]:
            self._slots[slot] = None
            read.job.cancel()
