"""Attention on a GPU, over a pool of pages."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pipeline.kernels import _native
from pipeline.kernels.interface import AttentionSpec, Entries, check_sparse
from pipeline.kernels.native import dump_page, load_page

from .base import (
    SEGMENT,
    Array,
    Plan,
    Pool,
    Slot,
    buffer_of,
    norm_arguments,
    power_of_two_for,
    require_sizes,
)
from .device import Argument, Device, Variant, variant
from .products import BLOCK, GpuProducts, Matrix, Output

_POOL_STEP = 16  # pages
_MOST_QUERIES = 8
_GROUP_BYTES = 29 << 10  # of OpenCL's sure 32 KiB, for a bundle's queries and scores
_PART_EXTRA = 17  # as in src/attention.h
_SPLIT_TOKENS, _SPLIT_FLOATS = 32, 1 << 24  # beyond either, one group takes all of a query


class AttentionKind(NamedTuple):
    """The need for an attention layer's kernels: its spec without sizes that change no code."""

    cache_type: str
    head_dim: int
    latent: int
    group: int  # query heads for a KV head, up to one more than a bundle holds
    norms_values: bool = False
    is_capped: bool = False
    sparse: bool = False
    both_ways: bool = False

    @classmethod
    def of(cls, spec: AttentionSpec, both_ways: bool = False) -> "AttentionKind":
        group = min(spec.heads // spec.kv_heads, _MOST_QUERIES + 1)
        options = spec.v_norm is not None, bool(spec.soft_cap), spec.sparse, both_ways
        return cls(spec.cache_type, spec.head_dim, spec.latent, group, *options)


@cache
def _kernel(
    name: str, kind: AttentionKind, queries: int = 0, several: bool = False, ahead: bool = False
) -> Variant:
    """With `several`, the group that writes a token takes more than one bundle."""
    label = kind.cache_type + (", latent" if kind.latent else "")
    macros: dict[str, object] = {
        "CACHE": f"CACHE_{kind.cache_type.upper()}",
        "LATENT": int(bool(kind.latent)),
        "NORMS_VALUES": int(kind.norms_values),
        "SPARSE": int(kind.sparse),
    }
    if queries:
        label += f", {queries} queries"
        macros |= {"QUERIES": queries, "DIM": kind.head_dim, "SEVERAL": int(several)}
        macros |= {"CAPPED": int(kind.is_capped), "BOTH_WAYS": int(kind.both_ways)}
    if ahead:
        label, macros["SEES_AHEAD"] = f"{label}, ahead", 1
    return variant("cache.h" if name == "write_cache" else "attention.h", name, label, **macros)


def _page_shape(spec: AttentionSpec) -> tuple[object, ...]:
    return spec.cache_type, spec.kv_heads, spec.cached_heads, spec.head_dim, spec.sparse, spec.rate


class PagePool(Pool):
    """One layer's KV pages on a GPU."""

    def __init__(self, device: Device, spec: AttentionSpec, moved: Callable[[], None]) -> None:
        plain = spec._replace(q_norm=None, k_norm=None, v_norm=None, sinks=None)
        self.spec = spec
        self.head_bytes = _native.page_bytes(plain) // 64 * 64 // spec.kv_heads
        super().__init__(device, self.head_bytes * spec.kv_heads, _POOL_STEP, moved)

    def dump(self, page: Slot, tokens: int) -> bytes:
        data = self._device.read(self.buffer, page * self._slot_bytes, self._slot_bytes)
        return dump_page(self.spec, data.reshape(self.spec.kv_heads, -1), tokens)

    def load(self, data: bytes) -> Slot:
        heads = np.zeros((self.spec.kv_heads, self.head_bytes), np.uint8)
        load_page(self.spec, heads, data)
        page = self.new()
        self._device.write(self.buffer, page * self._slot_bytes, heads.ravel())
        return page


def pool_of(plan: Plan, spec: AttentionSpec) -> PagePool:
    if not isinstance(plan.pool, PagePool) or _page_shape(plan.pool.spec) != _page_shape(spec):
        raise ValueError("a page has the wrong size")
    return plan.pool


def _sight(
    spec: AttentionSpec, plan: Plan, chosen: Array | None, entries: Entries | None
) -> tuple[tuple[Argument, ...], int]:
    """SIGHT_ARGUMENTS of src/attention.h, and the most segments in a token's list."""
    positions, most = plan.shape.segments * SEGMENT, 0 if chosen is None else chosen.shape[1] - 1
    require_sizes((chosen, plan.shape.tokens * (1 + most)))
    own = min(spec.window or positions, positions)
    if not entries:
        return (buffer_of(chosen), most, None, 0, 1), -(-min(most or own, own) // SEGMENT)
    pool, among = pool_of(entries.plan, spec._replace(rate=entries.rate)), positions // entries.rate
    if entries.plan.numbers is not plan.numbers:
        raise ValueError("the two pools' runs differ")
    sight = buffer_of(chosen), most, pool.buffer, entries.plan.table_at, entries.rate
    return sight, -(-(own + min(most or among, among)) // SEGMENT)


class GpuAttention(GpuProducts):
    """The GPU's attention ops: one paged kernel for a whole batch."""

    def page_pool(self, spec: AttentionSpec) -> PagePool:
        pool = PagePool(self.device, spec, self._forget_steps)
        if spec.latent < spec.head_dim:  # keys alone may never be attended to
            self._check(AttentionKind.of(spec))
        return pool

    def _layer(
        self, qkv: Array, spec: AttentionSpec, rotation: Array | None, plan: Plan
    ) -> tuple[Argument, ...]:
        """ATTENTION_ARGUMENTS of src/cache.h."""
        (tokens, runs, _, _), pool = plan.shape, pool_of(plan, spec)
        heads, dim, value_dim = spec.heads, spec.head_dim, spec.value_dim
        rotary = 0 if rotation is None else rotation.shape[1] - spec.query_scales
        if rotary % 2 or rotary > dim - spec.latent or (spec.query_scales and rotation is None):
            raise ValueError("the rotation does not fit a head")
        given = heads * (1 + spec.gated) + (0 if spec.reads_only else spec.cached_heads)
        norms = spec.q_norm, spec.k_norm, spec.v_norm
        require_sizes(
            (qkv, tokens * given * dim),
            *((rotation, tokens * (rotary + spec.query_scales)), (spec.sinks, heads)),
            *((norm.weight, value_dim) for norm in norms if norm),
        )
        weights, epsilons = zip(*map(norm_arguments, norms), strict=True)
        return (
            *(qkv.buffer, buffer_of(rotation), *weights, buffer_of(spec.sinks), pool.buffer),
            *(plan.numbers.buffer, runs, plan.table_at, tokens, heads, spec.kv_heads, given, dim),
            *(value_dim, rotary, spec.window, int(spec.gated), int(spec.query_scales)),
            *(float(spec.scale), float(spec.soft_cap), *epsilons, pool.head_bytes),
        )

    def _write_cache(
        self, kind: AttentionKind, spec: AttentionSpec, plan: Plan, layer: tuple[Argument, ...]
    ) -> None:
        groups = -(-plan.shape.tokens // 16), spec.kv_heads
        self._launch(_kernel("write_cache", kind), groups, *layer, spec.rate)

    def attend(
        self,
        qkv: Array,
        spec: AttentionSpec,
        rotation: Array | None,
        plan: Plan,
        chosen: Array | None = None,
        entries: Entries | None = None,
        ahead: Array | None = None,
        both_ways: bool = False,
    ) -> Array:
        check_sparse(spec, chosen, entries)
        layer, (tokens, runs, segments, _) = self._layer(qkv, spec, rotation, plan), plan.shape
        heads, dim, value_dim = spec.heads, spec.head_dim, spec.value_dim
        kind, group = AttentionKind.of(spec, both_ways), heads // spec.kv_heads
        if spec.reads_only or spec.latent == dim:  # the making of a pool has checked all others
            self._check(kind)
        queries = _MOST_QUERIES
        while 4 * queries * (dim + SEGMENT) > _GROUP_BYTES:
            queries //= 2
        sight: tuple[Argument, ...] = ()
        if spec.sparse:
            sight, segments = _sight(spec, plan, chosen, entries)
        elif ahead is not None:
            require_sizes((ahead, tokens))
            sight, segments = (ahead.buffer,), 1
        elif spec.window:
            segments = min(segments, (spec.window + tokens) // SEGMENT + 2)
        part_floats = tokens * heads * segments * (value_dim + _PART_EXTRA)
        parts = None
        if segments > 1 and tokens <= _SPLIT_TOKENS and part_floats <= _SPLIT_FLOATS:
            parts = self._results.array(part_floats)
        else:
            segments = 1
        out = self._results.array(tokens, heads * value_dim)
        together = BLOCK // math.gcd(value_dim, BLOCK)  # heads whose results are whole blocks
        if together == 1 or parts is not None:
            out.quantised = self._room_to_quantise(*out.shape)

        # Taking several bundles in turn costs about what a launch does. A latent head has too many.
        saves_launch = not spec.latent and (parts is not None or together > 1)
        is_decode = not spec.sparse and tokens == runs and (group <= queries or saves_launch)
        writes = is_decode and not spec.reads_only
        if is_decode or spec.sparse:
            queries = min(power_of_two_for(group), queries)
        if not is_decode and not spec.reads_only:
            self._write_cache(kind, spec, plan, layer)
        results = out.buffer, buffer_of(out.quantised), buffer_of(parts), segments
        bundles = tokens * -(-group // queries) if spec.sparse else tokens * group // queries + runs
        groups = bundles * segments, spec.kv_heads
        sees_ahead = ahead is not None and not spec.sparse
        kernel = _kernel("attend", kind, queries, writes and group > queries, sees_ahead)
        self._launch(kernel, groups, *layer, *results, int(writes), *sight)
        if parts is not None:
            together = together if out.quantised else 1
            kernel = _kernel("merge_segments", kind)
            self._launch(kernel, (tokens, heads // together), *layer, *results, together, *sight)
        return out

    def attend_latent(
        self,
        q: Array,
        kv: Array,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Array | None,
        plan: Plan,
        chosen: Array | None = None,
    ) -> Array:
        (k_b, v_b), tokens, heads, dim = absorbed, len(q), spec.heads, spec.head_dim
        turning, width = dim - spec.latent, (heads + 1) * dim
        q_head = k_b.columns + turning
        require_sizes((q, tokens * heads * q_head), (kv, tokens * dim))
        if k_b.rows != heads * spec.latent or v_b.rows % heads or v_b.columns != spec.latent:
            raise ValueError("the heads do not fit the matrix")
        qkv = self._results.array(tokens, width)
        self._multiply_by_head(q, k_b, heads, Output(qkv, head_stride=dim))
        turned = (k_b.columns, heads * q_head, q_head)
        self._copy_rows(
            q, turned, qkv, (spec.latent, width, dim), (tokens, heads * bool(turning), turning)
        )
        self._copy_rows(kv, (0, dim, 0), qkv, (heads * dim, width, 0), (tokens, 1, dim))
        return self.linear_by_head(self.attend(qkv, spec, rotation, plan, chosen), v_b, heads)

    def linear_by_head(self, x: Array, matrix: Matrix, heads: int) -> Array:
        if matrix.rows % heads or x.shape[1] != heads * matrix.columns:
            raise ValueError("the heads do not fit the matrix")
        out = self._results.array(len(x), matrix.rows)
        self._multiply_by_head(x, matrix, heads, Output(out, head_stride=matrix.rows // heads))
        return out
