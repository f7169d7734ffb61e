"""The states of a rank's layers, by sequence, and what a batch does to them besides its spans."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from pipeline.batch import Batch
from pipeline.errors import StateError

from .dumps import check_head, check_layer, dump_layer
from .layer import LayerState


class Sequences:
    """The state of every sequence in a range of layers. A sequence's states move in step.

    `new` gives an empty state for each of `layers`.
    """

    def __init__(self, layers: range, new: Callable[[], list[LayerState]]) -> None:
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

    def dump_piece(self, sequence: int, layer: int, offset: int, most: int) -> tuple[int, bytes]:
        """The size of a layer's dump, and a piece of it. The first piece must be asked first."""
        if not offset and sequence in self._states:
            state = self._states[sequence][self._layers.index(layer)]
            self._in_transfer[sequence] = layer, dump_layer(layer, state)
        current, dump = self._in_transfer.get(sequence, (None, bytearray()))
        if current != layer or not 0 <= offset < len(dump):
            raise StateError(f"there is no byte {offset} of sequence {sequence} to dump")
        if offset + most >= len(dump):
            del self._in_transfer[sequence]
        return len(dump), bytes(memoryview(dump)[offset : offset + most])

    def load_piece(self, sequence: int, layer: int, size: int, piece: bytes) -> None:
        """Fill a new sequence, layer by layer. If a piece is refused, it must be released."""
        states = self._states[sequence] = self._of(sequence)
        state = states[self._layers.index(layer)]
        current, dump = self._in_transfer.pop(sequence, (layer, bytearray()))
        if current != layer or state.length or len(dump) + len(piece) > size:
            raise StateError(f"a piece of layer {layer} came out of turn")
        check_head(layer, state, dump or piece, size)
        dump += piece
        if len(dump) < size:
            self._in_transfer[sequence] = layer, dump
        else:
            state.load(*check_layer(layer, state, dump))

    def _of(self, sequence: int) -> list[LayerState]:
        """A sequence's states. One that was never seen is empty."""
        return self._states.get(sequence) or self._new()
