"""A tensor that is still in its file, and views of it that are read piece by piece."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.errors import InputError
from pipeline.kernels.block_types import BLOCKS, FLOAT_TYPES, GGUF_WEIGHT_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import Bytes, Floats
from pipeline.model.config import Shape

from .blob import READING, Extent, FileVersion, Placed, TensorInfo, extent_of, read_range
from .dequantise import dequantised

_GAP_ROWS = 256  # rows this close together are fetched in one read
_SLAB_VALUES = 1 << 17  # transposed at a time


@dataclass(frozen=True)
class Tensor:
    """A tensor whose rows are read on demand.

    Its rows run over every axis but the last, so a stack of matrices is one long matrix.
    """

    label: str  # for messages
    type: str
    shape: Shape
    read: Callable[[int, int], Bytes]  # rows [start, stop), at least one, as [rows, bytes a row]
    widened: bool = False  # floats that were stored in 8 bits or fewer, and need no more in memory
    is_converted: bool = False  # from the type that the model has it in

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def read_rows(self) -> Placed:
        """As `read`, but checked, and perhaps of no rows."""
        return Placed(self._read_checked, partial(extent_of, self.read))

    def _read_checked(self, start: int, stop: int) -> Bytes:
        if not 0 <= start <= stop <= self.height:
            raise IndexError(f"rows [{start}, {stop}) are not within [0, {self.height})")
        if start == stop:
            return np.empty((0, row_bytes(self.type, self.shape[-1])), np.uint8)
        return self.read(start, stop)

    def read_floats(self, start: int, stop: int) -> Floats:
        self.require_weights()
        return dequantised(self.type, self.read_rows(start, stop), self.shape[-1])

    def floats(self) -> Floats:
        return np.array(self.read_floats(0, self.height)).reshape(self.shape)

    def require_weights(self) -> None:
        if self.type not in WEIGHT_TYPES:
            raise InputError(
                f"{self.label} is stored as {self.type:.20}, which is not supported. "
                "Use float weights, or another quantisation such as Q8_0 or Q4_0."
            )

    def misshapen(self, wanted: object) -> InputError:
        return InputError(
            f"{self.label} has the shape {list(self.shape)}, but the config implies {wanted}. "
            "Check that all the files come from one model."
        )

    def fitted(self, shape: Shape) -> "Tensor":
        """In `shape`, which may differ from its own only by axes of length 1."""
        if [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
            raise self.misshapen(list(shape))
        return self.reshaped(shape)

    def reshaped(self, shape: Shape) -> "Tensor":
        """Only a change of the last axis reads the tensor."""
        if math.prod(shape) != math.prod(self.shape):
            raise self.misshapen(list(shape))
        if shape[-1:] == self.shape[-1:]:
            return replace(self, shape=shape)
        return self.mapped(lambda values: values.reshape(shape))

    def mapped(self, function: Callable[[Floats], ArrayLike]) -> "Tensor":
        """`function` of all its values, which are read at once: for small tensors."""
        try:
            values = np.ascontiguousarray(function(self.floats()), np.float32)
        except (ValueError, IndexError) as error:
            raise self.misshapen("another") from error
        data = values.reshape(-1, values.shape[-1]).view(np.uint8)
        return replace(self, type="F32", shape=values.shape, read=lambda a, b: data[a:b])

    def rows(self, chosen: ArrayLike, of: int | None = None) -> "Tensor":
        """The chosen rows of each matrix, or values of a vector, out of `of` or as many."""
        of = of or np.size(chosen)
        if self.shape[-2:][:1] != (of,):
            raise self.misshapen(f"{of} rows")
        index = np.asarray(chosen, np.intp).ravel()
        count = len(index)
        if len(self.shape) == 1:
            return self.mapped(lambda values: values[index])

        def read(start: int, stop: int) -> Bytes:
            matrix, row = np.divmod(np.arange(start, stop), count)
            wanted = matrix * of + index[row]
            order = np.argsort(wanted)
            gaps = np.flatnonzero(np.diff(wanted[order]) > _GAP_ROWS) + 1
            parts = [
                self.read(int(near[0]), int(near[-1]) + 1)[near - near[0]]
                for near in np.split(wanted[order], gaps)
            ]
            return np.concatenate(parts)[np.argsort(order)]

        def locate(matrix: int, start: int, stop: int) -> Extent | None:
            first = matrix * of + int(index[0])
            return extent_of(self.read, first + start, first + stop)

        shape = (*self.shape[:-2], count, self.shape[-1])
        if count and (np.diff(index) == 1).all():
            return replace(self, shape=shape, read=Placed(read, _within(count, locate)))
        return replace(self, shape=shape, read=read)

    def columns(self, chosen: ArrayLike, of: int | None = None) -> "Tensor":
        """The same for the last axis. Quantised blocks do not survive it."""
        index, plain = np.asarray(chosen, np.intp).ravel(), self._as_floats()
        if self.shape[-1:] != (of or len(index),):
            raise self.misshapen(f"{of or len(index)} columns")

        def read(start: int, stop: int) -> Bytes:
            values = plain.read(start, stop).view(f"u{row_bytes(plain.type, 1)}")
            return values.take(index, axis=1).view(np.uint8)

        return replace(plain, shape=(*self.shape[:-1], len(index)), read=read)

    def transposed(self) -> "Tensor":
        """The last two axes swapped. One matrix of a stack is held at a time."""
        if len(self.shape) < 2 or not self.height:
            raise self.misshapen("a matrix")
        plain, (*lead, rows, columns) = self._as_floats(), self.shape

        def matrix(number: int) -> Bytes:
            out = np.empty((columns, rows), f"u{row_bytes(plain.type, 1)}")
            first, step = number * rows, max(_SLAB_VALUES // columns, 1)
            for row in range(0, rows, step):
                data = plain.read(first + row, first + min(row + step, rows))
                out[:, row : row + step] = data.view(out.dtype).T
            return out.view(np.uint8)

        latest = LatestMatrix()

        def read_one(number: int, start: int, stop: int) -> Bytes:
            return latest((matrix, number), partial(matrix, number))[start:stop]

        read = _across(columns, read_one)
        return replace(plain, shape=(*lead, columns, rows), read=read)

    def _as_floats(self) -> "Tensor":
        if self.type in FLOAT_TYPES:
            return self
        return replace(
            self,
            type="F32",
            read=lambda a, b: self.read_floats(a, b).view(np.uint8),
            widened=self.type in GGUF_WEIGHT_TYPES,  # the others are never rounded again
        )


class LatestMatrix:
    """Keeps the last matrix that had to be made whole, since its rows are read a few at a time."""

    def __init__(self) -> None:
        self._held: tuple[Hashable, Bytes] | None = None

    def __call__(self, key: Hashable, make: Callable[[], Bytes]) -> Bytes:
        if reading := READING.get():  # a streamed tensor lives on, and must keep no matrix
            return reading.once(key, make)
        if not (held := self._held) or held[0] != key:
            self._held = held = key, make()
        return held[1]


def transposed_array(values: NDArray[Any]) -> NDArray[Any]:
    """A copy, made a slab at a time, which stays in the cache."""
    out, step = np.empty(values.shape[::-1], values.dtype), 16
    for row in range(0, len(values), step):
        out[:, row : row + step] = values[row : row + step].T
    return out


def blank(label: str, info: TensorInfo) -> Tensor:
    """A tensor that has a stored one's type and shape, and holds zeros."""
    shape = info.shape or (1,)
    size = info.size // max(math.prod(shape[:-1]), 1)
    return Tensor(label, info.type, shape, lambda a, b: np.zeros((b - a, size), np.uint8))


