"""The queue and the threads through which all streamed weights are read.

The queue is csrc/reader.c, where the threads wait without the GIL. They read and repack native
matrices without leaving it, and come back to Python only for a piece that is a Python function.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any, TypeAlias

from pipeline.errors import InputError, RingError

from .gpus import NOT_BUILT, has_native_ops
from .interface import Matrix

_HAS_QUEUE = has_native_ops()
if _HAS_QUEUE:
    from . import _native

log = logging.getLogger(__name__)

Piece: TypeAlias = Callable[[], None]
Places: TypeAlias = Sequence[Sequence[int]]  # for each matrix, a file's handle and an offset

FILLING, FILLED, FAILED, DROPPED = range(4)  # reader.h's outcomes


class Job:
    """Reads that were queued together. Keep a job until it is done, and `wait` before using it."""

    def __init__(self, fill: object, pieces: Iterable[Piece] = ()) -> None:
        self._fill = fill  # the C's record of the job, or None if it ran without the queue
        self.pieces = deque(pieces)  # those in Python that have not begun
        self.error: Exception | None = None

    @property
    def done(self) -> bool:
        """Whether the job has stopped writing, though it may have failed."""
        return self._outcome() != FILLING

    @property
    def filled(self) -> bool:
        """Whether the job is done, with no failure."""
        return self._outcome() == FILLED and not self.error

    def wait(self) -> None:
        """Return once the job is filled, or raise its failure."""
        self._await_end()
        if isinstance(self.error, InputError):  # by now it is a failure at run time
            raise RingError(str(self.error)) from self.error
        if self.error:
            raise self.error
        if self._outcome() == DROPPED:
            raise RingError("the reading of some weights was cancelled")

    def hurry(self) -> None:
        """Make a prefetch a demand."""
        if self._fill:
            _native.hurry_fill(self._fill)

    def drop(self) -> None:
        """Begin no more pieces. If any were left, the job has failed."""
        if self._fill:
            _native.drop_fill(self._fill)

    def cancel(self) -> None:
        """Drop the job, and return once it is done."""
        self.drop()
        self._await_end()

    def _outcome(self) -> int:
        return _native.fill_outcome(self._fill) if self._fill else FILLED

    def _await_end(self) -> None:
        if self._fill:
            _native.await_fill(self._fill)
        self.pieces.clear()  # any that are left would keep their matrices' memory


class ReadQueue:
    """Runs pieces in the order given, on threads that start with the first job.

    No prefetch begins while a demand is waiting or running, or takes over half of the threads.
    """

    def __init__(self, chunk: int, threads: int) -> None:
        self._chunk, self._thread_count = chunk, threads
        self._reader: object = None
        self._threads: list[threading.Thread] = []
        self._tickets = count()
        self._jobs: dict[int, Job] = {}  # those with pieces in Python, by ticket
        self._final_totals = 0, 0.0, 0.0
        self._stopped = False
        self._lock = threading.Lock()

    def start_matrices(
        self, ops: Any, matrices: Sequence[Matrix], places: Places, prefetch: bool
    ) -> object:
        """Queue matrices of the native ops whose stored rows lie end to end at their places.

        Returns the fill that a Job is made from. A read that fails is not tried again.
        """
        handles = tuple([(m.handle, *place) for m, place in zip(matrices, places, strict=True)])
        with self._lock:
            return _native.start_fill(self._running_reader(), ops.context, handles, prefetch)

    def start_pieces(self, pieces: Sequence[Piece], prefetch: bool = False) -> Job:
        """Queue Python functions. The first to raise ends the job, whose `wait` raises it again."""
        if not _HAS_QUEUE:
            return _run_now(pieces)
        with self._lock:
            self._jobs = {ticket: job for ticket, job in self._jobs.items() if not job.done}
            ticket = next(self._tickets)
            fill = _native.start_pieces(self._running_reader(), ticket, len(pieces), prefetch)
            self._jobs[ticket] = job = Job(fill, pieces)
        return job

    def totals(self) -> tuple[int, float, float]:
        """Of native matrices: bytes read, seconds with a read under way, CPU seconds repacking."""
        reader = self._reader
        return _native.totals_read(reader) if reader else self._final_totals

    def stop(self) -> None:
        """Drop every job, and let the threads end."""
        self._stopped = True
        if reader := self._reader:
            _native.stop_reader(reader)

    def close(self) -> None:
        """Stop, and return once nothing writes any more."""
        with self._lock:
            self.stop()
        while self._threads:
            self._threads.pop().join()
        self._final_totals, self._reader = self.totals(), None
        self._jobs.clear()

    def _running_reader(self) -> object:
        if self._stopped:
            raise RingError("the weights were asked for after their reader had closed")
        self._reader = self._reader or _native.reader(self._chunk, self._thread_count)
        for index in range(len(self._threads), self._thread_count):
            thread = threading.Thread(None, self._serve, "pipeline-read", (index,), daemon=True)
            thread.start()
            self._threads.append(thread)
        return self._reader

    def _serve(self, thread: int) -> None:
        while (ticket := _native.serve_reader(self._reader, thread)) >= 0:
            self._run_piece(thread, ticket)

    def _run_piece(self, thread: int, ticket: int) -> None:
        with self._lock:
            job = self._jobs[ticket]
        try:
            piece = job.pieces.popleft()
            piece()
        except Exception as error:
            job.error = job.error or error
        _native.end_piece(self._reader, thread, job.error is None)


def _run_now(pieces: Iterable[Piece]) -> Job:
    """For an installation without the C extension, which has no queue."""
    _warn_of_no_queue()
    job = Job(None)
    try:
        for piece in pieces:
            piece()
    except Exception as error:
        job.error = error
    return job


@cache
def _warn_of_no_queue() -> None:
    log.warning("streamed weights are read one piece at a time, which is slow: %s", NOT_BUILT)
