"""Weights kept at exactly their stored size, and expanded to float32 a slab of rows at a time."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from pipeline.errors import InputError
from pipeline.kernels.interface import WEIGHT_TYPES, Bytes, StoredMatrix
from pipeline.kernels.interface.base import MATRIX_ALIGNMENT

from .blocks import Fields, Layout, LookUp
from .devices import to_device
from .linear_types import LINEAR_TYPES
from .table_types import TABLE_TYPES

Parts: TypeAlias = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # the tensors of a matrix

BLOCK_TYPES = LINEAR_TYPES | TABLE_TYPES
_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

PIECE_WEIGHTS = 1 << 21  # read from the file at a time
CPU_SLAB_WEIGHTS = 1 << 18  # 1 MiB of float32, which is still in the cache when it is multiplied
GPU_SLAB_WEIGHTS = 1 << 24  # 64 MiB: there the cost is in launching kernels


def row_ranges(rows: int, columns: int, weights: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """Cut rows into ranges of about `weights` weights that start at multiples of `unit`."""
    step = max(1, weights // (columns * unit)) * unit
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def block_layout(stored: StoredMatrix) -> tuple[int, Layout]:
    """The blocks in a row, and the fields of each. A row of floats counts as one block."""
    if stored.type in _FLOAT_DTYPES:
        return 1, {"floats": (_FLOAT_DTYPES[stored.type], stored.columns)}
    if stored.type not in BLOCK_TYPES:
        raise InputError(
            f"{stored.name} has the unsupported type {stored.type}; "
            f"the supported ones are {', '.join(WEIGHT_TYPES)}"
        )
    weights, layout, _ = BLOCK_TYPES[stored.type]
    if stored.columns % weights:
        raise InputError(
            f"{stored.name} has {stored.columns} columns, "
            f"but {stored.type} needs a multiple of {weights}"
        )
    return stored.columns // weights, layout


def split_fields(stored: StoredMatrix, rows: Bytes, device: torch.device) -> Fields:
    """Stored rows, with each field apart and so aligned: `[rows, blocks, length]`."""
    blocks, layout = block_layout(stored)
    data = rows.reshape(len(rows), blocks, -1)
    fields, offset = {}, 0
    for name, (dtype, length) in layout.items():
        end = offset + dtype.itemsize * length
        fields[name] = to_device(data[..., offset:end], device).view(dtype)
        offset = end
    return fields


def bytes_for(parts: Parts) -> int:
    sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in parts.values())
    return sum(size + -size % MATRIX_ALIGNMENT for size in sizes)


def place(parts: Parts, device: torch.device, memory: Tensor | None) -> Fields:
    """Empty tensors: end to end in `memory`, or else on their own."""
    tensors = {}
    for name, (dtype, shape) in parts.items():
        if memory is None:
            tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        else:
            tensors[name] = memory[: dtype.itemsize * math.prod(shape)].view(dtype).view(shape)
            memory = memory[bytes_for({name: (dtype, shape)}) :]
    return tensors


def plain_parts(stored: StoredMatrix) -> Parts:
    blocks, layout = block_layout(stored)
    return {name: (dtype, (stored.rows, blocks, n)) for name, (dtype, n) in layout.items()}


class TorchMatrix:
    """A weight of any type. Its values equal gguf-py's, bit for bit.

    Given `memory`, it lies there and is yet to be filled.
    """

    def __init__(
        self,
        stored: StoredMatrix,
        device: torch.device,
        look_up: LookUp,
        memory: Tensor | None = None,
    ) -> None:
        self.rows, self.columns = stored.rows, stored.columns
        self._stored, self._device, self._look_up = stored, device, look_up
        self._slab_weights = CPU_SLAB_WEIGHTS if device.type == "cpu" else GPU_SLAB_WEIGHTS
        self._fields = place(plain_parts(stored), device, memory)
        if memory is None:
            for start, stop in row_ranges(self.rows, self.columns, PIECE_WEIGHTS):
                self.fill(start, stored.read(start, stop))

    def fill(self, first: int, rows: Bytes) -> None:
        for name, piece in split_fields(self._stored, rows, self._device).items():
            self._fields[name][first : first + len(rows)] = piece

    def take(self, index: Tensor) -> Tensor:
        """float32 `[len(index), columns]`."""
        return self._expand({name: f.index_select(0, index) for name, f in self._fields.items()})

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ W.T`, in a new tensor."""
        y = x.new_empty((x.shape[0], self.rows))
        for start, stop in row_ranges(self.rows, self.columns, self._slab_weights):
            slab = self._expand({name: f[start:stop] for name, f in self._fields.items()})
            y[:, start:stop] = x @ slab.T
        return y

    def _expand(self, fields: Fields) -> Tensor:
        if self._stored.type in _FLOAT_DTYPES:
            return fields["floats"].float().flatten(1)
        return BLOCK_TYPES[self._stored.type].decode(fields, self._look_up).values().flatten(1)
