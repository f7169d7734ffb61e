"""Weights on a GPU, and their products."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pipeline.kernels import _native
from pipeline.kernels.block_types import AFFINE_TYPES, BLOCKS, FLOAT_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import (
    ACTIVATIONS,
    MATRIX_ALIGNMENT,
    Activation,
    Bytes,
    Floats,
    Mlp,
    Norm,
    StoredMatrix,
)
from pipeline.kernels.native import grid_of

from .base import Array, GpuBase, buffer_of, require_sizes
from .device import Argument, Buffer, Variant, variant

PANEL = 16
BLOCK = 32
_GRID_TYPES = tuple(kind for kind in WEIGHT_TYPES if kind.startswith(("IQ1", "IQ2", "IQ3")))
MAX_STACKED = 4  # in one launch


class Tile(NamedTuple):
    """What one group of threads multiplies. With one token, the kernel is matvec."""

    rows: int
    tokens: int


_NARROW, _WIDE = Tile(32, 32), Tile(128, 64)


class Memory(NamedTuple):
    """A device buffer for weights."""

    buffer: Buffer
    size: int


class Matrix(NamedTuple):
    """A weight's place in a device buffer, where it lies as src/weights.h says."""

    type: str
    rows: int
    columns: int
    memory: Buffer
    at: int  # in units of MATRIX_ALIGNMENT


class Types(NamedTuple):
    """The need for products with a stack of these weight types, in alphabetical order."""

    names: tuple[str, ...]


class Input(NamedTuple):
    """A product's input, in the ways that its matrices read it."""

    quantised: Array | None
    floats: Array | None
    float_stride: int


class Output(NamedTuple):
    """A product's results go to `values` from column `at` on; src/product.h has the details."""

    values: Array
    at: int = 0
    accumulate: bool = False
    scale: float = 1.0
    activation: Activation | None = None
    biases: tuple[Array | None, Array | None] = (None, None)  # the second is an up matrix's
    heads: int = 1
    head_stride: int = 0


class Uses(NamedTuple):
    """Which expert each token of a product is for."""

    places: Array  # [experts, 3]: where each one's matrices are, or -1
    ids: Array
    tile: Tile | None  # None for one use at a time
    tiles: Array | None  # from sort_uses
    tile_count: int
    per_input: int  # uses in a row that share a row of the input
    only: range


def _types_of(stack: Sequence[Matrix | StoredMatrix]) -> Types:
    return Types(tuple(sorted({matrix.type for matrix in stack})))


def tile_for(tokens: float) -> Tile:
    return _NARROW if tokens <= _NARROW.tokens else _WIDE


