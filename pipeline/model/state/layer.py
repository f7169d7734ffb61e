"""The interface of every kind of layer state, so that all ranks accept the same batches."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from pipeline.batch import Span
from pipeline.errors import StateError


class Layout(NamedTuple):
    """All that decides how a layer's dump is read."""

    kind: str
    number_type: str
    shape: tuple[int, ...]


class Extent(NamedTuple):
    """The positions that a dump covers."""

    first: int  # of those that are stored one by one
    committed: int
    length: int


class LayerState(ABC):
    """One layer's memory of one sequence. It can go back to 0, or as far as `committed`."""

    def __init__(self) -> None:
        self.length = 0
        self.committed = 0

    def check_reach(self, position: int) -> None:
        if position > self.length:
            raise StateError(f"position {position} is past its sequence's end at {self.length}")
        if position and position < self.committed:
            raise StateError(
                f"a sequence cannot go back to {position}, since it was committed up to "
                f"{self.committed}"
            )

    def truncate(self, length: int) -> None:
        if length != self.length:
            self.check_reach(length)
            self.length, self.committed = length, min(self.committed, length)
            self._cut()

    def commit(self, position: int) -> None:
        """Give up going back to before `position`, and free what only that needed."""
        if position > self.committed:
            self.check_reach(position)
            self.committed = position
            self._trim()

    def fork(self, length: int) -> Self:
        """A state of the first `length` positions. The two share memory until either writes."""
        self.check_reach(length)
        twin = self._twin(length)
        twin.truncate(length)
        return twin

    @abstractmethod
    def claim(self, span: Span, final: bool) -> Any:
        """Go back to the span's start, and return the run with which the mixer computes it.

        A final span is about to be committed whole.
        """

    @abstractmethod
    def size(self, counted: set[int]) -> int:
        """Bytes held. A shared part counts unless its id is in `counted`, which it then joins."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def dump(self) -> tuple[Extent, list[bytes]]: ...

    @abstractmethod
    def dump_bytes(self, extent: Extent) -> int | None:
        """How long a dump of this extent is, or None if no state of this layer has it."""

    @abstractmethod
    def load(self, extent: Extent, data: memoryview) -> None:
        """Fill a new state from `dump_bytes(extent)` bytes."""

    @abstractmethod
    def _cut(self) -> None:
        """Drop what lies past `length`."""

    @abstractmethod
    def _trim(self) -> None:
        """Drop what no position from `committed` on needs."""

    @abstractmethod
    def _twin(self, length: int) -> Self:
        """A copy that shares its memory, and may go on by itself once it is cut to `length`."""
