"""The native ops: numpy arrays in, the C of csrc/ underneath. They never import torch."""

import mmap
import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.system.memory import give_back, pages

from . import _native
from .interface import (
    MATRIX_ALIGNMENT,
    MAX_EXPERTS,
    PAGE_TOKENS,
    AttentionSpec,
    Bytes,
    ExpertBiases,
    Floats,
    Matrix,
    Mlp,
    Norm,
    Ops,
    Routes,
    Routing,
    Run,
    ScanRun,
    ScanSpec,
    StoredMatrix,
    check_runs,
    pack_state,
    unpack_state,
)

ISA_VARIABLE = "PIPELINE_ISA"
_SLAB_BYTES = 256 << 20
_STRIP = 32  # as in recurrent.h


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


def _matrix(stored: StoredMatrix, take: Callable[[int], memoryview]) -> _Matrix:
    kind, rows, columns = stored.type, stored.rows, stored.columns
    return _Matrix(_native.matrix(kind, rows, columns, grid_of(kind), take), rows, columns)


def _handles_of(mlp: Mlp) -> tuple[object, object, object]:
    return mlp.gate.handle, mlp.up.handle, mlp.down.handle


def dump_page(spec: AttentionSpec, heads: Bytes, tokens: int) -> bytes:
    """`heads` is a page as `[kv_heads, bytes]`: HeadLayout in the C, which GPUs share."""
    records = spec.new_records(tokens)
    for field, cached in _beside(records, spec, heads):
        field[:] = cached
    return records.tobytes()


def load_page(spec: AttentionSpec, heads: Bytes, data: bytes) -> None:
    for field, cached in _beside(spec.read_records(data), spec, heads):
        cached[:] = field