@cache
def _panel_bytes(kind: str, columns: int) -> int:
    _native.size_of_matrix(kind, PANEL, columns)  # which refuses a shape that the type cannot have
    block_bytes, header_bytes, chunk_blocks = _native.gpu_form(kind)[4:7]
    blocks = -(-columns // BLOCK)
    return blocks * block_bytes + blocks // chunk_blocks * header_bytes + PANEL * BLOCKS[kind].extra


def _form_macros(kinds: tuple[str, ...]) -> dict[str, object]:
    forms = {f"FORM_{n}": _form(kinds[min(n, len(kinds) - 1)]) for n in range(4)}
    return {"FORM_COUNT": len(kinds), **forms}


def _form(kind: str) -> str:
    """A weight type as the kernels are told of it: a Form of src/weights.h."""
    scaling, *sizes, unit, table = _native.gpu_form(kind)
    grid_first = 0
    if kind in _GRID_TYPES:
        starts = accumulate((len(grid_of(other)) // 4 for other in _GRID_TYPES), initial=0)
        grid_first = list(starts)[_GRID_TYPES.index(kind)]
    decoding = kind if kind in _GRID_TYPES + FLOAT_TYPES else scaling
    words = ", ".join(f"{word}u" for word in np.frombuffer(table, "<u4"))
    fields = decoding, *sizes, f"{unit}f", f"{{{words}}}", grid_first, *_affine(kind)
    return f"{{{', '.join(map(str, fields))}}}"


def _affine(kind: str) -> tuple[str, str, str]:
    """The scale, offset and middle of an affine form. Other forms do not read them."""
    if affine := AFFINE_TYPES.get(kind):
        offset = {"": "MIDDLE", "Z": "ZEROS", "B": "BIASES"}[affine.offset]
        return affine.scale, offset, f"{1 << affine.bits - 1}.0f"
    return "F16", "MIDDLE", "0.5f" if kind == "Q1_0" else "1.0f"


@cache
def _product(types: Types, tile: Tile | None) -> Variant:
    label, forms = " and ".join(types.names), _form_macros(types.names)
    if tile is None:
        return variant("matvec.h", "matvec", label, **forms)
    shape = {"ROWS": tile.rows, "TOKENS": tile.tokens, "WARP_PANELS": 1 if tile == _NARROW else 2}
    return variant("matmul.h", "matmul", f"{label}, {tile.tokens} tokens", **forms, **shape)


@cache
def _take_rows(kind: str) -> Variant:
    return variant("weights.h", "take_rows", kind, **_form_macros((kind,)))


class GpuProducts(GpuBase):
    """The GPU's ops on weights: loading them, and multiplying by them."""

    def prepare(self, *stacks: Sequence[Matrix | StoredMatrix]) -> None:
        for stack in stacks:
            self._check(_types_of(stack[:MAX_STACKED]))

    def matrix(self, stored: StoredMatrix) -> Matrix:
        matrix = self.matrix_in(stored, self.memory(self.matrix_bytes(stored)), 0)
        for first, rows in stored.pieces(self.fill_rows):
            self.fill(matrix, first, rows)
        return matrix

    def matrix_bytes(self, stored: StoredMatrix) -> int:
        size = -(-stored.rows // PANEL) * _panel_bytes(stored.type, stored.columns)
        return size + -size % MATRIX_ALIGNMENT

    def memory(self, size: int, now: bool = False) -> Memory:
        return Memory(self.device.allocate(max(size, 1)), size)

    def matrix_in(self, stored: StoredMatrix, memory: Memory, offset: int) -> Matrix:
        if offset % MATRIX_ALIGNMENT or not 0 <= offset <= memory.size - self.matrix_bytes(stored):
            raise ValueError("the storage has the wrong size")
        at = offset // MATRIX_ALIGNMENT
        return Matrix(stored.type, stored.rows, stored.columns, memory.buffer, at)

    def fill(self, matrix: Matrix, first: int, rows: Bytes) -> None:
        stop = first + len(rows)
        cuts_a_panel = first % PANEL or (stop % PANEL and stop < matrix.rows)
        if cuts_a_panel or not 0 <= first <= stop <= matrix.rows:
            raise ValueError("the rows do not fit the matrix")
        kind, columns = matrix.type, matrix.columns
        stored = np.ascontiguousarray(rows)
        panels = _native.gpu_panels(self._host.context, kind, len(rows), columns, stored)
        offset = matrix.at * MATRIX_ALIGNMENT + first // PANEL * _panel_bytes(kind, columns)
        self.device.write(matrix.memory, offset, np.frombuffer(panels, np.uint8))

    def take_rows(self, matrix: Matrix, rows: Sequence[int]) -> Floats:
        if len(rows) and not 0 <= min(rows) <= max(rows) < matrix.rows:
            raise ValueError("no such row")
        self._check(_types_of([matrix]))
        numbers = self._upload(np.array(rows, np.int32))
        out = self._results.array(len(rows), matrix.columns)
        self._launch(
            _take_rows(matrix.type),
            (len(rows), 1),
            *(matrix.memory, matrix.at, self._grids_for([matrix]), matrix.columns),
            *(numbers.buffer, out.buffer),
        )
        return self.download(out)

    def linear(
        self,
        x: Array,
        matrices: tuple[Matrix, ...],
        norm: Norm | None = None,
        bias: Array | None = None,
        add_to: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        width = sum(matrix.rows for matrix in matrices)
        require_sizes((bias, width), (add_to, len(x) * width))
        given = self._input(x, matrices, norm)
        if given.floats is add_to is x:  # its groups would read what others have written
            given = given._replace(floats=self.select(x, range(len(x))))
        out, at = self._results.array(len(x), width) if add_to is None else add_to, 0
        out.quantised = None
        for first in range(0, len(matrices), MAX_STACKED):
            stack = matrices[first : first + MAX_STACKED]
            to = Output(out, at, add_to is not None, scale, biases=(bias, None))
            self._multiply(stack, given, len(x), to)
            at += sum(matrix.rows for matrix in stack)
        return out

    def gated_mlp(
        self, x: Array, mlp: Mlp, norm: Norm | None, add_to: Array | None, scale: float = 1.0
    ) -> Array:
        return self.linear(self.gated(x, mlp, norm), (mlp.down,), None, None, add_to, scale)

    def gated(self, x: Array, mlp: Mlp, norm: Norm | None) -> Array:
        hidden, pair = self._hidden(len(x), mlp), mlp.first_matrices
        if pair[0].rows != mlp.up.rows:
            raise ValueError("the matrices do not make an MLP")
        given = self._input(x, pair, norm)
        self._multiply(pair, given, len(x), Output(hidden, activation=mlp.activation))
        return hidden

    def _hidden(self, rows: int, mlp: Mlp) -> Array:
        """Room for a gated product, which also quantises its results if the down matrix wants."""
        hidden = self._results.array(rows, mlp.up.rows)
        if mlp.down.type not in FLOAT_TYPES:
            hidden.quantised = self._room_to_quantise(*hidden.shape)
        return hidden

    def _input(self, x: Array, matrices: Sequence[Matrix], norm: Norm | None = None) -> Input:
        if any(matrix.columns != x.shape[1] for matrix in matrices):
            raise ValueError("an array has the wrong size")
        wants_floats = any(matrix.type in FLOAT_TYPES for matrix in matrices)
        wants_codes = any(matrix.type not in FLOAT_TYPES for matrix in matrices)
        if norm is None:
            if wants_codes and x.quantised is None:
                x.quantised = self._room_to_quantise(*x.shape)
                self._normalise(x, None, None, x.quantised)
            return Input(x.quantised, x if wants_floats else None, x.shape[1])
        floats = self._results.array(*x.shape) if wants_floats else None
        quantised = self._room_to_quantise(*x.shape) if wants_codes else None
        self._normalise(x, norm, floats, quantised)
        return Input(quantised, floats, x.shape[1])

    def _multiply_by_head(self, x: Array, matrix: Matrix, heads: int, to: Output) -> None:
        """Each head of x is the matrix's columns, and then any values that it leaves out."""
        rows, stride, quantised = len(x) * heads, x.shape[1] // heads, None
        if matrix.type not in FLOAT_TYPES:
            quantised = x.quantised if stride == matrix.columns else None
            if quantised is None:
                quantised = self._room_to_quantise(rows, matrix.columns)
                self._normalise(x, None, None, quantised, (rows, stride, matrix.columns))
        self._multiply((matrix,), Input(quantised, x, stride), len(x), to._replace(heads=heads))

    def _multiply(
        self, stack: Sequence[Matrix], x: Input, tokens: int, to: Output, uses: Uses | None = None
    ) -> None:
        types, columns = _types_of(stack), stack[0].columns
        self._check(types)
        tile = uses.tile if uses else None if tokens == 1 else tile_for(tokens)
        # With 16 rows, a group has 64 threads for a row's blocks.
        rows, each = tile or (32 if to.activation or columns <= 32 * BLOCK else PANEL, 1)
        if to.activation or to.heads > 1:
            own = stack[0].rows // to.heads
            if to.heads > 1 and own % PANEL:  # a head may start inside a panel
                own += PANEL - 1
            row_tiles = -(-own // rows)
        else:
            row_tiles = sum(-(-matrix.rows // rows) for matrix in stack)
        arguments: list[Argument] = []
        for matrix in (*stack, *[stack[0]] * (MAX_STACKED - len(stack))):
            arguments += matrix.memory, matrix.at, matrix.rows, types.names.index(matrix.type)
        activation, limit = to.activation or (None, 0)
        self._launch(
            _product(types, tile),
            (uses.tile_count if uses else -(-tokens // each) * to.heads, row_tiles),
            *arguments,
            *(self._grids_for(stack), buffer_of(x.quantised), buffer_of(x.floats), x.float_stride),
            *(columns, tokens, *map(buffer_of, to.biases)),
            *(1 + ACTIVATIONS.index(activation) if activation else 0, float(limit)),
            *(to.values.buffer, to.at, to.values.shape[1], buffer_of(to.values.quantised)),
            *(int(to.accumulate), float(to.scale), to.heads, to.head_stride),
            *(map(buffer_of, (uses.places, uses.ids, uses.tiles)) if uses else (None,) * 3),
            *((uses.per_input, uses.only.start, uses.only.stop) if uses else (1, 0, 0)),
            *(() if tile else (rows,)),
        )

    def _grids_for(self, stack: Sequence[Matrix]) -> Argument:
        return self._grids if any(matrix.type in _GRID_TYPES for matrix in stack) else None

    @cached_property
    def _grids(self) -> Buffer:
        data = np.frombuffer(b"".join(map(grid_of, _GRID_TYPES)), np.uint8)
        buffer = self.device.allocate(len(data))
        self.device.write(buffer, 0, data)
        return buffer
