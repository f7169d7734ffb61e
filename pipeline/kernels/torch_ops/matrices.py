"""Weights kept at exactly their stored size, and expanded to float32 a slab of rows at a time."""

import math
from typing import TypeAlias

import torch
from torch import Tensor

from pipeline.errors import InputError
from pipeline.kernels.interface import MATRIX_ALIGNMENT, WEIGHT_TYPES, Bytes, StoredMatrix

from .block_types import BLOCK_TYPES, Fields, Layout, LookUp
from .devices import to_device

Parts: TypeAlias = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # the tensors of a matrix

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

CPU_SLAB_WEIGHTS = 1 << 18  # 1 MiB of float32, which is still in the cache when it is multiplied
GPU_SLAB_WEIGHTS = 1 << 24  # 64 MiB: on MPS, smaller slabs would cost more in launches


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


def parts_of(stored: StoredMatrix) -> Parts:
    blocks, layout = block_layout(stored)
    return {name: (dtype, (stored.rows, blocks, n)) for name, (dtype, n) in layout.items()}


class TorchMatrix:
    """A weight of any type, in `memory` if that is given. Once filled, it equals gguf-py's values.

    Each field of its blocks is a tensor of its own, and so aligned: `[rows, blocks, length]`.
    """

    def __init__(
        self, stored: StoredMatrix, device: torch.device, look_up: LookUp, memory: Tensor | None
    ) -> None:
        self.rows, self.columns = stored.rows, stored.columns
        self._stored, self._device, self._look_up = stored, device, look_up
        slab_weights = CPU_SLAB_WEIGHTS if device.type == "cpu" else GPU_SLAB_WEIGHTS
        self._slab_rows = max(slab_weights // self.columns, 1)
        self._fields = place(parts_of(stored), device, memory)

    def fill(self, first: int, rows: Bytes) -> None:
        blocks, layout = block_layout(self._stored)
        data, offset = rows.reshape(len(rows), blocks, -1), 0
        for name, (dtype, length) in layout.items():
            end = offset + dtype.itemsize * length
            piece = to_device(data[..., offset:end], self._device).view(dtype)
            self._fields[name][first : first + len(rows)] = piece
            offset = end

    def take(self, index: Tensor) -> Tensor:
        """float32 `[len(index), columns]`."""
        return self._expand({name: f.index_select(0, index) for name, f in self._fields.items()})

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ W.T`, in a new tensor."""
        y = x.new_empty((x.shape[0], self.rows))
        for start in range(0, self.rows, self._slab_rows):
            rows = slice(start, start + self._slab_rows)
            y[:, rows] = x @ self._expand({name: f[rows] for name, f in self._fields.items()}).T
        return y

    def _expand(self, fields: Fields) -> Tensor:
        if self._stored.type in _FLOAT_DTYPES:
            return fields["floats"].float().flatten(1)
        return BLOCK_TYPES[self._stored.type].decode(fields, self._look_up).values().flatten(1)
