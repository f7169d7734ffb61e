"""A backend's own way to fill matrices from files, if it has one."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol, TypeAlias

from .base import Matrix

Places: TypeAlias = Sequence[Sequence[int]]  # for each matrix, a file's descriptor and an offset


class Outcome(IntEnum):
    """Once a fill has any but the first, nothing writes to its matrices."""

    FILLING = 0
    FILLED = 1
    FAILED = 2  # a read failed or came short, and was not tried again
    DROPPED = 3


class Fill(Protocol):
    """Letting go of it drops it, and waits."""

    def outcome(self) -> int: ...

    def wait(self) -> None: ...

    def hurry(self) -> None:
        """Make a prefetch a demand."""

    def drop(self) -> None:
        """Begin no more pieces."""


class FileReader(Protocol):
    """Cuts and orders its work as model/files/direct.py does."""

    def start(self, matrices: Sequence[Matrix], places: Places, prefetch: bool) -> Fill:
        """Each view's stored rows lie end to end at its place."""

    def totals(self) -> tuple[int, float, float]:
        """Bytes read, seconds with a read under way, and CPU seconds of repacking."""

    def close(self) -> None: ...


class FileOps(Protocol):
    def file_reader(self, chunk: int, threads: int) -> FileReader | None:
        """`chunk` is a multiple of 4096."""
