"""The one reader of streamed layers and experts, which fills matrices from the model's files.

A matrix is cut into aligned pieces, which threads read and repack side by side. Rows for the native
ops that lie in a file just as they are needed never enter Python. All other rows are read by the
functions below, and so are those that failed in C, to be tried again.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.errors import RingError
from pipeline.kernels.interface import Bytes, Matrix, Ops, StoredMatrix
from pipeline.kernels.read_queue import FILLED, Job, Piece, Places, ReadQueue
from pipeline.system.files import ALIGNMENT, handle_of, open_direct, read_at
from pipeline.system.memory import pages

from .blob import Extent, FileChanged, FileVersion, Placed, extent_of, read_through
from .tensor import row_bytes

log = logging.getLogger(__name__)


_PAUSES = (0.0, 0.02, 0.1)  # seconds before each retry
_MOST_OPEN = 128  # files kept open. Any more are opened for each read
# Rows that are not stored as they are held go through numpy, which makes many copies as floats.
_CONVERTED_VALUES = 1 << 17  # the most in a piece of those
_CONVERTERS = 2  # threads that may hold such copies at once
Pairs = Iterable[tuple[StoredMatrix, Matrix]]


class Buffer:
    """One thread's aligned memory, which grows to its largest read."""

    def __init__(self, first: Bytes | None = None) -> None:
        self._bytes = np.empty(0, np.uint8) if first is None else first

    def take(self, size: int) -> Bytes:
        if size > len(self._bytes):
            self._bytes = np.frombuffer(pages(size), np.uint8)
        return self._bytes[:size]


