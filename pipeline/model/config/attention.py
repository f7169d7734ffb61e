"""The shape of an attention layer."""

import operator
from dataclasses import dataclass

from pipeline.errors import InputError
from pipeline.kernels.interface import AttentionSpec

from . import MixerConfig, MixerCost, Shape, optional

LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
_SCALINGS = "none", "linear", "dynamic", "llama3", "yarn", "longrope"


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embedding. Fields that a scaling does not use keep their defaults."""

    theta: float
    scaling: str = "none"
    factor: float = 1.0
    original_context: int = 0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies cosines and sines
    dims: int = 0  # the first values of a head, which turn; 0 for all of them
    # longrope: what divides each frequency. Empty where GGUF keeps them as tensors.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    still_pairs: int = optional(0)  # so many of the slowest pairs do not turn at all
    takes_divisors: bool = optional(True)  # those of a GGUF, if it has any
    # A query is multiplied by 1 + query_growth * log(1 + position // query_period).
    query_growth: float = optional(0.0)
    query_period: int = optional(1)

    def __post_init__(self) -> None:
        def require(name: str, value: float, above: float = 1e-30) -> None:
            if not above < value < 1e30:
                raise InputError(f"The model's rope is impossible: its {name} is {value:g}.")

        require("theta", self.theta, above=1)
        require("factor", self.factor)
        if self.scaling in ("dynamic", "llama3", "yarn"):
            require("original context", self.original_context)
        if self.scaling == "yarn":
            require("beta_fast", self.beta_fast)
            require("beta_slow", self.beta_slow)
        require("period of the queries' scale", self.query_period)
        if self.scaling not in _SCALINGS:
            raise InputError(f"The model's rope has the unknown scaling {self.scaling!r}.")

    @property
    def depends_on_length(self) -> bool:
        return self.scaling in ("dynamic", "longrope")

    def excess(self, prompt: int, length: int) -> int:
        """For a sequence of `length` tokens: by how many more than the original context to scale.

        State that was computed with one excess is of no use with another. As in transformers,
        dynamic scaling goes by the prompt, and longrope changes once, when the sequence passes
        the original context.
        """
        if self.scaling == "dynamic":
            return max(prompt - self.original_context, 0)
        return int(self.scaling == "longrope" and length > self.original_context)


@dataclass(frozen=True)
class AttentionConfig(MixerConfig):
    """The shape of multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    rope: RopeConfig | None
    window: int = 0  # a query sees this many positions, its own included; 0 for all of them
    head_norms: bool = False  # on each head of q and k, before the rotation
    qkv_bias: bool = False
    output_bias: bool = False
    sinks: bool = False  # each head has a learnt score that takes weight from the positions
    gated: bool = False  # attn_q gives each head's query, then a gate for its result
    post_norm: bool = False  # on the result, before it joins the residual stream
    residual_scale: float = 1.0  # likewise
    soft_cap: float = optional(0.0)  # if not 0, a score becomes cap * tanh(score / cap)
    whole_norms: bool = optional(False)  # on q and on k, each across all its heads
    value_norm: bool = optional(False)  # on each head of v, with no weights
    keys_are_values: bool = optional(False)  # before their norms and the rotation
    source: int | None = optional(None)  # then it has only queries, for that layer's cache

    def __post_init__(self) -> None:
        if self.post_norm and self.residual_scale != 1:
            raise ValueError("attention has either a post-norm or a residual scale")

    @property
    def products(self) -> dict[str, int]:
        """The rows of each matrix that reads the layer's input."""
        q, kv = self.heads * self.head_dim * (1 + self.gated), self.kv_heads * self.head_dim
        names = "" if self.source is not None else "k" if self.keys_are_values else "kv"
        return {"q": q} | dict.fromkeys(names, kv)

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"attn_norm.weight": (hidden,)}
        for name, rows in self.products.items():
            shapes[f"attn_{name}.weight"] = rows, hidden
            if self.qkv_bias:
                shapes[f"attn_{name}.bias"] = (rows,)
        shapes["attn_output.weight"] = hidden, self.inner(hidden)
        if self.output_bias:
            shapes["attn_output.bias"] = (hidden,)
        for name, rows in self.products.items():
            if name != "v" and (self.head_norms or self.whole_norms):
                shapes[f"attn_{name}_norm.weight"] = (rows if self.whole_norms else self.head_dim,)
        if self.sinks:
            shapes["attn_sinks.weight"] = (self.heads,)
        if self.post_norm:
            shapes["post_attention_norm.weight"] = (hidden,)
        return shapes

    def inner(self, hidden: int) -> int:
        return self.heads * self.head_dim

    @property
    def is_possible(self) -> bool:
        return self.kv_heads > 0 and not self.heads % self.kv_heads and not self.head_dim % 2

    def spec(self, cache_type: str) -> AttentionSpec:
        sizes = self.heads, self.kv_heads, self.head_dim
        return AttentionSpec(
            *(*sizes, self.scale, self.window, cache_type),
            gated=self.gated,
            soft_cap=self.soft_cap,
            reads_only=self.source is not None,
            query_scales=bool(self.rope and self.rope.query_growth),
        )

    def cost(self, cache_type: str) -> MixerCost:
        cost = cost_of(self.spec(cache_type))
        return cost if self.source is None else cost._replace(position_bytes=0)


