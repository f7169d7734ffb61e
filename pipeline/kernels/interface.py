"""What a model may ask of a backend: a few coarse, fused calls per layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

# These belong to the backend that made them, and only it may look inside.
Array: TypeAlias = Any  # float32 values, wherever the backend computes
Matrix: TypeAlias = Any  # weights, at about their stored size
Page: TypeAlias = Any  # the keys and values of PAGE_TOKENS positions of one layer

PAGE_TOKENS = 64

FLOAT_TYPES = ("F32", "F16", "BF16")
WEIGHT_TYPES = (
    *FLOAT_TYPES,
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
)


@dataclass(frozen=True)
class StoredMatrix:
    """A `[rows, columns]` weight that is still in its file. A row gives one output."""

    name: str
    type: str  # one of WEIGHT_TYPES, in GGUF's block layout
    rows: int
    columns: int
    read: Callable[[int, int], Bytes]  # rows [start, stop) as [stop - start, bytes a row]


class Norm(NamedTuple):
    """RMS norm over the last axis."""

    weight: Array
    eps: float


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


class Ops(Protocol):
    """A backend. Activations are `[tokens, width]`. One thread at a time may use an instance."""

    @property
    def backend(self) -> str:
        """`native` or `torch`."""

    @property
    def isa(self) -> str:
        """The instruction set or device that does the work."""

    def upload(self, values: Floats) -> Array:
        """A private copy of `values`."""

    def download(self, values: Array) -> Floats:
        """`values` in host memory; possibly a view."""

    def select(self, x: Array, rows: Sequence[int]) -> Array:
        """A copy of the given rows."""

    def matrix(self, stored: StoredMatrix) -> Matrix:
        """Load a weight piece by piece, so that no second copy of it is ever held."""

    def take_rows(self, matrix: Matrix, rows: Sequence[int]) -> Floats:
        """Rows of a weight, dequantised, in host memory: the embedding lookup."""

    def linear(
        self,
        x: Array,
        matrices: tuple[Matrix, ...],
        norm: Norm | None = None,
        bias: Array | None = None,
        add_to: Array | None = None,
    ) -> Array:
        """`add_to + norm(x) @ W.T + bias`, where W is the matrices stacked. May reuse `add_to`."""

    def gated_mlp(self, x: Array, norm: Norm, gate: Matrix, up: Matrix, down: Matrix) -> Array:
        """`x + down(silu(gate(h)) * up(h))` with `h = norm(x)`. May reuse `x`."""

    def new_page(self, spec: AttentionSpec) -> Page:
        """An empty page. It is freed when its last reference goes."""

    def attend(self, qkv: Array, spec: AttentionSpec, rotation: Array, runs: list[Run]) -> Array:
        """Rotate q and k, write k and v to the pages, and attend. May overwrite `qkv`.

        qkv is `[tokens, (heads + 2 * kv_heads) * head_dim]`, with the runs' rows in order.
        rotation is `[tokens, head_dim]`: head_dim / 2 cosines, then as many sines. Value i of a
        head pairs with value i + head_dim / 2. The result is `[tokens, heads * head_dim]`.
        """
