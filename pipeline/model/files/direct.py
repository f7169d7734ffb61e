"""Fills matrices from their files, in aligned pieces that threads read and repack side by side.

No prefetch begins while a demand is waiting or being read, or takes over half of the threads.
Rows that lie in a file just as they are needed go to the backend's own reader, if it has one.
All else goes to pieces.py, and so does whatever fails there, to be tried again.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from pipeline.kernels.interface import Matrix, Ops, StoredMatrix
from pipeline.kernels.interface.files import FileReader, Fill, Outcome, Places

from .aligned import AlignedFiles
from .blob import Placed, extent_of
from .pieces import PieceReader, cancelled
from .version import FileChanged


class Job(Protocol):
    """Some matrices on their way in. Keep it until it is done, and `wait` before using them."""

    @property
    def done(self) -> bool:
        """Nothing writes to them now."""

    @property
    def filled(self) -> bool:
        """Done, and with no failure."""

    def wait(self) -> None:
        """Raises RingError if they cannot be read."""

    def hurry(self) -> None:
        """Make a prefetch a demand."""

    def drop(self) -> None:
        """Begin no more pieces. If there were any, the job has failed."""

    def cancel(self) -> None:
        """The same, but returns only when it is done."""


def rows_of(stored: StoredMatrix, first: int, count: int) -> StoredMatrix:
    read = stored.read
    shifted = Placed(
        lambda start, stop: read(first + start, first + stop),
        lambda start, stop: extent_of(read, first + start, first + stop),
    )
    return StoredMatrix(stored.name, stored.type, count, stored.columns, shifted)


class DirectReader:
    """Threads start with the first job. Each has a buffer of one piece: about `chunk` bytes, but
    at least the rows that a backend fills at a time."""

    def __init__(self, chunk: int, threads: int) -> None:
        self.files = AlignedFiles(chunk)
        self._threads = threads
        self._pieces = PieceReader(self.files, threads)
        self._own: dict[Ops, FileReader | None] = {}
        self._lock = threading.Lock()
        self._closed = False

    def fill(
        self, ops: Ops, matrices: Iterable[tuple[StoredMatrix, Matrix]], prefetch: bool = False
    ) -> Job:
        """Returns at once. Pieces begin in the order given."""
        pairs = list(matrices)
        places = self.locate(stored for stored, _ in pairs)
        return self.fill_from(ops, places, [m for _, m in pairs], lambda: pairs, prefetch)

    def locate(self, matrices: Iterable[StoredMatrix]) -> Places | None:
        """None unless each lies in one run of a file that stays open."""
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
        pairs: Callable[[], Iterable[tuple[StoredMatrix, Matrix]]],
        prefetch: bool,
    ) -> Job:
        """`fill(ops, pairs())` for matrices that were located before, which is much quicker."""
        if places and ops not in self._own:
            with self._lock:
                if ops not in self._own and not self._closed:
                    self._own[ops] = ops.file_reader(self.files.chunk, self._threads)
        if not places or self._closed or not (own := self._own[ops]):
            return self._pieces.fill(ops, pairs(), prefetch)
        fill = own.start(matrices, places, prefetch)
        check = partial(self.files.check, {handle for handle, _ in places})
        return _BackendJob(fill, check, lambda: self._pieces.fill(ops, pairs()))

    def stats(self) -> dict[str, float]:
        """`read_s` is while the drive had any read to do, and `repack_s` the threads' CPU time."""
        totals = [reader.totals() for reader in (self._pieces, *self._own.values()) if reader]
        count, read_s, repack_s = map(sum, zip(*totals, strict=True))
        direct = self.files.direct
        return {"bytes_read": count, "read_s": read_s, "repack_s": repack_s, "direct": direct}

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for reader in filter(None, self._own.values()):
            reader.close()
        self._pieces.close()
        self.files.close()


class _BackendJob:
    def __init__(self, fill: Fill, check: Callable[[], None], again: Callable[[], Job]) -> None:
        self._fill, self._check, self._again = fill, check, again
        self._retry: Job | None = None
        self._is_checked = False
        self.hurry, self.drop = fill.hurry, fill.drop

    @property
    def done(self) -> bool:
        return self._retry.done if self._retry else self._fill.outcome() != Outcome.FILLING

    @property
    def filled(self) -> bool:
        if self._retry:
            return self._retry.filled
        if not self._is_checked and self._fill.outcome() == Outcome.FILLED:
            with suppress(FileChanged, OSError):  # `wait` then reads again, and that says why
                self._check()
                self._is_checked = True
        return self._is_checked

    def wait(self) -> None:
        self._fill.wait()
        if self._fill.outcome() == Outcome.DROPPED:
            raise cancelled()
        if not self.filled:
            self._retry = self._retry or self._again()
            self._retry.wait()

    def cancel(self) -> None:
        self._fill.drop()
        self._fill.wait()
        if self._retry:
            self._retry.cancel()
