"""The reader behind direct.py that takes any matrix on any backend, on Python's threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pipeline.errors import InputError, RingError
from pipeline.kernels.interface import Bytes, Matrix, Ops, StoredMatrix
from pipeline.system.files import ALIGNMENT

from .aligned import AlignedFiles, Buffer
from .blob import Extent, extent_of, read_through
from .tensor import row_bytes

# Rows that are not stored as they are held go through numpy, which makes many copies as floats.
_CONVERTED_VALUES = 1 << 17  # the most in a piece of those
_CONVERTERS = 2  # threads that may hold such copies at once


def cancelled() -> RingError:
    return RingError("the reading of some weights was cancelled")


class _Target:
    """A matrix that is being filled, and what its pieces share."""

    def __init__(self, ops: Ops, stored: StoredMatrix, matrix: Matrix) -> None:
        self.ops, self.stored, self.matrix = ops, stored, matrix
        self.kept: dict[Hashable, Bytes] = {}
        self.lock = threading.RLock()


class _Piece(NamedTuple):
    target: _Target
    start: int
    stop: int
    extent: Extent | None  # None unless the rows are in one run of a file just as they are needed


class Job:
    """Some matrices on their way in. Its reader's lock guards the fields."""

    def __init__(self, reader: "PieceReader", pieces: deque[_Piece], prefetch: bool) -> None:
        self.pieces, self.prefetch = pieces, prefetch  # those not yet begun
        self.running = 0
        self.error: Exception | None = None
        self.done = not pieces  # nothing writes any more, though it may have failed
        self._reader = reader

    @property
    def filled(self) -> bool:
        return self.done and not self.error

    def wait(self) -> None:
        self._reader.await_end(self)
        if isinstance(self.error, InputError):  # by now it is a failure at run time
            raise RingError(str(self.error)) from self.error
        if self.error:
            raise self.error

    def hurry(self) -> None:
        self._reader.promote(self)

    def drop(self) -> None:
        self._reader.withdraw(self)

    def cancel(self) -> None:
        self.drop()
        self._reader.await_end(self)