class AlignedFiles:
    """Files that are kept open for direct I/O, and read with retries, never coming up short.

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
            with suppress(OSError):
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


def rows_of(stored: StoredMatrix, first: int, count: int) -> StoredMatrix:
    read = stored.read
    shifted = Placed(
        lambda start, stop: read(first + start, first + stop),
        lambda start, stop: extent_of(read, first + start, first + stop),
    )
    return StoredMatrix(stored.name, stored.type, count, stored.columns, shifted)


class DiskReader:
    """Fills matrices in the background, with direct I/O where the file system allows it.

    Each thread has a buffer of one piece: about `chunk` bytes, but at least the rows that a backend
    fills at a time.
    """

    def __init__(self, chunk: int, threads: int) -> None:
        self.files = AlignedFiles(chunk)
        self.queue = ReadQueue(self.files.chunk, threads)
        self._buffers = _ThreadBuffers()
        self._converters = threading.Semaphore(_CONVERTERS)
        self._totals_lock = threading.Lock()
        self._bytes = self._reading = 0
        self._read_s = self._repack_s = self._reading_since = 0.0
        weakref.finalize(self, self.queue.stop).atexit = False  # if nobody closes it

    def fill(self, ops: Ops, matrices: Pairs, prefetch: bool = False) -> Job:
        """Returns at once. Pieces begin in the order given."""
        pairs = list(matrices)
        places = self.locate(stored for stored, _ in pairs)
        return self.fill_from(ops, places, [m for _, m in pairs], lambda: pairs, prefetch)

    def locate(self, matrices: Iterable[StoredMatrix]) -> Places | None:
        """Where the matrices lie. None unless each is one run of a file that stays open."""
        places = []
        for stored in matrices:
            extent = extent_of(stored.read, 0, stored.rows)
            if not extent or (handle := self.files.handle(extent)) is None:
                return None
            places.append((handle, extent.offset))
        return places

    def fill_from(
        self,
        ops: Ops,
        places: Places | None,
        matrices: Sequence[Matrix],
        pairs: Callable[[], Pairs],
        prefetch: bool,
    ) -> Job:
        """`fill(ops, pairs())` for matrices that were located before, which is much quicker."""
        if not places or ops.backend != "native":
            return self._fill_in_python(ops, pairs(), prefetch)
        return _NativeJob(
            self.queue.start_matrices(ops, matrices, places, prefetch),
            check=partial(self.files.check, {handle for handle, _ in places}),
            retry=lambda: self._fill_in_python(ops, pairs(), prefetch=False),
        )

    def stats(self) -> dict[str, float]:
        """`read_s` is while the drive had any read to do, and `repack_s` the threads' CPU time."""
        count, read_s, repack_s = self.queue.totals()
        return {
            "bytes_read": count + self._bytes,
            "read_s": read_s + self._read_s,
            "repack_s": repack_s + self._repack_s,
            "direct": self.files.direct,
        }

    def close(self) -> None:
        self.queue.close()
        self.files.close()

    def _fill_in_python(self, ops: Ops, pairs: Pairs, prefetch: bool) -> Job:
        pieces = [piece for stored, matrix in pairs for piece in self._cut(ops, stored, matrix)]
        return self.queue.start_pieces(pieces, prefetch)

    def _cut(self, ops: Ops, stored: StoredMatrix, matrix: Matrix) -> Iterator[Piece]:
        """Pieces of equal size, each a whole number of the rows that `ops` fills at a time."""
        room = self.files.chunk - ALIGNMENT  # a piece seldom starts on a boundary
        most, unit = room // row_bytes(stored.type, stored.columns), ops.fill_rows
        if extent_of(stored.read, 0, 1) is None:
            most = min(most, _CONVERTED_VALUES // stored.columns)
        units = -(-stored.rows // unit)
        count = -(-units // max(most // unit, 1))
        step = -(-units // count) * unit
        conversion = _Conversion(self._read, self._converters)

        def fill_rows(start: int, stop: int) -> None:
            if extent := extent_of(stored.read, start, stop):
                rows = self._read(extent, self._buffers.buffer).reshape(stop - start, -1)
                began = time.thread_time()
                ops.fill(matrix, start, rows)
            else:
                began = time.thread_time()
                with self._converters, read_through(conversion):
                    ops.fill(matrix, start, stored.read(start, stop))
            with self._totals_lock:
                self._repack_s += time.thread_time() - began

        for start in range(0, stored.rows, step):
            yield partial(fill_rows, start, min(start + step, stored.rows))

    def _read(self, extent: Extent, buffer: Buffer) -> Bytes:
        with self._totals_lock:
            if not self._reading:
                self._reading_since = time.perf_counter()
            self._reading += 1
        try:
            return self.files.read(extent, buffer)
        finally:
            with self._totals_lock:
                self._reading -= 1
                self._bytes += extent.size
                if not self._reading:
                    self._read_s += time.perf_counter() - self._reading_since


class _ThreadBuffers(threading.local):
    def __init__(self) -> None:
        self.buffer = Buffer()


class _NativeJob(Job):
    """A job that runs in C. It counts as filled only if its files are unchanged afterwards."""

    def __init__(self, fill: object, check: Callable[[], None], retry: Callable[[], Job]) -> None:
        super().__init__(fill)
        self._check, self._retry = check, retry
        self._is_checked = False

    @property
    def filled(self) -> bool:
        if not self._is_checked and self._outcome() == FILLED:
            with suppress(FileChanged, OSError):  # `wait` then reads again, and that says why
                self._check()
                self._is_checked = True
        return self._is_checked

    def wait(self) -> None:
        super().wait()
        if not self.filled:
            self._retry().wait()
            self._is_checked = True


class _Conversion:
    """Serves the reads that converting one matrix makes. While one waits, another may convert."""

    def __init__(self, read: Callable[[Extent, Buffer], Bytes], converters: threading.Semaphore):
        self._read, self._converters = read, converters
        self._kept: dict[Hashable, Bytes] = {}
        self._lock = threading.RLock()

    def read(self, extent: Extent) -> Bytes:
        with self._not_converting():
            return self._read(extent, Buffer())

    def once(self, key: Hashable, make: Callable[[], Bytes]) -> Bytes:
        with self._not_converting():
            self._lock.acquire()
        try:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]
        finally:
            self._lock.release()

    @contextmanager
    def _not_converting(self) -> Iterator[None]:
        self._converters.release()
        try:
            yield
        finally:
            self._converters.acquire()
