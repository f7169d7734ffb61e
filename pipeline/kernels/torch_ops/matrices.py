"""Weights kept at exactly their stored size, and expanded to float32 a slab of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pipeline.errors import InputError
from pipeline.kernels.interface import WEIGHT_TYPES, StoredMatrix
from pipeline.kernels.torch_ops.blocks import Fields, Layout, LookUp
from pipeline.kernels.torch_ops.devices import to_device
from pipeline.kernels.torch_ops.linear_types import LINEAR_TYPES
from pipeline.kernels.torch_ops.table_types import TABLE_TYPES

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


def read_fields(stored: StoredMatrix, start: int, stop: int, device: torch.device) -> Fields:
    """Rows `[start, stop)`, with each field apart and so aligned: `[rows, blocks, length]`."""
    blocks, layout = block_layout(stored)
    block_bytes = sum(dtype.itemsize * length for dtype, length in layout.values())
    data = stored.read(start, stop).reshape(stop - start, blocks, block_bytes)
    fields, offset = {}, 0
    for name, (dtype, length) in layout.items():
        end = offset + dtype.itemsize * length
        fields[name] = to_device(data[..., offset:end], device).view(dtype)
        offset = end
    return fields


class PlainMatrix:
    """A weight of any type. Its values equal gguf-py's, bit for bit."""

    def __init__(self, stored: StoredMatrix, device: torch.device, look_up: LookUp) -> None:
        self.rows, self.columns = stored.rows, stored.columns
        self._type, self._look_up = stored.type, look_up
        self._slab_weights = CPU_SLAB_WEIGHTS if device.type == "cpu" else GPU_SLAB_WEIGHTS
        blocks, layout = block_layout(stored)
        self._fields = {
            name: torch.empty((self.rows, blocks, length), dtype=dtype, device=device)
            for name, (dtype, length) in layout.items()
        }
        for start, stop in row_ranges(self.rows, self.columns, PIECE_WEIGHTS):
            for name, piece in read_fields(stored, start, stop, device).items():
                self._fields[name][start:stop] = piece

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
        if self._type in _FLOAT_DTYPES:
            return fields["floats"].float().flatten(1)
        return BLOCK_TYPES[self._type].decode(fields, self._look_up).values().flatten(1)
