"""The state of a layer that a group shares, as the one dump that a single rank would give."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import AttentionSpec
from pipeline.model.slices import Index

from .combined import CombinedState
from .layer import Extent, LayerState, Layout

Deliver: TypeAlias = Callable[[int, Extent, bytes], None]  # gives a member its own dump


class ReplicatedState:
    """Stands in for the leader's state of a layer, where the `others` each keep the same."""

    def __init__(
        self, own: LayerState | CombinedState, others: Sequence[int], deliver: Deliver
    ) -> None:
        self._own, self._others, self._deliver = own, others, deliver
        self.length, self.layout = own.length, own.layout
        self.dump, self.dump_bytes = own.dump, own.dump_bytes

    def load(self, extent: Extent, data: memoryview) -> None:
        self._own.load(extent, data)
        for member in self._others:
            self._deliver(member, extent, bytes(data))


class GatheredState:
    """Stands in for the leader's own LayerState while a layer is dumped or loaded.

    `places` has each member's `Slice.state`. `fetch` gives the other members' dumps.
    """

    def __init__(
        self,
        own: LayerState | CombinedState,
        places: Sequence[tuple[Index, ...]],
        fetch: Callable[[], Sequence[bytes | bytearray]],
        deliver: Deliver,
    ) -> None:
        self._own, self._places, self._fetch, self._deliver = own, places, fetch, deliver
        self.length = own.length
        counts = [1 + max(int(index.max()) for index in axis) for axis in zip(*places, strict=True)]
        self.layout = _resized(own.layout, counts)

    def dump(self) -> tuple[Extent, list[bytes]]:
        extent, parts = self._own.dump()
        whole = bytearray(_size(self.layout, extent))
        for place, data in zip(self._places, [b"".join(parts), *self._fetch()], strict=True):
            for target, source, index in self._beside(whole, data, place):
                target[:, index] = source
        return extent, [bytes(whole)]

    def dump_bytes(self, extent: Extent) -> int | None:
        return None if self._own.dump_bytes(extent) is None else _size(self.layout, extent)

    def load(self, extent: Extent, data: memoryview) -> None:
        for member, place in enumerate(self._places):
            part = bytearray(_size(_resized(self.layout, list(map(len, place))), extent))
            for source, target, index in self._beside(data, part, place):
                target[:] = source[:, index]
            if member:
                self._deliver(member, extent, bytes(part))
            else:
                self._own.load(extent, memoryview(part))

    def _beside(
        self, whole: Any, part: Any, place: tuple[Index, ...]
    ) -> list[tuple[NDArray[Any], NDArray[Any], Index]]:
        """Each array of the two dumps, with where along their second axis the part belongs."""
        own = _resized(self.layout, list(map(len, place)))
        indices = [*place, *place] if own.kind == "pages" else [*place, np.zeros(1, np.intp)]
        return list(zip(_arrays(self.layout, whole), _arrays(own, part), indices, strict=True))


def _resized(layout: Layout, counts: Sequence[int]) -> Layout:
    """With so many cached heads, or so many heads and channels."""
    shape = list(layout.shape)
    if layout.kind == "pages":
        shape[0] = counts[0] // 2  # keys and values
    else:
        shape[1], shape[5] = counts
    return layout._replace(shape=tuple(shape))


def _record(layout: Layout) -> np.dtype[np.void]:
    kv_heads, dim, latent, _ = layout.shape
    return AttentionSpec(kv_heads, kv_heads, dim, 1, 0, layout.number_type, latent=latent).record


def _size(layout: Layout, extent: Extent) -> int:
    positions = extent.length - extent.first
    if layout.kind == "pages":
        return positions * _record(layout).itemsize
    hidden, heads, key_dim, value_dim, history, channels, _ = layout.shape
    return 4 * (heads * key_dim * value_dim + history * channels + positions * hidden)


def _arrays(layout: Layout, data: Any) -> list[NDArray[Any]]:
    if layout.kind == "pages":
        records = np.frombuffer(data, _record(layout))
        return [records["values"], records["scales"]]
    _, heads, key_dim, value_dim, history, channels, _ = layout.shape
    ends = np.cumsum([heads * key_dim * value_dim, history * channels])
    memory, inputs, rows = np.split(np.frombuffer(data, "<f4"), ends)
    return [memory.reshape(1, heads, -1), inputs.reshape(history, channels), rows[None, None]]