def _beside(
    records: NDArray[np.void], spec: AttentionSpec, heads: Bytes
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Each part of the records, with a view of where HeadLayout keeps it in the page."""
    rest, pairs = heads, []
    for name, unit in (("values", 16), ("scales", 1)):
        field = records[name]  # [tokens, cached_heads, width]
        width = field.shape[2]
        padded = width + -width % unit
        for first in range(0, spec.cached_heads if width else 0, spec.kv_heads):
            size = PAGE_TOKENS * padded * field.itemsize
            part, rest = rest[:, :size].view(field.dtype), rest[:, size:]
            if first == 0:  # keys
                part = part.reshape(-1, padded, PAGE_TOKENS).transpose(2, 0, 1)
            else:
                part = part.reshape(-1, PAGE_TOKENS, padded).transpose(1, 0, 2)
            pairs.append((field[:, first : first + spec.kv_heads], part[: len(field), :, :width]))
    return pairs


class _PagePool(NamedTuple):
    """One layer's KV pages. Each is allocated alone, so the system gets back what is freed."""

    spec: AttentionSpec

    def new(self) -> bytearray:
        return bytearray(_native.page_bytes(self.spec))

    def copy(self, page: bytearray) -> bytearray:
        copy = self.new()
        _heads(self.spec, copy)[:] = _heads(self.spec, page)
        return copy

    def dump(self, page: bytearray, tokens: int) -> bytes:
        return dump_page(self.spec, _heads(self.spec, page), tokens)

    def load(self, data: bytes) -> bytearray:
        page = self.new()
        load_page(self.spec, _heads(self.spec, page), data)
        return page


def _heads(spec: AttentionSpec, page: bytearray) -> Bytes:
    """`[kv_heads, bytes]`. The contents start at an address that is a multiple of 64."""
    if len(page) != _native.page_bytes(spec):
        raise ValueError("a page has the wrong size")
    whole = np.frombuffer(page, np.uint8)
    return whole[-whole.ctypes.data % 64 :][: len(page) - 63].reshape(spec.kv_heads, -1)


def _choices(routes: Routes, only: range | None) -> tuple[int, Any, Floats, int, int]:
    ids, weights = routes
    first, stop = (0, MAX_EXPERTS) if only is None else (only.start, only.stop)
    return ids.shape[1], ids, weights, first, stop


class _Mixture:
    """A sum over experts in progress. The first experts added decide how `x` is quantised."""

    def __init__(self, context: object, x: Floats, routes: Routes, only: range | None) -> None:
        self._context, self._x, self._choices = context, x, _choices(routes, only)
        self._begun = False

    def add(self, experts: object) -> None:
        if not self._begun:
            _native.begin_mixture(self._context, self._x, experts, self._choices)
            self._begun = True
        _native.add_to_mixture(self._context, experts)

    def finish(self, add_to: Floats) -> Floats:
        _, ids, _, first, stop = self._choices
        if self._begun:
            _native.finish_mixture(self._context, add_to)
        elif ((first <= ids) & (ids < stop)).any():
            raise ValueError("a chosen expert is not held")
        return add_to


def _aligned(count: int) -> Floats:
    """Room for `count` values that starts on a cache line."""
    room = np.empty(count + 15, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:count]


def _parts(spec: ScanSpec, state: Floats) -> tuple[Floats, Floats]:
    """Views of the memories, as `[heads, key_dim, strips, _STRIP]`, and of the history."""
    memory, history = np.split(state, [len(state) - (spec.taps - 1) * spec.channels])
    return memory.reshape(spec.heads, -1, spec.key_dim, _STRIP).swapaxes(1, 2), history


class _ScanPool(NamedTuple):
    """One layer's recurrent states. Each is one array, laid out as in op_scan.h."""

    spec: ScanSpec

    def new(self) -> Floats:
        state = _aligned(_native.scan_state_size(self.spec))
        state.fill(0)
        return state

    def copy(self, state: Floats) -> Floats:
        copy = _aligned(len(state))
        copy[:] = state
        return copy

    def dump(self, state: Floats) -> bytes:
        spec = self.spec
        memory, history = _parts(spec, state)
        padded = memory.reshape(spec.heads, spec.key_dim, -1)
        return pack_state(padded[..., : spec.value_dim], history)

    def load(self, data: bytes) -> Floats:
        spec, state = self.spec, self.new()
        memory, history = unpack_state(spec, data)
        strips, own_history = _parts(spec, state)
        padded = np.pad(memory, [(0, 0), (0, 0), (0, -spec.value_dim % _STRIP)])
        strips[:], own_history[:] = padded.reshape(strips.shape), history.ravel()
        return state


class NativeOps(Ops):
    """The CPU backend. Its `context` is the C's kernels and thread pool."""

    backend = "native"
    fill_rows = 16  # a panel
    chunk_tokens = 512

    def __init__(self, threads: int, isa: str | None = None) -> None:
        usable = usable_isas()
        self.isa = isa or os.environ.get(ISA_VARIABLE, "").lower() or usable[0]
        if self.isa not in usable:
            raise InputError(
                f"{ISA_VARIABLE}={self.isa} cannot run here; this processor has {', '.join(usable)}"
            )
        self.context = _native.context(self.isa, threads)
        self._arena = _Arena()

    def upload(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def download(self, values: Floats) -> Floats:
        return values

    def select(self, x: Floats, rows: Sequence[int]) -> Floats:
        return x.take(np.asarray(rows, np.intp), axis=0)

    def matrix(self, stored: StoredMatrix) -> _Matrix:
        matrix = _matrix(stored, self._arena.take)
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
        return _matrix(stored, lambda size: memory[offset:][:size])

    def fill(self, matrix: _Matrix, first: int, rows: Bytes) -> None:
        rows = np.ascontiguousarray(rows)
        _native.load_rows(self.context, matrix.handle, first, len(rows), rows)

    def take_rows(self, matrix: _Matrix, rows: Sequence[int]) -> Floats:
        out = np.empty((len(rows), matrix.columns), np.float32)
        for i, row in enumerate(rows):
            _native.take_row(self.context, matrix.handle, row, out[i])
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
        _native.linear(self.context, x, handles, norm, bias, out, add_to is not None, scale)
        return out

    def gated_mlp(
        self, x: Floats, mlp: Mlp, norm: Norm | None, add_to: Floats | None, scale: float = 1.0
    ) -> Floats:
        out = np.empty_like(x) if add_to is None else add_to
        adds = add_to is not None
        _native.gated_mlp(self.context, x, norm, _handles_of(mlp), mlp.activation, out, adds, scale)
        return out

    def normed(self, x: Floats, norm: Norm) -> Floats:
        out = np.empty_like(x)
        _native.normed(self.context, x, x.shape[1], norm, out, False)
        return out

    def add_normed(self, x: Floats, y: Floats, norm: Norm) -> Floats:
        _native.normed(self.context, y, x.shape[1], norm, x, True)
        return x

    def page_pool(self, spec: AttentionSpec) -> _PagePool:
        return _PagePool(spec)

    def attend(
        self, qkv: Floats, spec: AttentionSpec, rotation: Floats | None, plan: list[Run]
    ) -> Floats:
        out = np.empty((len(qkv), spec.heads * spec.value_dim), np.float32)
        rotary = 0 if rotation is None else rotation.shape[1]
        _native.attend(self.context, qkv, spec, rotation, rotary, plan, out)
        return out

    def attend_latent(
        self,
        q: Floats,
        kv: Floats,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Floats,
        plan: list[Run],
    ) -> Floats:
        (k_b, v_b), heads, turning = absorbed, spec.heads, spec.head_dim - spec.latent
        qkv = np.empty((len(q), heads + 1, spec.head_dim), np.float32)
        _native.linear_by_head(self.context, q, k_b.handle, heads, turning, heads + 1, qkv)
        qkv[:, heads] = kv
        mixed = self.attend(qkv, spec, rotation, plan)
        out = np.empty((len(q), v_b.rows), np.float32)
        _native.linear_by_head(self.context, mixed, v_b.handle, heads, 0, heads, out)
        return out

    def route(self, logits: Floats, routing: Routing) -> Routes:
        shape = len(logits), routing.used
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _native.route(self.context, logits, routing, ids, weights)
        return Routes(ids, weights)

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> object:
        handles = tuple([expert and _handles_of(expert) for expert in experts])
        return _native.expert_set(handles, biases, next(filter(None, experts)).activation)

    def run_experts(
        self, x: Floats, experts: object, routes: Routes, add_to: Floats, only: range | None = None
    ) -> Floats:
        _native.run_experts(self.context, x, experts, _choices(routes, only), add_to)
        return add_to

    def mixture(self, x: Floats, routes: Routes, only: range | None = None) -> _Mixture:
        return _Mixture(self.context, x, routes, only)

    def scan_pool(self, spec: ScanSpec) -> _ScanPool:
        return _ScanPool(spec)

    def scan(self, rows: Floats, spec: ScanSpec, plan: list[ScanRun]) -> Floats:
        check_runs(plan, len(rows))
        out = np.empty((len(rows), spec.heads * spec.value_dim), np.float32)
        _native.scan(self.context, rows, spec, plan, out)
        return out