def in_file(name: str, path: Path, info: TensorInfo, version: FileVersion | None = None) -> Tensor:
    shape = info.shape or (1,)
    size = info.size // max(math.prod(shape[:-1]), 1)

    def read(start: int, stop: int) -> Bytes:
        return read_range(*locate(start, stop)).reshape(stop - start, size)

    def locate(start: int, stop: int) -> Extent:
        return Extent(path, info.offset + start * size, (stop - start) * size, version)

    return Tensor(f"{name} in {path}", info.type, shape, Placed(read, locate))


def stacked(*matrices: Tensor) -> Tensor:
    """Tensors of one shape and type, along a new first axis."""
    first = matrices[0]
    for matrix in matrices:
        if matrix.shape != first.shape:
            raise matrix.misshapen(list(first.shape))
        if matrix.type != first.type:
            raise InputError(
                f"{matrix.label} is {matrix.type:.20}, but {first.label} is {first.type:.20}. "
                "A layer's experts must be stored in one type."
            )
    read = _across(first.height, lambda number, start, stop: matrices[number].read(start, stop))
    locate = _within(first.height, lambda number, a, b: extent_of(matrices[number].read, a, b))
    return replace(first, shape=(len(matrices), *first.shape), read=Placed(read, locate))


def row_bytes(kind: str, columns: int) -> int:
    return BLOCKS[kind].row_bytes(columns)


def _within(
    rows: int, locate: Callable[[int, int, int], Extent | None]
) -> Callable[[int, int], Extent | None]:
    """As `_across`, but rows of two matrices are never taken for one extent."""

    def locate_within(start: int, stop: int) -> Extent | None:
        matrix, row = divmod(start, rows)
        return locate(matrix, row, row + stop - start) if row + stop - start <= rows else None

    return locate_within


def _across(rows: int, read: Callable[[int, int, int], Bytes]) -> Callable[[int, int], Bytes]:
    """A reader of matrices of `rows` rows end to end, from `read(matrix, start, stop)`."""

    def read_across(start: int, stop: int) -> Bytes:
        edges = [start, *range(start - start % rows + rows, stop, rows), stop]
        parts = [read(a // rows, a % rows, a % rows + b - a) for a, b in pairwise(edges)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return read_across
