"""The states of a rank's layers, by sequence, and their dumps.

A dump is one layer's state as bytes that any backend can load. docs/formats.md gives the format.
"""

import struct
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

from pipeline.batch import Batch
from pipeline.errors import StateError
from pipeline.params import MAX_CONTEXT

from .combined import CombinedState
from .gathered import GatheredState, ReplicatedState
from .layer import Extent, LayerState, Layout

Own: TypeAlias = LayerState | CombinedState  # all that a rank keeps for one layer
Dumped: TypeAlias = Own | GatheredState | ReplicatedState
View: TypeAlias = Callable[[Own], Dumped]  # gives all of a layer's state, for a rank's own

VERSION = 1
_MAGIC = b"PRSTATE\0"
_SHAPE = 8
# magic, version, layer, kind, number type, shape, extent
_HEADER = struct.Struct(f"<8sII8s8s{_SHAPE}I3I")
_CHECKSUM = struct.Struct("<I")
HEAD_BYTES = _HEADER.size


def own_state(state: Own) -> Own:
    """The View of a rank that is in no group."""
    return state


def _dump_layer(layer: int, state: Dumped) -> bytearray:
    kind, number_type, shape = _padded(state.layout)
    extent, parts = state.dump()
    header = _HEADER.pack(
        _MAGIC, VERSION, layer, kind.encode(), number_type.encode(), *shape, *extent
    )
    checksum = zlib.crc32(header)
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return bytearray().join([header, *parts, _CHECKSUM.pack(checksum)])


def _check_layer(layer: int, state: Dumped, dump: bytes | bytearray) -> tuple[Extent, memoryview]:
    """The arguments for `state.load`, if the dump fits it. Nothing is allocated."""
    _check_form(layer, dump, len(dump))
    covered = memoryview(dump)[: -_CHECKSUM.size]
    if (zlib.crc32(covered),) != _CHECKSUM.unpack_from(dump, len(covered)):
        raise _refusal(layer, "is damaged: its checksum does not match")
    return _check_head(layer, state, dump, len(dump)), covered[HEAD_BYTES:]


def _check_head(layer: int, state: Dumped, start: bytes | bytearray, size: int) -> Extent:
    """All that the start of a dump of `size` bytes shows, before the rest is taken in."""
    saved, extent = read_head(layer, start, size)
    labels = ("kind", "cache type", "shape")
    for label, theirs, ours in zip(labels, saved, _padded(state.layout), strict=True):
        if theirs != ours:
            raise _refusal(layer, f"has the {label} {theirs!r}, where this layer has {ours!r}")
    needed, held = state.dump_bytes(extent), size - HEAD_BYTES - _CHECKSUM.size
    if needed is None:
        raise _refusal(layer, f"has impossible positions: {tuple(extent)}")
    if needed != held:
        raise _refusal(layer, f"has {held} bytes of values, where its positions need {needed}")
    return extent


def read_head(layer: int, start: bytes | bytearray, size: int) -> tuple[Layout, Extent]:
    _check_form(layer, start, size)
    _, _, saved_layer, kind, number_type, *numbers = _HEADER.unpack_from(start)
    if saved_layer != layer:
        raise _refusal(layer, f"is that of layer {saved_layer}")
    extent = Extent(*numbers[_SHAPE:])
    if not extent.first <= extent.committed <= extent.length <= MAX_CONTEXT:
        raise _refusal(layer, f"has impossible positions: {tuple(extent)}")
    return Layout(_text(kind), _text(number_type), tuple(numbers[:_SHAPE])), extent


def _check_form(layer: int, start: bytes | bytearray, size: int) -> None:
    if not start.startswith(_MAGIC) or min(len(start), size - _CHECKSUM.size) < HEAD_BYTES:
        raise _refusal(layer, "is cut short, or is something else")
    if (version := _HEADER.unpack_from(start)[1]) != VERSION:
        raise _refusal(layer, f"has format version {version}, and this release reads {VERSION}")


def _refusal(layer: int, cause: str) -> StateError:
    return StateError(f"the saved state of layer {layer} {cause}")


