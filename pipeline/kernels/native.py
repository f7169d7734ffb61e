"""The native ops: numpy arrays in, the C of csrc/ underneath. They never import torch."""

import mmap
import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.system.memory import give_back, pages

from . import _native
from .encoder import activation_number, check_segments
from .group import Columns, Group
from .interface import (
    MATRIX_ALIGNMENT,
    MAX_EXPERTS,
    PAGE_TOKENS,
    RULES,
    Activation,
    AttentionSpec,
    Bytes,
    Choice,
    Chosen,
    Entries,
    ExpertBiases,
    Floats,
    Gathering,
    Graphs,
    HostStep,
    Matrix,
    Mlp,
    Norm,
    Ops,
    Part,
    PlainMlp,
    Pooling,
    Routes,
    Routing,
    Rule,
    Run,
    ScanRun,
    ScanSpec,
    Step,
    StoredMatrix,
    StreamMixing,
    check_columns,
    check_heads,
    check_keys,
    check_mixing,
    check_rule,
    check_runs,
    check_sparse,
    pack_state,
    unpack_state,
)

ISA_VARIABLE = "PIPELINE_ISA"
_SLAB_BYTES = 256 << 20
_STRIP = 32  # as in recurrent.h
_BLOCK, _PACKED_WORDS = 32, 9  # values in a PackedBlock of kernels.h, and its size
_BOTH_HALVES, _FIRST_HALF, _SECOND_HALF = range(3)  # of experts
_MOST_TOKENS = 32  # in a recorded step. In a larger one, Python costs little beside the work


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


@cache
def grid_codes(weight_type: str) -> bytes:
    """Those points as csrc/forms.h has them: a word each, with each size as its rank among all."""
    if not (grid := grid_of(weight_type)):
        return b""
    ranks = np.unique(np.frombuffer(grid, np.int8), return_inverse=True)[1].astype(np.uint8)
    if weight_type.startswith("IQ3"):
        return ranks.tobytes()
    halves = ranks.reshape(-1, 2, 4)
    return (halves[:, 0] | halves[:, 1] << 4).tobytes()


def _matrix(stored: StoredMatrix, take: Callable[[int], memoryview]) -> _Matrix:
    kind, rows, columns = stored.type, stored.rows, stored.columns
    return _Matrix(_native.matrix(kind, rows, columns, grid_codes(kind), take), rows, columns)


def _handles_of(mlp: Mlp) -> tuple[object, object, object]:
    return mlp.first_matrices[0].handle, mlp.up.handle, mlp.down.handle


