"""Attention over a paged cache."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .base import Array, Matrix, Norm, Plan

Page: TypeAlias = Any  # the keys and values of PAGE_TOKENS positions of one layer; the backend's

PAGE_TOKENS = 64
_VALUE_TYPES = {"f32": "<f4", "f16": "<f2", "q8_0": "i1"}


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
    sinks: Array | None = None  # [heads]: one more score in each softmax, whose value is zeros
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies its result
    # If not 0, a value is this much of the start of its key, and only keys are given and cached.
    # The norms cover that part, and the rotation what follows it.
    latent: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def cached_heads(self) -> int:
        """The keys' heads and then the values'."""
        return self.kv_heads * (1 if self.latent else 2)

    @property
    def position_bytes(self) -> int:
        return self._record.itemsize

    def first_page(self, position: int) -> int:
        """The first page that a query at `position` sees."""
        return max(position + 1 - self.window, 0) // PAGE_TOKENS if self.window else 0

    @property
    def _record(self) -> np.dtype[np.void]:
        """One position of a dumped page. q8_0 has a scale for each 32 values of a head."""
        blocks = -(-self.head_dim // 32) if self.cache_type == "q8_0" else 0
        values = ("values", _VALUE_TYPES[self.cache_type], (self.cached_heads, self.head_dim))
        return np.dtype([values, ("scales", "<f4", (self.cached_heads, blocks))])

    def new_records(self, tokens: int) -> NDArray[np.void]:
        if not 0 < tokens <= PAGE_TOKENS:
            raise ValueError(f"a page holds 1 to {PAGE_TOKENS} positions, not {tokens}")
        return np.zeros(tokens, self._record)

    def read_records(self, data: bytes) -> NDArray[np.void]:
        tokens, rest = divmod(len(data), self.position_bytes)
        if rest or not 0 < tokens <= PAGE_TOKENS:
            raise ValueError(
                f"a page is 1 to {PAGE_TOKENS} positions of {self.position_bytes} bytes, "
                f"but this one has {len(data)} bytes"
            )
        return np.frombuffer(data, self._record)


class Run(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    # Its block table: pages of one pool, enough for `start + tokens` positions. Those before
    # `spec.first_page(start)` may be None.
    pages: list[Page]
    start: int
    tokens: int


class PagePool(Protocol):
    """One layer's pages, for all sequences. A page returns to it when its last reference goes."""

    @property
    def spec(self) -> AttentionSpec: ...

    def new(self) -> Page:
        """A page whose positions are yet to be written."""

    def copy(self, page: Page) -> Page:
        """A page with the same contents, which shares nothing with it."""

    def dump(self, page: Page, tokens: int) -> bytes:
        """Its first `tokens` positions, `spec.position_bytes` each, alike on all backends."""

    def load(self, data: bytes) -> Page:
        """A page that starts with dumped positions. ValueError if the size does not fit."""


class AttentionOps(Protocol):
    """A backend's attention ops."""

    def page_pool(self, spec: AttentionSpec) -> PagePool: ...

    def attend(self, qkv: Array, spec: AttentionSpec, rotation: Array | None, plan: Plan) -> Array:
        """Rotate q and k, write k and v to the pages, and attend. May overwrite `qkv`.

        qkv is `[tokens, (heads + cached_heads) * head_dim]`, gates aside, with the runs' rows in
        order. rotation is `[tokens, 2 * pairs]`: cosines, then sines. Value i of a head pairs with
        value i + pairs, and later ones do not turn. The result is `[tokens, heads * value_dim]`.
        """

    def attend_latent(
        self,
        q: Array,
        kv: Array,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Array,
        plan: Plan,
    ) -> Array:
        """`attend` with one latent key a token, `kv`, between two products by head.

        Each head has its own rows of the `absorbed` matrices, `[heads * latent, plain]` and
        `[heads * out, latent]`. A head of q is `plain` values, which the first takes into the
        latent space, and then those that turn. The result is `[tokens, heads * out]`.
        """
