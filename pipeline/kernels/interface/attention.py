"""Attention over a paged cache."""

from typing import Any, NamedTuple, Protocol, TypeAlias

from .base import Array, Norm

Page: TypeAlias = Any  # the keys and values of PAGE_TOKENS positions of one layer; the backend's

PAGE_TOKENS = 64


class AttentionSpec(NamedTuple):
    """One layer's causal, grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    window: int  # a query sees this many positions, its own included; 0 for all of them
    cache_type: str  # "f32", "f16" or "q8_0"; f16 saturates instead of overflowing
    q_norm: Norm | None = None  # per head, before the rotation
    k_norm: Norm | None = None


class Run(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    pages: list[Page]  # enough for `start + tokens` positions
    start: int
    tokens: int


class AttentionOps(Protocol):
    def new_page(self, spec: AttentionSpec) -> Page:
        """An empty page. It is freed when its last reference goes."""

    def attend(self, qkv: Array, spec: AttentionSpec, rotation: Array, runs: list[Run]) -> Array:
        """Rotate q and k, write k and v to the pages, and attend. May overwrite `qkv`.

        qkv is `[tokens, (heads + 2 * kv_heads) * head_dim]`, with the runs' rows in order.
        rotation is `[tokens, head_dim]`: head_dim / 2 cosines, then as many sines. Value i of a
        head pairs with value i + head_dim / 2. The result is `[tokens, heads * head_dim]`.
        """
