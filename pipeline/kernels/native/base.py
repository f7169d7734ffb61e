"""The native context, its memory for weights, and products."""

import mmap
import os
import time
import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels import _native
from pipeline.kernels.interface import Bytes, Floats, Norm, StoredMatrix
from pipeline.kernels.interface.base import MATRIX_ALIGNMENT, Mlp
from pipeline.kernels.interface.step import StepOps
from pipeline.system.memory import give_back, pages

ISA_VARIABLE = "PIPELINE_ISA"
_SLAB_BYTES = 256 << 20


def usable_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return _native.isas()


class _Matrix(NamedTuple):
    handle: object
    rows: int
    columns: int


class _Arena:
    """Memory for weights, end to end. The pages of a matrix that is dropped are given back."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def take(self, size: int) -> memoryview:
        if self._slab is None or self._used + size > len(self._slab):
            self._slab, self._used = pages(max(size, _SLAB_BYTES), huge=True), 0
        start, self._used = self._used, self._used + size + -size % 64
        taken = np.frombuffer(self._slab, np.uint8, size, start)
        weakref.finalize(taken, give_back, self._slab, start, start + size).atexit = False
        return taken.data


def memory_bandwidth(threads: int) -> float:
    """Bytes a second, in one pass over 1 GiB: far more than any cache holds."""
    data, context = _Arena().take(1 << 30), _native.context(usable_isas()[0], threads)
    np.frombuffer(data, np.uint8).fill(1)  # untouched pages would all be the one page of zeros
    began = time.perf_counter()
    _native.read_memory(context, data)
    return len(data) / (time.perf_counter() - began)


@cache
def grid_of(weight_type: str) -> bytes:
    """The points that the IQ1, IQ2 and IQ3 types index."""
    if not weight_type.startswith(("IQ1", "IQ2", "IQ3")):
        return b""
    from gguf import quants

    kind = getattr(quants, weight_type)
    kind.init_grid()
    return np.asarray(kind.grid, np.int8).tobytes()


class NativeBase(StepOps):
    """The CPU's ops on arrays and weights, and the thread pool that all its ops share."""

    backend = "native"
    fill_rows = 16  # a panel
    chunk_tokens = 512
    isa = ""

    def __init__(self, threads: int, isa: str | None = None) -> None:
        usable = usable_isas()
        self.isa = isa or os.environ.get(ISA_VARIABLE, "").lower() or usable[0]
        if self.isa not in usable:
            raise InputError(
                f"{ISA_VARIABLE}={self.isa} cannot run here; this processor has {', '.join(usable)}"
            )
        self._context = _native.context(self.isa, threads)
        self._arena = _Arena()

    @property
    def context(self) -> object:
        """The C's kernels and threads, for read_queue.py."""
        return self._context

    def prepare(self, *stacks: object) -> None:
        """The C kernels were compiled with the package."""

    def upload(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def download(self, values: Floats) -> Floats:
        return values

    def select(self, x: Floats, rows: Sequence[int]) -> Floats:
        return x.take(np.asarray(rows, np.intp), axis=0)

    def matrix(self, stored: StoredMatrix) -> _Matrix:
        rows, columns = stored.rows, stored.columns
        handle = _native.matrix(stored.type, rows, columns, grid_of(stored.type), self._arena.take)
        matrix = _Matrix(handle, rows, columns)
        for first, piece in stored.pieces(self.fill_rows):
            self.fill(matrix, first, piece)
        return matrix

    def matrix_bytes(self, stored: StoredMatrix) -> int:
        size = _native.size_of_matrix(stored.type, stored.rows, stored.columns)
        return size + -size % MATRIX_ALIGNMENT

    def memory(self, size: int, now: bool = False) -> memoryview:
        slab = pages(max(size, 1), huge=True)
        if now:
            np.frombuffer(slab, np.uint8)[:: mmap.PAGESIZE] = 0
        return memoryview(slab)

    def matrix_in(self, stored: StoredMatrix, memory: memoryview, offset: int) -> _Matrix:
        kind, rows, columns = stored.type, stored.rows, stored.columns
        handle = _native.matrix(kind, rows, columns, grid_of(kind), lambda n: memory[offset:][:n])
        return _Matrix(handle, rows, columns)

    def fill(self, matrix: _Matrix, first: int, rows: Bytes) -> None:
        rows = np.ascontiguousarray(rows)
        _native.load_rows(self._context, matrix.handle, first, len(rows), rows)

    def take_rows(self, matrix: _Matrix, rows: Sequence[int]) -> Floats:
        out = np.empty((len(rows), matrix.columns), np.float32)
        for i, row in enumerate(rows):
            _native.take_row(self._context, matrix.handle, row, out[i])
        return out

    def linear(
        self,
        x: Floats,
        matrices: tuple[_Matrix, ...],
        norm: Norm | None = None,
        bias: Floats | None = None,
        add_to: Floats | None = None,
        scale: float = 1.0,
    ) -> Floats:
        handles, width = [], 0
        for matrix in matrices:
            handles.append(matrix.handle)
            width += matrix.rows
        out = np.empty((len(x), width), np.float32) if add_to is None else add_to
        _native.linear(self._context, x, handles, norm, bias, out, add_to is not None, scale)
        return out

    def gated_mlp(
        self, x: Floats, mlp: Mlp, norm: Norm | None, add_to: Floats | None, scale: float = 1.0
    ) -> Floats:
        out = np.empty_like(x) if add_to is None else add_to
        adds = add_to is not None
        _native.gated_mlp(self._context, x, norm, handles_of(mlp), mlp.activation, out, adds, scale)
        return out

    def normed(self, x: Floats, norm: Norm) -> Floats:
        out = np.empty_like(x)
        _native.normed(self._context, x, x.shape[1], norm, out, False)
        return out

    def add_normed(self, x: Floats, y: Floats, norm: Norm) -> Floats:
        _native.normed(self._context, y, x.shape[1], norm, x, True)
        return x


def handles_of(mlp: Mlp) -> tuple[object, object, object]:
    return mlp.gate.handle, mlp.up.handle, mlp.down.handle