def _padded(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape + (0,) * (_SHAPE - len(layout.shape)))


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode("latin-1")


class Sequences:
    """The state of every sequence in a range of layers. A sequence's states move in step.

    `new` gives empty states, and `layers` says whose each is. A layer has at least one.
    """

    def __init__(self, layers: Sequence[int], new: Callable[[], list[LayerState]]) -> None:
        self._layers = layers
        self._new = new
        self._states: dict[int, list[LayerState]] = {}
        # By sequence: the layer whose dump is on its way out or in, and its bytes.
        self._in_transfer: dict[int, tuple[int, bytearray]] = {}

    def __contains__(self, layer: int) -> bool:
        return layer in self._layers

    @property
    def size(self) -> int:
        """The bytes held, with what forks share counted once."""
        counted: set[int] = set()
        return sum(
            states[index].size(counted) * count
            for states in self._states.values()
            for index, count in self._kinds
        )

    @cached_property
    def _kinds(self) -> list[tuple[int, int]]:
        """One layer of each layout and their number, since such layers are always of one size."""
        layouts = [state.layout for state in self._new()]
        return [(layouts.index(layout), count) for layout, count in Counter(layouts).items()]

    def clear(self) -> None:
        self._states.clear()
        self._in_transfer.clear()

    def begin(self, batch: Batch) -> list[list[LayerState]]:
        """Fork, then release. Returns each span's states, once all are known to reach it."""
        for source, target, length in batch.forks:
            self._states[target] = [state.fork(length) for state in self._of(source)]
        for sequence in batch.released:
            self._states.pop(sequence, None)
            self._in_transfer.pop(sequence, None)
        found = {span.sequence: self._of(span.sequence) for span in batch.spans}
        if len(found) != len(batch.spans):
            raise StateError("a batch has two spans of one sequence")
        for span in batch.spans:
            found[span.sequence][0].check_reach(span.start)
        self._states |= found
        return list(found.values())

    def finish(self, batch: Batch) -> None:
        for sequence, position in batch.commits:
            for state in self._of(sequence):
                state.commit(position)

    def dump_piece(
        self, sequence: int, layer: int, offset: int, most: int, view: View = own_state
    ) -> tuple[int, bytes]:
        """The size of a layer's dump, and a piece of it. The first piece must be asked first."""
        if not offset and sequence in self._states:
            state = self.state_of(sequence, layer)
            self._in_transfer[sequence] = layer, _dump_layer(layer, view(state))
        current, dump = self._in_transfer.get(sequence, (None, bytearray()))
        if current != layer or not 0 <= offset < len(dump):
            raise StateError(f"there is no byte {offset} of sequence {sequence} to dump")
        if offset + most >= len(dump):
            del self._in_transfer[sequence]
        return len(dump), bytes(memoryview(dump)[offset : offset + most])

    def load_piece(
        self, sequence: int, layer: int, size: int, piece: bytes, view: View = own_state
    ) -> None:
        """Fill a new sequence, layer by layer. If a piece is refused, it must be released."""
        state = view(self.state_of(sequence, layer))
        current, dump = self._in_transfer.pop(sequence, (layer, bytearray()))
        if current != layer or state.length or len(dump) + len(piece) > size:
            raise StateError(f"a piece of layer {layer} came out of turn")
        _check_head(layer, state, dump or piece, size)
        dump += piece
        if len(dump) < size:
            self._in_transfer[sequence] = layer, dump
        else:
            state.load(*_check_layer(layer, state, dump))

    def state_of(self, sequence: int, layer: int) -> Own:
        """A sequence that was never seen begins with this."""
        states = self._states[sequence] = self._of(sequence)
        own = [state for state, owner in zip(states, self._layers, strict=True) if owner == layer]
        return own[0] if len(own) == 1 else CombinedState(own)

    def _of(self, sequence: int) -> list[LayerState]:
        """A sequence's states. One that was never seen is empty."""
        return self._states.get(sequence) or self._new()
