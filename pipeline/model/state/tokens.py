"""The ids of a sequence's latest tokens, for a layer that goes by n-grams."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pipeline.batch import Span

from .layer import Extent, LayerState, Layout

NO_TOKEN = -1  # before a sequence's start


class TokenState(LayerState):
    """Keeps the `history` ids before each position that the sequence can go back to."""

    def __init__(self, history: int) -> None:
        super().__init__()
        self._history = history
        self._ids = np.empty(0, "<i4")  # up to `length`. Never written, so forks share it

    def claim(self, span: Span, final: bool) -> None:
        """A call of `extend` must follow."""
        self.truncate(span.start)

    def extend(self, ids: Sequence[int]) -> NDArray[np.int32]:
        """Takes a span's ids. Returns a row for each: itself, and then those before it."""
        self._ids = np.concatenate([self._ids, np.asarray(ids, "<i4")])
        self.length += len(ids)
        recent = np.r_[
            np.full(self._history, NO_TOKEN, "<i4"), self._ids[-len(ids) - self._history :]
        ]
        windows = np.lib.stride_tricks.sliding_window_view(recent, self._history + 1)
        return windows[-len(ids) :, ::-1]

    def size(self, counted: set[int]) -> int:
        return self._ids.nbytes

    @property
    def layout(self) -> Layout:
        return Layout("tokens", "i32", (self._history,))

    def own_extent(self, extent: Extent) -> Extent:
        return extent._replace(first=max(extent.committed - self._history, 0))

    def dump(self) -> tuple[Extent, list[bytes]]:
        return self.own_extent(Extent(0, self.committed, self.length)), [self._ids.tobytes()]

    def dump_bytes(self, extent: Extent) -> int | None:
        return 4 * (extent.length - extent.first) if extent == self.own_extent(extent) else None

    def load(self, extent: Extent, data: memoryview) -> None:
        _, self.committed, self.length = extent
        self._ids = np.frombuffer(bytes(data), "<i4")

    def _cut(self) -> None:
        self._ids = self._ids[: self.length - max(self.committed - self._history, 0)]

    def _trim(self) -> None:
        self._ids = self._ids[-(self.length - self.committed + self._history) :].copy()

    def _twin(self, length: int) -> Self:
        return copy.copy(self)
