"""The state of a layer that keeps nothing of a sequence, or several things."""

import copy
import zlib
from collections.abc import Sequence
from typing import Self

from pipeline.batch import Span

from .layer import Extent, LayerState, Layout


class EmptyState(LayerState):
    """Only the positions, so that the layer refuses the same batches and dumps as any other."""

    def claim(self, span: Span, final: bool) -> None:
        self.truncate(span.start)
        self.length = span.start + span.tokens

    def size(self, counted: set[int]) -> int:
        return 0

    @property
    def layout(self) -> Layout:
        return Layout("none", "", ())

    def dump(self) -> tuple[Extent, list[bytes]]:
        return Extent(0, self.committed, self.length), []

    def dump_bytes(self, extent: Extent) -> int | None:
        return None if extent.first else 0

    def load(self, extent: Extent, data: memoryview) -> None:
        _, self.committed, self.length = extent

    def _cut(self) -> None:
        pass

    def _trim(self) -> None:
        pass

    def _twin(self, length: int) -> Self:
        return copy.copy(self)


class CombinedState:
    """A layer's several states as one dump, in which theirs lie end to end.

    Its extent is that of the scans, which move in step. A cache's own follows from the commit.
    """

    def __init__(self, parts: Sequence[LayerState]) -> None:
        self._parts, self.length = parts, parts[0].length
        layouts = [part.layout for part in parts]
        self._scans = [layout.kind == "scan" for layout in layouts]
        number_type = next((one.number_type for one in layouts if one.kind == "pages"), "f32")
        shape = len(parts), zlib.crc32(repr([(one.kind, one.shape) for one in layouts]).encode())
        self.layout = Layout("scan+" if any(self._scans) else "pages+", number_type, shape)

    def dump(self) -> tuple[Extent, list[bytes]]:
        dumps = [part.dump() for part in self._parts]
        extent = dumps[self._scans.index(True) if any(self._scans) else 0][0]
        return extent, [piece for _, pieces in dumps for piece in pieces]

    def dump_bytes(self, extent: Extent) -> int | None:
        sizes = [part.dump_bytes(part.own_extent(extent)) for part in self._parts]
        return None if None in sizes else sum(filter(None, sizes))

    def load(self, extent: Extent, data: memoryview) -> None:
        for part in self._parts:
            own = part.own_extent(extent)
            size = part.dump_bytes(own) or 0
            part.load(own, data[:size])
            data = data[size:]
