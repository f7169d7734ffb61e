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
from pipeline.system.files import ALIGNMENT, handle_of, open_direct, read_at
from pipeline.system.memory import pages

from .blob import Extent
from .version import FileVersion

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
    """Files that are kept open for direct I/O, and read with retries.

    Any threads may read at once. No single read is longer than `chunk` bytes.
    """

    def __init__(self, chunk: int) -> None:
        self.chunk = max(chunk - chunk % ALIGNMENT, ALIGNMENT)
        self.direct = True  # until a file refuses
        self._open: dict[Path, int] = {}
        self._versions: dict[int, tuple[int, FileVersion]] = {}  # by handle, with the descriptor
        self._lock = threading.Lock()

    def hold(self, paths: Iterable[Path]) -> None:
        """Open these now, so that deleting or renaming over them changes nothing that is read."""
        for path in paths:
            self._kept_open(path)

    def handle(self, extent: Extent) -> int | None:
        """A handle for the C, which lasts until `close`. If there is none, `read` may say why.

        What is read through it may be used only after `check`.
        """
        if (descriptor := self._kept_open(extent.path)) is None:
            return None
        handle = handle_of(descriptor)
        if extent.version:
            self._versions[handle] = descriptor, extent.version
        return handle

    def check(self, handles: Iterable[int]) -> None:
        """Raise FileChanged if any of these files has been written to."""
        for descriptor, version in filter(None, map(self._versions.get, handles)):
            version.check(descriptor)

    def _kept_open(self, path: Path) -> int | None:
        if path not in self._open and len(self._open) < _MOST_OPEN:
            with contextlib.suppress(OSError):
                descriptor, kept = self._descriptor(path)
                if not kept:
                    os.close(descriptor)
        return self._open.get(path)

    def read(self, extent: Extent, buffer: Buffer) -> Bytes:
        """The bytes, in `buffer`. Only the padding after the extent may lie past the file's end."""
        path, offset, size, _ = extent
        lead = offset % ALIGNMENT
        start, needed = offset - lead, lead + size
        memory = buffer.take(needed + -needed % ALIGNMENT)
        done = failures = 0
        while True:
            try:
                arrived = self._read_once(extent, memory[done : done + self.chunk], start + done)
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
        self._versions.clear()
        while self._open:
            os.close(self._open.popitem()[1])

    def _read_once(self, extent: Extent, into: Bytes, offset: int) -> int:
        descriptor, kept = self._descriptor(extent.path)
        try:
            arrived = read_at(descriptor, into.data, offset)
            if extent.version:
                extent.version.check(descriptor)
            return arrived
        finally:
            if not kept:
                os.close(descriptor)

    def _descriptor(self, path: Path) -> tuple[int, bool]:
        """The file's descriptor, and whether it stays open."""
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
