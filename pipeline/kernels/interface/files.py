"""A backend's own way to fill matrices from files, if it has one."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol, TypeAlias

from .base import Matrix

Places: TypeAlias = Sequence[Sequence[int]]  # for each matrix, a file's descriptor and an offset


class Outcome(IntEnum):
    """The state of a Fill. Once it is not FILLING, nothing writes to the matrices."""

    FILLING = 0
    FILLED = 1
    FAILED = 2  # a read failed or came short, and was not tried again
    DROPPED = 3


class Fill(Protocol):
    """A read into matrices, in the background. Losing the last reference drops it, and waits."""

    def outcome(self) -> int: ...

    def wait(self) -> None: ...

    def hurry(self) -> None:
        """Make a prefetch a demand."""

    def drop(self) -> None:
        """Begin no more pieces."""


class FileReader(Protocol):
    """Threads that fill matrices from files, with demands before prefetches."""

    def start(self, matrices: Sequence[Matrix], places: Places, prefetch: bool) -> Fill:
        """Each view's stored rows lie end to end at its place."""

    def totals(self) -> tuple[int, float, float]:
        """Bytes read, seconds with a read under way, and CPU seconds of repacking."""

    def close(self) -> None: ...


class FileOps(Protocol):
    """A backend's op for reading weights from disk."""

    def file_reader(self, chunk: int, threads: int) -> FileReader | None:
        """`chunk` is a multiple of 4096."""