class PieceReader:
    def __init__(self, files: AlignedFiles, threads: int) -> None:
        self.files = files
        self._count = threads
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._work, self._ended = threading.Condition(self._lock), threading.Condition(self._lock)
        self._demands, self._prefetches = deque[Job](), deque[Job]()
        self._running = {False: 0, True: 0}  # pieces, by whether they began as a prefetch
        self._converters = threading.Semaphore(_CONVERTERS)
        self._closed = False
        self._meter = threading.Lock()
        self._bytes = self._reading = 0
        self._read_s = self._repack_s = self._reading_since = 0.0

    def fill(
        self, ops: Ops, matrices: Iterable[tuple[StoredMatrix, Matrix]], prefetch: bool = False
    ) -> Job:
        pieces = deque[_Piece]()
        for stored, matrix in matrices:
            pieces.extend(self._cut(_Target(ops, stored, matrix)))
        job = Job(self, pieces, prefetch)
        with self._lock:
            if self._closed:
                raise RingError("the weights were asked for after their reader had closed")
            while len(self._threads) < self._count:
                thread = threading.Thread(target=self._serve, name="pipeline-read", daemon=True)
                thread.start()
                self._threads.append(thread)
            if pieces:
                (self._prefetches if prefetch else self._demands).append(job)
                self._wake()
        return job

    def totals(self) -> tuple[int, float, float]:
        return self._bytes, self._read_s, self._repack_s

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for job in (*self._demands, *self._prefetches):
                self._give_up(job)
            self._work.notify_all()
        while self._threads:
            self._threads.pop().join()

    def await_end(self, job: Job) -> None:
        with self._lock:
            self._ended.wait_for(lambda: job.done)

    def promote(self, job: Job) -> None:
        with self._lock:
            if job.prefetch and job.pieces:
                self._prefetches.remove(job)
                self._demands.append(job)
                job.prefetch = False
                self._wake()

    def withdraw(self, job: Job) -> None:
        with self._lock:
            self._give_up(job)
            self._wake()

    def read(self, extent: Extent, buffer: Buffer) -> Bytes:
        with self._meter:
            if not self._reading:
                self._reading_since = time.perf_counter()
            self._reading += 1
        try:
            return self.files.read(extent, buffer)
        finally:
            with self._meter:
                self._reading -= 1
                self._bytes += extent.size
                if not self._reading:
                    self._read_s += time.perf_counter() - self._reading_since

    def _cut(self, target: _Target) -> Iterator[_Piece]:
        stored, unit = target.stored, target.ops.fill_rows
        room = self.files.chunk - ALIGNMENT  # a piece seldom starts on a boundary
        most = room // row_bytes(stored.type, stored.columns)
        if extent_of(stored.read, 0, 1) is None:
            most = min(most, _CONVERTED_VALUES // stored.columns)
        units = -(-stored.rows // unit)
        count = -(-units // max(most // unit, 1))
        step = -(-units // count) * unit
        for start in range(0, stored.rows, step):
            stop = min(start + step, stored.rows)
            yield _Piece(target, start, stop, extent_of(stored.read, start, stop))

    def _queue(self) -> deque[Job] | None:
        """The one whose first piece may begin now."""
        if self._demands:
            return self._demands
        free = not self._running[False] and self._running[True] < (self._count + 1) // 2
        return self._prefetches if free and self._prefetches else None

    def _wake(self) -> None:
        """One thread, which wakes the next if work is left."""
        if self._queue():
            self._work.notify()

    def _give_up(self, job: Job) -> None:
        if job.pieces:
            (self._prefetches if job.prefetch else self._demands).remove(job)
            job.pieces.clear()
            job.error = job.error or cancelled()
        if not job.running:
            job.done = True
            self._ended.notify_all()

    def _serve(self) -> None:
        buffer = Buffer()
        while self._serve_one(buffer):
            pass

    def _serve_one(self, buffer: Buffer) -> bool:
        with self._lock:
            while not (queue := self._queue()):
                if self._closed:
                    return False
                self._work.wait()
            job = queue[0]
            piece, prefetch = job.pieces.popleft(), job.prefetch
            if not job.pieces:
                queue.popleft()
            job.running += 1
            self._running[prefetch] += 1
            self._wake()
        failure, seconds = None, 0.0
        try:
            seconds = self._fill(piece, buffer)
        except Exception as error:  # it is raised again where the job is awaited
            failure = error
        with self._lock:
            self._repack_s += seconds
            self._running[prefetch] -= 1
            job.running -= 1
            job.error = job.error or failure
            if failure or not job.pieces:
                self._give_up(job)
        return True

    def _fill(self, piece: _Piece, buffer: Buffer) -> float:
        """Returns the CPU time that was not for reading."""
        target, start, stop, extent = piece
        if extent:
            rows = self.read(extent, buffer).reshape(stop - start, -1)
            began = time.thread_time()
            target.ops.fill(target.matrix, start, rows)
        else:
            began = time.thread_time()
            with self._converters, read_through(_Conversion(self, target, self._converters)):
                target.ops.fill(target.matrix, start, target.stored.read(start, stop))
        return time.thread_time() - began


class _Conversion:
    """Serves the reads that a piece's conversion makes. While it waits, another may convert."""

    def __init__(self, reader: PieceReader, target: _Target, turns: threading.Semaphore) -> None:
        self._reader, self._target, self._turns = reader, target, turns

    def read(self, extent: Extent) -> Bytes:
        with self._standing_aside():
            return self._reader.read(extent, Buffer())

    def once(self, key: Hashable, make: Callable[[], Bytes]) -> Bytes:
        kept = self._target.kept
        with self._standing_aside():
            self._target.lock.acquire()
        try:
            if key not in kept:
                kept[key] = make()
            return kept[key]
        finally:
            self._target.lock.release()

    @contextmanager
    def _standing_aside(self) -> Iterator[None]:
        self._turns.release()
        try:
            yield
        finally:
            self._turns.acquire()
