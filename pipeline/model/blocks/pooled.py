"""Attention that pools each few positions into one entry: to attend to, or to choose by."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.kernels.interface import (
    Array,
    AttentionSpec,
    Choice,
    Chosen,
    Entries,
    Matrix,
    Norm,
    Pooling,
)
from pipeline.model.config import PartConfig
from pipeline.model.config.pooled import (
    CompressedConfig,
    EntriesConfig,
    IndexedAttentionConfig,
    PooledLatentConfig,
)
from pipeline.model.loader import Loader
from pipeline.model.state.layer import KVState, LayerState

from .attention import Attention
from .base import Mixer, Output, StepValues, load_mixer, own_config
from .latent import LatentAttention
from .rope import Rope

_LAYER_NORM_EPS = 1e-6


class EntryCache:
    """Two of a layer's states, from number `first` on: the rows that wait, and the entries."""

    def __init__(
        self,
        load: Loader,
        first: tuple[int, int],
        config: EntriesConfig,
        spec: AttentionSpec,
        bias: str = "",
    ) -> None:
        self._ops, self._waiting, self._entries = load.ops, first, (first[0], first[1] + 1)
        self._pooling = Pooling(config.rate, load.array(bias) if bias else None, config.overlaps)
        self._pools = load.ops.page_pool(config.waiting), load.ops.page_pool(spec)
        self.spec = spec

    def new_states(self) -> list[LayerState]:
        return [KVState(pool) for pool in self._pools]

    def add(
        self, rows: Array, step: StepValues, finish: Callable[[Array], Array] = lambda x: x
    ) -> None:
        pooled = self._ops.compress(rows, self._pooling, step.plans[self._waiting])
        self._ops.store(finish(pooled), self.spec, step.plans[self._entries])

    def choose(self, q: Array, weights: Array | None, choice: Choice, step: StepValues) -> Chosen:
        """Only the scores' order counts, so none is scaled."""
        return self._ops.choose_positions(q, weights, self.spec, step.plans[self._entries], choice)

    def entries(self, step: StepValues) -> Entries:
        return Entries(step.plans[self._entries], self.spec.rate)


def _stacks(load: Loader, layer: int, config: PartConfig) -> Callable[..., tuple[Matrix, ...]]:
    """A function that loads the named matrices for one product."""
    shapes = config.tensors(load.config.hidden)

    def stack(*names: str) -> tuple[Matrix, ...]:
        sizes = {f"blk.{layer}.{name}.weight": shapes[f"{name}.weight"] for name in names}
        matrices = tuple(load.matrix(name, size[0], size[1]) for name, size in sizes.items())
        load.ops.prepare(matrices)
        return matrices

    return stack


class IndexedAttention(Attention):
    """An entry's key is the mean of its positions' keys, turned to the first of them."""

    def __init__(
        self, config: IndexedAttentionConfig, load: Loader, layer: int, cache_type: str
    ) -> None:
        super().__init__(config, load, layer, cache_type)
        assert config.rope
        pooled, keys, stack = config.pooled, config.pooled.keys, _stacks(load, layer, config)
        self.ropes = [*self.ropes, Rope(config.rope, config.head_dim, behind=keys.rate - 1)]
        self._keys = EntryCache(load, (layer, 1), keys, keys.spec(pooled.heads, cache_type))
        self._choice = Choice(pooled.chosen, as_positions=True)
        self._index_q, self._index_k = stack("indexer.q_proj"), stack("indexer.k_proj")
        self._index_norms = [
            load.norm(f"blk.{layer}.indexer.{n}_norm.weight", keys.dim) for n in "qk"
        ]

    def new_states(self) -> list[LayerState]:
        return super().new_states() + self._keys.new_states()

    def choose(self, x: Array, step: StepValues) -> Chosen:
        ops, dim = self._ops, self._keys.spec.head_dim

        def placed(heads: Array, side: int) -> Array:
            normed = ops.normed_parts(heads, dim, self._index_norms[side])
            return ops.rotated(normed, dim, 0, step.rotations[self.ropes[side].key])

        self._keys.add(ops.linear(x, self._index_k, self._norm), step, lambda keys: placed(keys, 1))
        q = placed(ops.linear(x, self._index_q, self._norm), 0)
        return self._keys.choose(q, None, self._choice, step)


