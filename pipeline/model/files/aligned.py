"""Aligned reads that go past the page cache where they can, and never come up short."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pipeline.errors import RingError
from pipeline.kernels.interface import Bytes
from pipeline.model.files.blob import Extent
from pipeline.system.files import ALIGNMENT, open_direct, read_at
from pipeline.system.memory import pages

log = logging.getLogger(__name__)

_PAUSES = (0.0, 0.02, 0.1)  # seconds before each retry
_MOST_OPEN = 128  # files kept open. Any more are opened for each read


class Buffer:
    """One thread's aligned memory, which grows to its largest read."""

    def __init__(self, first: Bytes | None = None) -> None:
        self._bytes = np.empty(0, np.uint8) if first is None else first

    def take(self, size: int) -> Bytes:
        if size > len(self._bytes):
            self._bytes = np.frombuffer(pages(size), np.uint8)
        return self._bytes[:size]


class AlignedFiles:
    """Any threads may read at once. No single read is longer than `chunk` bytes."""

    def __init__(self, chunk: int) -> None:
        self.chunk = max(chunk - chunk % ALIGNMENT, ALIGNMENT)
        self.direct = True  # until a file refuses
        self._open: dict[Path, int] = {}
        self._lock = threading.Lock()

    def hold(self, paths: Iterable[Path]) -> None:
        """Open these now, so that deleting or replacing them later changes nothing that is read."""
        for path in paths:
            self.kept_open(path)

    def kept_open(self, path: Path) -> int | None:
        """A descriptor that lasts until `close`. If there is none to be had, `read` may say why."""
        if path not in self._open and len(self._open) < _MOST_OPEN:
            with contextlib.suppress(OSError):
                descriptor, kept = self._descriptor(path)
                if not kept:
                    os.close(descriptor)
        return self._open.get(path)

    def read(self, extent: Extent, buffer: Buffer) -> Bytes:
        """A view of `buffer`. Only the padding after the extent may lie past the file's end."""
        path, offset, size = extent
        lead = offset % ALIGNMENT
        start, needed = offset - lead, lead + size
        memory = buffer.take(needed + -needed % ALIGNMENT)
        done = failures = 0
        while True:
            try:
                arrived = self._read_once(path, memory[done : done + self.chunk], start + done)
                why = "the file ends there"
            except OSError as error:
                arrived, why = 0, error.strerror or str(error)
            if done + arrived >= needed:
                return memory[lead:needed]
            if arrived >= ALIGNMENT:
                done += arrived - arrived % ALIGNMENT
            elif failures < len(_PAUSES):
                time.sleep(_PAUSES[failures])
                failures += 1
            else:
                raise RingError(
                    f"Cannot read {path} at offset {max(start + done + arrived, offset)}, after "
                    f"{failures + 1} tries: {why}. Check the drive, and that the file is whole."
                )

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read_once(self, path: Path, into: Bytes, offset: int) -> int:
        descriptor, kept = self._descriptor(path)
        try:
            return read_at(descriptor, into.data, offset)
        finally:
            if not kept:
                os.close(descriptor)

    def _descriptor(self, path: Path) -> tuple[int, bool]:
        """And whether it stays open."""
        if (descriptor := self._open.get(path)) is not None:
            return descriptor, True
        with self._lock:
            if path in self._open:
                return self._open[path], True
            descriptor, direct = open_direct(path)
            if self.direct and not direct:
                log.warning("%s allows no direct I/O, so it is read through the cache", path)
                self.direct = False
            if len(self._open) < _MOST_OPEN:
                self._open[path] = descriptor
            return descriptor, path in self._open
