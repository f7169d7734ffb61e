"""The shapes of attention that pools each few positions into one entry."""

from dataclasses import dataclass

from pipeline.kernels.interface import AttentionSpec, Choice, Pooling

from . import MixerConfig, MixerCost, Shape, optional
from .attention import AttentionConfig, LatentConfig, RopeConfig, cost_of

MAX_SIZE = (
    1024  # of heads, an entry and a rate. A row that waits to be pooled is up to four entries
)
MAX_CHOSEN = 1 << 20


@dataclass(frozen=True)
class EntriesConfig:
    """A cache of one entry for each `rate` positions. `Pooling` says what the fields mean."""

    dim: int
    rate: int
    weighted: bool = False
    overlaps: bool = False

    @property
    def row(self) -> int:
        """What a position brings to its entry."""
        return self.dim * (1 + self.weighted) * (1 + self.overlaps)

    @property
    def waiting(self) -> AttentionSpec:
        return Pooling(self.rate, None, self.overlaps).spec(self.row)

    def spec(self, heads: int, cache_type: str) -> AttentionSpec:
        return AttentionSpec(
            heads, 1, self.dim, 1.0, 0, cache_type, latent=self.dim, rate=self.rate
        )

    def added_to(self, cost: MixerCost, cache_type: str) -> MixerCost:
        size = -(-self.spec(1, cache_type).position_bytes // self.rate)
        return cost._replace(
            window=max(cost.window, self.waiting.window),
            position_bytes=cost.position_bytes + self.waiting.position_bytes,
            lasting_bytes=cost.lasting_bytes + size,
        )

    @property
    def is_possible(self) -> bool:
        fits = 0 < min(self.dim, self.rate) <= max(self.dim, self.rate) <= MAX_SIZE
        return fits and self.weighted >= self.overlaps


@dataclass(frozen=True)
class PooledIndexerConfig:
    """Chooses among pooled keys."""

    heads: int
    keys: EntriesConfig
    chosen: int  # entries

    @property
    def positions(self) -> int:
        """The most that a token sees, where it attends to those of the entries."""
        return Choice(self.chosen, True).most(self.keys.rate)

    @property
    def is_possible(self) -> bool:
        fits = 0 < self.heads <= MAX_SIZE and self.chosen > 0 and self.positions <= MAX_CHOSEN
        return fits and self.keys.is_possible


def _chosen_cost(spec: AttentionSpec, indexer: PooledIndexerConfig) -> MixerCost:
    """All positions are kept, but a token reads only as many as a window would have."""
    cost = cost_of(spec)
    return cost._replace(
        window=indexer.positions, position_bytes=0, lasting_bytes=cost.position_bytes
    )


@dataclass(frozen=True, kw_only=True)
class IndexedAttentionConfig(AttentionConfig):
    """Grouped-query attention to the blocks of positions whose mean keys score best."""

    pooled: PooledIndexerConfig

    def tensors(self, hidden: int) -> dict[str, Shape]:
        dim = self.pooled.keys.dim
        return super().tensors(hidden) | {
            "indexer.q_proj.weight": (self.pooled.heads * dim, hidden),
            "indexer.k_proj.weight": (dim, hidden),
            **dict.fromkeys(("indexer.q_norm.weight", "indexer.k_norm.weight"), (dim,)),
        }

    def spec(self, cache_type: str) -> AttentionSpec:
        return super().spec(cache_type)._replace(sparse=True)

    def cost(self, cache_type: str) -> MixerCost:
        return self.pooled.keys.added_to(
            _chosen_cost(self.spec(cache_type), self.pooled), cache_type
        )

    @property
    def is_possible(self) -> bool:
        rope, keys = self.rope, self.pooled.keys
        turns = rope and (rope.dims or self.head_dim) <= keys.dim and _is_fixed(rope)
        is_plain = not (self.window or keys.weighted) and self.source is None
        return bool(turns) and is_plain and super().is_possible and self.pooled.is_possible


@dataclass(frozen=True, kw_only=True)
class PooledLatentConfig(LatentConfig):
    """Latent attention to the blocks of positions whose weighted keys score best.

    With a `source`, it has no indexer, and `pooled` describes that layer's.
    """

    pooled: PooledIndexerConfig

    def tensors(self, hidden: int) -> dict[str, Shape]:
        heads, keys = self.pooled.heads, self.pooled.keys
        own: dict[str, Shape] = {
            "indexer.attn_q_b.weight": (heads * keys.dim, self.q_rank),
            "indexer.attn_k.weight": (keys.dim, hidden),
            **dict.fromkeys(("indexer.k_norm.weight", "indexer.k_norm.bias"), (keys.dim,)),
            "indexer.proj.weight": (heads, hidden),
            "indexer_compressor_gate.weight": (keys.dim, hidden),
            "indexer_compressor_ape": (keys.rate, keys.dim),
        }
        return super().tensors(hidden) | (own if self.source is None else {})

    def spec(self, cache_type: str) -> AttentionSpec:
        return super().spec(cache_type)._replace(sparse=True)

    def cost(self, cache_type: str) -> MixerCost:
        cost = _chosen_cost(self.spec(cache_type), self.pooled)
        return self.pooled.keys.added_to(cost, cache_type) if self.source is None else cost

    @property
    def is_possible(self) -> bool:
        keys = self.pooled.keys
        is_plain = keys.weighted and not (keys.overlaps or self.indexer or self.rope_dim)
        return is_plain and self.q_rank > 0 and self.pooled.is_possible


@dataclass(frozen=True)
class CompressedConfig(MixerConfig):
    """DeepSeek V4's attention, in which one vector a position is both key and value for all heads.

    A token sees a window of positions, and perhaps the entries that the whole sequence is pooled
    into: all of them, or those that an indexer chooses. Groups of heads each have their own first
    projection of the result.
    """

    heads: int
    head_dim: int
    q_rank: int
    groups: int
    group_rank: int
    window: int
    rope: RopeConfig  # which turns the last values of a head, neighbour with neighbour
    entries: EntriesConfig | None = optional(None)
    pooled: PooledIndexerConfig | None = optional(None)

    def tensors(self, hidden: int) -> dict[str, Shape]:
        width, inner = self.heads * self.head_dim, self.inner(hidden)
        shapes: dict[str, Shape] = {
            "attn_norm.weight": (hidden,),
            "attn_q_a.weight": (self.q_rank, hidden),
            "attn_q_a_norm.weight": (self.q_rank,),
            "attn_q_b.weight": (width, self.q_rank),
            "attn_kv.weight": (self.head_dim, hidden),
            "attn_kv_a_norm.weight": (self.head_dim,),
            "attn_sinks.weight": (self.heads,),
            "attn_output_a.weight": (inner, width // self.groups),
            "attn_output_b.weight": (hidden, inner),
        }
        for name, entries in self.compressors.items():
            half = entries.row // 2
            shapes |= {f"{name}_{part}.weight": (half, hidden) for part in ("kv", "gate")}
            shapes |= {f"{name}_ape": (entries.rate, half), f"{name}_norm.weight": (entries.dim,)}
        if pooled := self.pooled:
            shapes["indexer.attn_q_b.weight"] = pooled.heads * pooled.keys.dim, self.q_rank
            shapes["indexer.proj.weight"] = pooled.heads, hidden
        return shapes

    @property
    def compressors(self) -> dict[str, EntriesConfig]:
        found = {"attn_compressor": self.entries} if self.entries else {}
        return found | ({"indexer_compressor": self.pooled.keys} if self.pooled else {})

    def inner(self, hidden: int) -> int:
        return self.groups * self.group_rank

    def spec(self, cache_type: str) -> AttentionSpec:
        dim, sparse = self.head_dim, bool(self.entries)
        return AttentionSpec(
            self.heads, 1, dim, dim**-0.5, self.window, cache_type, latent=dim, sparse=sparse
        )

    def cost(self, cache_type: str) -> MixerCost:
        cost = cost_of(self.spec(cache_type))
        for entries in self.compressors.values():
            cost = entries.added_to(cost, cache_type)
        return cost._replace(ops=cost.position_ops * (self.pooled.chosen if self.pooled else 0))

    @property
    def is_possible(self) -> bool:
        entries, pooled, own = self.entries, self.pooled, self.compressors.values()
        turning = self.rope.dims or self.head_dim
        return (
            0 < self.groups <= self.heads <= MAX_SIZE
            and not (self.heads % self.groups or turning % 2)
            and turning <= self.head_dim <= MAX_SIZE
            and 0 < self.window <= MAX_CHOSEN
            and _is_fixed(self.rope)
            and all(one.is_possible and one.weighted and turning <= one.dim for one in own)
            and (not entries or entries.dim == self.head_dim)
            and (
                not pooled
                or (pooled.is_possible and bool(entries and entries.rate == pooled.keys.rate))
            )
        )


def _is_fixed(rope: RopeConfig) -> bool:
    """Whether a position has the same angles in any sequence, and nothing besides them."""
    return not (rope.depends_on_length or rope.query_growth)