class PooledLatent(LatentAttention):
    """An entry's key is a weighted mean of its positions' keys. Nothing turns."""

    def __init__(
        self, config: PooledLatentConfig, load: Loader, layer: int, cache_type: str
    ) -> None:
        super().__init__(config, load, layer, cache_type)
        at, pooled, stack = f"blk.{layer}.indexer", config.pooled, _stacks(load, layer, config)
        self.ropes, self._chooser = (), layer if config.source is None else config.source
        self._choice, self._keys = Choice(pooled.chosen, as_positions=True), None
        if config.source is None:
            spec = pooled.keys.spec(pooled.heads, cache_type)
            self._keys = EntryCache(load, (layer, 1), pooled.keys, spec, f"{at}_compressor_ape")
            self._index_q = stack("indexer.attn_q_b")
            self._index_rest = stack("indexer.attn_k", "indexer_compressor_gate", "indexer.proj")
            self._key_norm = Norm(load.array(f"{at}.k_norm.weight"), _LAYER_NORM_EPS)
            self._key_bias = load.array(f"{at}.k_norm.bias")

    def new_states(self) -> list[LayerState]:
        return super().new_states() + (self._keys.new_states() if self._keys else [])

    def mix(self, x: Array, step: StepValues) -> Array:
        ops, ((_, q_a, q_bias), (q_norm, q_b, _)) = self._ops, self._q_steps
        short = ops.linear(x, q_a, self._norm, q_bias)
        if keys := self._keys:
            rest, dim = ops.linear(x, self._index_rest, self._norm), keys.spec.head_dim
            k = ops.normed_parts(ops.columns(rest, 0, dim), dim, self._key_norm, self._key_bias)
            keys.add(ops.join(k, ops.columns(rest, dim, 2 * dim)), step)
            q, weights = (
                ops.linear(short, self._index_q, q_norm),
                ops.columns(rest, 2 * dim, rest.shape[1]),
            )
            step.shared[self._layer] = keys.choose(q, weights, self._choice, step)
        q, kv = ops.linear(short, q_b, q_norm), ops.linear(x, self._kv, self._norm, self._kv_bias)
        plan, chosen = step.plans[self._layer, 0], step.shared[self._chooser]
        return ops.attend_latent(q, kv, self._absorbed, self.spec, None, plan, chosen)


class CompressedAttention(Mixer):
    """Values turn with the keys, since they are the keys, so the result is turned back."""

    def __init__(self, config: CompressedConfig, load: Loader, layer: int, cache_type: str) -> None:
        ops, at, dim, own = load.ops, f"blk.{layer}.", config.head_dim, own_config(load, config)
        stack, pooled = _stacks(load, layer, config), config.pooled
        self._ops, self._layer, self._groups = ops, layer, own.groups
        self._norm = load.norm(f"{at}attn_norm.weight", load.config.hidden)
        self._q_a, self._q_b, self._kv = map(stack, ("attn_q_a", "attn_q_b", "attn_kv"))
        self._q_norm = load.norm(f"{at}attn_q_a_norm.weight", config.q_rank)
        self._head_norm = Norm(ops.upload(np.ones(dim, "f4")), load.config.norm_eps)
        self._kv_norm = load.norm(f"{at}attn_kv_a_norm.weight", dim)
        [self._by_group] = stack("attn_output_a")
        self.output = Output(load, config, f"{at}attn_output_b", config.inner(0))
        self.spec = own.spec(cache_type)._replace(sinks=load.array(f"{at}attn_sinks.weight"))
        self.pool = ops.page_pool(self.spec)

        # An entry turns to the first of its positions.
        behind = [0, config.entries.rate - 1] if config.entries else [0]
        self.ropes = [Rope(config.rope, dim, behind=count) for count in behind]
        self._compressors: list[tuple[EntryCache, tuple[Matrix, ...], Norm]] = []
        for number, (name, entries) in enumerate(config.compressors.items()):
            spec = entries.spec(pooled.heads if pooled else 1, cache_type)._replace(
                sparse=not number
            )
            cache = EntryCache(load, (layer, 1 + 2 * number), entries, spec, f"{at}{name}_ape")
            norm = load.norm(f"{at}{name}_norm.weight", entries.dim)
            self._compressors.append((cache, stack(f"{name}_kv", f"{name}_gate"), norm))
        self._choice = Choice(pooled.chosen) if pooled else None
        if pooled:
            self._index_q, self._index_weights = map(stack, ("indexer.attn_q_b", "indexer.proj"))

    def new_states(self) -> list[LayerState]:
        more = (state for cache, _, _ in self._compressors for state in cache.new_states())
        return [KVState(self.pool), *more]

    def mix(self, x: Array, step: StepValues) -> Array:
        ops, dim, x = self._ops, self.spec.head_dim, self._ops.normed(x, self._norm)
        rotation, of_entries = (step.rotations[self.ropes[i].key] for i in (0, -1))
        short = ops.normed(ops.linear(x, self._q_a), self._q_norm)
        for cache, matrices, norm in self._compressors:
            cache.add(ops.linear(x, matrices), step, partial(self._placed, norm, of_entries))
        entries, chosen = self._compressors[0][0].entries(step) if self._compressors else None, None
        if self._choice:
            keys = self._compressors[1][0]
            q = self._turned(ops.linear(short, self._index_q), keys.spec.head_dim, rotation)
            chosen = keys.choose(q, ops.linear(x, self._index_weights), self._choice, step)
        q = self._placed(self._head_norm, rotation, ops.linear(short, self._q_b))
        kv = self._placed(self._kv_norm, rotation, ops.linear(x, self._kv))
        mixed = ops.attend(
            ops.join(q, kv), self.spec, None, step.plans[self._layer, 0], chosen, entries
        )
        mixed = self._turned(mixed, dim, rotation, backwards=True)
        return ops.linear_by_head(mixed, self._by_group, self._groups)

    def _placed(self, norm: Norm, rotation: Array, heads: Array) -> Array:
        dim = len(norm.weight)
        return self._turned(self._ops.normed_parts(heads, dim, norm), dim, rotation)

    def _turned(self, heads: Array, dim: int, rotation: Array, backwards: bool = False) -> Array:
        start = dim - rotation.shape[1]
        return self._ops.rotated(heads, dim, start, rotation, backwards, paired=True)


load_mixer.register(IndexedAttentionConfig, IndexedAttention)
load_mixer.register(PooledLatentConfig, PooledLatent)
load_mixer.register(CompressedConfig, CompressedAttention)