@dataclass(frozen=True)
class IndexerConfig:
    """A small attention whose scores choose the positions that a token attends to."""

    heads: int
    dim: int  # of its one key a token, which turns in its first values as the latent key does
    top_k: int
    paired_in_file: bool = False

    def spec(self, cache_type: str) -> AttentionSpec:
        return AttentionSpec(self.heads, 1, self.dim, 1.0, 0, cache_type, latent=self.dim)

    def tensors(self, hidden: int, q_rank: int) -> dict[str, Shape]:
        return {
            "indexer.attn_q_b.weight": (self.heads * self.dim, q_rank),
            "indexer.attn_k.weight": (self.dim, hidden),
            "indexer.k_norm.weight": (self.dim,),
            "indexer.k_norm.bias": (self.dim,),
            "indexer.proj.weight": (self.heads, hidden),
        }


@dataclass(frozen=True)
class LatentConfig(MixerConfig):
    """Attention whose keys and values all come from one short vector a token, which is cached."""

    heads: int
    q_rank: int  # of the queries' projection; 0 if it is one matrix
    kv_rank: int
    plain_dim: int  # a head of q or k has this many values that do not turn,
    rope_dim: int  # and then these, which all heads of k share
    value_dim: int
    scale: float  # multiplies q . k
    rope: RopeConfig
    norm_eps: float = 1e-6  # of the norms on the short vectors
    biases: bool = False  # on the products that read or write the residual stream, bar attn_q
    paired_in_file: bool = True  # the rows that turn together are stored as neighbours
    indexer: IndexerConfig | None = optional(None)
    source: int | None = optional(None)  # then it attends to what that layer's indexer chose

    def __post_init__(self) -> None:
        cached = self.kv_rank + self.rope_dim
        if self.rope_dim % 2 or cached % 2 or max(self.heads, cached, self.plain_dim) > 4096:
            raise InputError(
                f"The model's latent attention has {self.heads} heads over {self.kv_rank} + "
                f"{self.rope_dim} cached values. Both must be even, and no size over 4096."
            )
        if self.indexer and not (self.q_rank and self.rope_dim <= self.indexer.dim <= 4096):
            raise InputError("The model's indexer does not fit its attention. Download it again.")

    def tensors(self, hidden: int) -> dict[str, Shape]:
        q = self.heads * (self.plain_dim + self.rope_dim)
        shapes: dict[str, Shape] = {
            "attn_norm.weight": (hidden,),
            "attn_kv_a_mqa.weight": (self.kv_rank + self.rope_dim, hidden),
            "attn_kv_a_norm.weight": (self.kv_rank,),
            "attn_k_b.weight": (self.heads, self.kv_rank, self.plain_dim),
            "attn_v_b.weight": (self.heads, self.value_dim, self.kv_rank),
            "attn_output.weight": (hidden, self.heads * self.value_dim),
        }
        if self.q_rank:
            shapes["attn_q_a.weight"] = self.q_rank, hidden
            shapes["attn_q_a_norm.weight"] = (self.q_rank,)
            shapes["attn_q_b.weight"] = q, self.q_rank
        else:
            shapes["attn_q.weight"] = q, hidden
        for name in ("attn_q_a", "attn_kv_a_mqa", "attn_output"):
            if self.biases and f"{name}.weight" in shapes:
                shapes[f"{name}.bias"] = shapes[f"{name}.weight"][:1]
        return shapes | (self.indexer.tensors(hidden, self.q_rank) if self.indexer else {})

    def inner(self, hidden: int) -> int:
        return self.heads * self.value_dim

    def spec(self, cache_type: str) -> AttentionSpec:
        dim = self.kv_rank + self.rope_dim
        spec = AttentionSpec(self.heads, 1, dim, self.scale, 0, cache_type, latent=self.kv_rank)
        is_sparse = bool(self.indexer) or self.source is not None
        return spec._replace(query_scales=bool(self.rope.query_growth), sparse=is_sparse)

    def cost(self, cache_type: str) -> MixerCost:
        """An indexer reads every position. The planner's contexts are too short to drop any."""
        own = cost_of(self.spec(cache_type))
        if not self.indexer:
            return own
        more = cost_of(self.indexer.spec(cache_type))
        return MixerCost(*map(operator.add, own, more))


def cost_of(spec: AttentionSpec) -> MixerCost:
    size, ops = spec.position_bytes, 2 * spec.heads * (spec.head_dim + spec.value_dim)
    return MixerCost(spec.window, size, position_read=size, position_ops=ops)