def numbered(rule: Rule) -> tuple[int, Activation]:
    """As csrc/op_rows.h has it."""
    return (len(RULES), rule) if isinstance(rule, Activation) else (RULES.index(rule), Activation())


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
            if first == 0 and not spec.sparse:  # keys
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

    def add(self, experts: "_Experts") -> None:
        if not self._begun:
            _native.begin_mixture(self._context, self._x, experts.handle, self._choices)
            self._begun = True
        _native.add_to_mixture(self._context, experts.handle)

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
    strips = -(-spec.value_dim // _STRIP)
    return memory.reshape(spec.heads, strips, spec.key_dim, _STRIP).swapaxes(1, 2), history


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
        padded = memory.reshape(spec.heads, spec.key_dim, memory.shape[2] * _STRIP)
        return pack_state(padded[..., : spec.value_dim], history)

    def load(self, data: bytes) -> Floats:
        spec, state = self.spec, self.new()
        memory, history = unpack_state(spec, data)
        strips, own_history = _parts(spec, state)
        padded = np.pad(memory, [(0, 0), (0, 0), (0, -spec.value_dim % _STRIP)])
        strips[:], own_history[:] = padded.reshape(strips.shape), history.ravel()
        return state


class _Experts(NamedTuple):
    handle: object
    inner: int  # the rows of an up matrix, and of a down matrix
    outer: int


class _Graph(NamedTuple):
    """A step's calls, with the arrays that they read first and write last."""

    handle: object
    inputs: list[Floats]
    result: Floats


@lru_cache(256)
def _packed_edges(edges: tuple[int, ...]) -> tuple[int, ...] | None:
    """None unless every member has whole blocks."""
    if any(edge % _BLOCK for edge in edges):
        return None
    return tuple(edge // _BLOCK * _PACKED_WORDS for edge in edges)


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
        # While a step is recorded: its arrays that are free again, by shape. An op that a replay
        # would miss sets it to None.
        self._spare: defaultdict[tuple[int, ...], list[Floats]] | None = None

    def upload(self, values: Floats) -> Floats:
        self._spare = None
        return np.array(values, np.float32, order="C")

    def download(self, values: Floats) -> Floats:
        self._spare = None
        return values

    def select(self, x: Floats, rows: Sequence[int]) -> Floats:
        self._spare = None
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
        out = self._new(len(x), width) if add_to is None else add_to
        packed, adds = x.dtype.kind == "i", add_to is not None
        _native.linear(self.context, x, packed, handles, norm, bias, out, adds, scale)
        return out

    def gated_mlp(
        self, x: Floats, mlp: Mlp, norm: Norm | None, add_to: Floats | None, scale: float = 1.0
    ) -> Floats:
        out = self._new(*x.shape) if add_to is None else add_to
        handles, adds = _handles_of(mlp), add_to is not None
        _native.gated_mlp(self.context, x, norm, handles, mlp.activation, out, adds, scale, False)
        return out

    def gated(self, x: Floats, mlp: Mlp, norm: Norm | None) -> Floats:
        out, handles = self._new(len(x), mlp.up.rows), _handles_of(mlp)
        _native.gated_mlp(self.context, x, norm, handles, mlp.activation, out, False, 1.0, True)
        return out

    def normed(self, x: Floats, norm: Norm) -> Floats:
        out = self._new(*x.shape)
        _native.normed(self.context, x, x.shape[1], 0, x.shape[1], norm, out, False)
        return out

    def add_normed(self, x: Floats, y: Floats, norm: Norm) -> Floats:
        _native.normed(self.context, y, x.shape[1], 0, x.shape[1], norm, x, True)
        return x

    def norm_columns(self, x: Floats, start: int, norm: Norm) -> Floats:
        _native.normed(self.context, x, x.shape[1], start, len(norm.weight), norm, x, False)
        return x

    def columns(self, x: Floats, start: int, stop: int) -> Floats:
        check_columns(x, start, stop)
        out, width = self._new(len(x), stop - start), stop - start
        _native.copy_columns(self.context, x, x.shape[1], start, width, out, width, 0)
        return out

    def join(self, *parts: Floats) -> Floats:
        out, at = self._new(len(parts[0]), sum(part.shape[1] for part in parts)), 0
        for part in parts:
            width = part.shape[1]
            _native.copy_columns(self.context, part, width, 0, width, out, out.shape[1], at)
            at += width
        return out

    def combine(self, a: Floats, b: Floats | None, rule: Rule, scale: float = 1.0) -> Floats:
        check_rule(a, b, rule, scale)
        out = self._new(*a.shape)
        _native.combine(self.context, a, b, a.size, *numbered(rule), scale, out)
        return out

    def normed_parts(self, x: Floats, size: int, norm: Norm, bias: Floats | None = None) -> Floats:
        check_heads(x, size)
        out, is_wide = self._new(*x.shape), len(norm.weight) > size
        _native.norm_parts(self.context, x, x.shape[1] // size, size, norm, bias, is_wide, out)
        return out

    def rotated(
        self,
        x: Floats,
        size: int,
        start: int,
        rotation: Floats,
        backwards: bool = False,
        paired: bool = False,
    ) -> Floats:
        check_heads(x, size, start, rotation)
        out, heads, rotary = self._new(*x.shape), x.shape[1] // size, rotation.shape[1]
        _native.rotate(
            self.context, x, heads, size, start, rotation, rotary, backwards, paired, out
        )
        return out

    def linear_by_head(self, x: Floats, matrix: _Matrix, heads: int) -> Floats:
        out = self._new(len(x), matrix.rows)
        _native.linear_by_head(self.context, x, matrix.handle, heads, 0, None, out)
        return out

    def stream_weights(self, logits: Floats, mixing: StreamMixing) -> Floats:
        check_mixing(logits, mixing)
        out = self._new(*logits.shape)
        _native.stream_weights(self.context, logits, logits.shape[1], mixing, out)
        return out

    def mix_streams(
        self,
        x: Floats,
        streams: tuple[int, int],
        weights: Floats | None,
        start: int = 0,
        add_to: Floats | None = None,
    ) -> Floats:
        size, stride = x.shape[1] // streams[0], 0 if weights is None else weights.shape[1]
        out = self._new(len(x), streams[1] * size) if add_to is None else add_to
        adds = add_to is not None
        _native.mix_streams(self.context, x, streams, size, weights, stride, start, out, adds)
        return out

    def page_pool(self, spec: AttentionSpec) -> _PagePool:
        return _PagePool(spec)

    def attend(
        self,
        qkv: Floats,
        spec: AttentionSpec,
        rotation: Floats | None,
        plan: list[Run],
        chosen: Chosen | None = None,
        entries: Entries | None = None,
        ahead: Floats | None = None,
    ) -> Floats:
        check_sparse(spec, chosen, entries)
        out = self._new(len(qkv), spec.heads * spec.value_dim)
        rotary = 0 if rotation is None else rotation.shape[1] - spec.query_scales
        most, (more, rate) = 1 if chosen is None else chosen.shape[1] - 1, entries or (None, 1)
        _native.attend(
            self.context, qkv, spec, rotation, rotary, plan, chosen, most, more, rate, out, ahead
        )
        return out

    def store(self, keys: Floats, spec: AttentionSpec, plan: list[Run]) -> None:
        check_keys(spec)
        _native.store(self.context, keys, spec, plan)

    def compress(self, rows: Floats, pooling: Pooling, plan: list[Run]) -> Floats:
        out = self._new(len(rows), pooling.width(rows.shape[1]))
        _native.store(self.context, rows, pooling.spec(rows.shape[1]), plan, pooling, out)
        return out

    def choose_positions(
        self,
        q: Floats,
        weights: Floats | None,
        spec: AttentionSpec,
        plan: list[Run],
        choice: Choice,
    ) -> Chosen:
        check_keys(spec, to_choose=True)
        out = self._new(len(q), 1 + choice.most(spec.rate), kind="i4")
        _native.choose(self.context, q, weights, spec, plan, choice, out)
        return out

    def attend_latent(
        self,
        q: Floats,
        kv: Floats,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Floats | None,
        plan: list[Run],
        chosen: Chosen | None = None,
    ) -> Floats:
        (k_b, v_b), heads, turning = absorbed, spec.heads, spec.head_dim - spec.latent
        qkv = self._new(len(q), (heads + 1) * spec.head_dim)
        _native.linear_by_head(self.context, q, k_b.handle, heads, turning, kv, qkv)
        return self.linear_by_head(self.attend(qkv, spec, rotation, plan, chosen), v_b, heads)

    def attend_both_ways(
        self, qkv: Floats, spec: AttentionSpec, rotation: Floats | None, lengths: Sequence[int]
    ) -> Floats:
        check_segments(qkv, spec, rotation, lengths)
        out, counts = self._new(len(qkv), spec.heads * spec.head_dim), np.array(lengths, np.int32)
        norms = spec.q_norm, spec.k_norm, spec.v_norm
        rotary = 0 if rotation is None else rotation.shape[1]
        _native.attend_both_ways(self.context, qkv, spec[:4], norms, rotation, rotary, counts, out)
        return out

    def plain_mlp(self, x: Floats, mlp: PlainMlp, add_to: Floats | None = None) -> Floats:
        out = self._new(len(x), mlp.down.rows) if add_to is None else add_to
        up, down = (mlp.up.handle, mlp.up_bias), (mlp.down.handle, mlp.down_bias)
        kind = activation_number(mlp.activation)
        _native.plain_mlp(self.context, x, up, down, kind, out, add_to is not None)
        return out

    def clamped(self, x: Floats, low: float, high: float) -> Floats:
        out = self._new(*x.shape)
        _native.clamp(self.context, x, x.shape[1], low, high, out)
        return out

    def route(self, logits: Floats, routing: Routing, counts: Floats | None = None) -> Routes:
        shape = len(logits), routing.used
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _native.route(self.context, logits, routing, counts, ids, weights)
        return Routes(ids, weights)

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> _Experts:
        handles = tuple([expert and _handles_of(expert) for expert in experts])
        _, up, down, activation = next(filter(None, experts))
        return _Experts(_native.expert_set(handles, biases, activation), up.rows, down.rows)

    def run_experts(
        self,
        x: Floats,
        experts: _Experts,
        routes: Routes,
        add_to: Floats,
        only: range | None = None,
    ) -> Floats:
        return self._run_halves(_BOTH_HALVES, x, len(x), experts, _choices(routes, only), add_to)

    def gated_experts(self, x: Floats, experts: _Experts, routes: Routes) -> Floats:
        out = self._new(routes.ids.size, experts.inner)
        return self._run_halves(_FIRST_HALF, x, len(x), experts, _choices(routes, None), out)

    def sum_experts(self, hidden: Floats, experts: _Experts, routes: Routes) -> Floats:
        out = self._new(len(routes.ids), experts.outer)
        choices = _choices(routes, None)
        return self._run_halves(_SECOND_HALF, hidden, len(out), experts, choices, out)

    def _run_halves(
        self, halves: int, x: Floats, tokens: int, experts: _Experts, choices: Any, out: Floats
    ) -> Floats:
        packed = x.dtype.kind == "i"
        _native.run_experts(self.context, x, packed, tokens, experts.handle, choices, out, halves)
        return out

    def mixture(self, x: Floats, routes: Routes, only: range | None = None) -> _Mixture:
        self._spare = None
        return _Mixture(self.context, x, routes, only)

    def scan_pool(self, spec: ScanSpec) -> _ScanPool:
        return _ScanPool(spec)

    def scan(self, rows: Floats, spec: ScanSpec, plan: list[ScanRun]) -> Floats:
        check_runs(plan, len(rows))
        out = self._new(len(rows), spec.heads * spec.value_dim)
        _native.scan(self.context, rows, spec, plan, out)
        return out

    def begin_gather(self, group: Group, parts: Sequence[Part]) -> Gathering:
        """Rows that will be rounded anyway travel as their 8-bit blocks, in an array of int32."""
        gathering = Gathering([], [], [])
        for own, edges, repeats, is_rounded, add_to in parts:
            tokens, kind = len(own), "f4"
            if is_rounded and group.packs and (packed := _packed_edges(edges)):
                if edges[group.own] < edges[group.own + 1]:
                    blocks = self._new(tokens, own.shape[1] // _BLOCK * _PACKED_WORDS)
                    _native.pack(self.context, own, own.shape[1], blocks)
                    own = blocks
                edges, kind = packed, "i4"
            whole = self._new(tokens, repeats * edges[-1], kind=kind) if add_to is None else add_to
            columns = Columns(own, whole, tokens * repeats, edges, add_to is not None)
            (gathering.coded if group.codec and not is_rounded else gathering.exact).append(columns)
            gathering.results.append(whole)
        if gathering.coded:
            self._spare = None
        group.begin(gathering.exact, gathering.coded, context=self.context)
        return gathering

    def finish_gather(self, group: Group, gathering: Gathering) -> list[Floats]:
        group.finish(gathering.exact, gathering.coded, context=self.context)
        return gathering.results

    def run_step(
        self, compute: Callable[[Step], Floats], step: HostStep, graphs: Graphs | None
    ) -> Floats:
        """A step of few tokens is recorded once. The C then replays it with no Python."""
        tokens = len(step.x)
        if graphs is None or step.keep is not None or tokens > _MOST_TOKENS:
            return super().run_step(compute, step, None)
        given, turns = (step.x, *step.rotations, *step.inputs), 1 + len(step.rotations)
        if graph := graphs.get(tokens):
            for target, values in zip(graph.inputs, given, strict=True):
                target[:] = values
            _native.replay_graph(self.context, graph.handle, step.runs)
            return np.array(graph.result)
        inputs = [self.upload(values) for values in given]
        handle, self._spare = _native.begin_graph(self.context, step.runs), defaultdict(list)
        try:
            result = compute(Step(inputs[0], inputs[1:turns], step.runs, None, inputs[turns:]))
            if self._spare is not None:
                graphs[tokens] = _Graph(handle, inputs, result)
        finally:
            _native.end_graph(self.context)
            self._spare = None
        return result.copy()

    def _new(self, *shape: int, kind: str = "f4") -> Floats:
        """In a recorded step, an array's memory is used again once the step has dropped it."""
        if self._spare is None:
            return np.empty(shape, kind)
        spare = self._spare[shape]
        memory = spare.pop() if spare else np.empty(shape, np.float32)
        view = memory.view(kind)
        weakref.finalize(view, spare.append, memory).atexit = False
        return view
