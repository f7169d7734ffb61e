"""Arrays, matrices and their products."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

# These belong to the backend that made them, and only it may look inside.
Array: TypeAlias = Any  # float32 values, wherever the backend computes
Matrix: TypeAlias = Any  # weights, at about their stored size
Memory: TypeAlias = Any  # bytes for weights, wherever the backend computes
Plan: TypeAlias = Any  # where a batch's rows lie in one layer's cache; see StepOps.plan
Rows: TypeAlias = Any  # row numbers: a Sequence[int], or a Step's `keep`

MATRIX_ALIGNMENT = 256  # of a matrix within a Memory
_PIECE_VALUES = 1 << 18  # weights read at a time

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

    def pieces(self, unit: int) -> Iterator[tuple[int, Bytes]]:
        """All its rows, a few at a time, with the number of the first: a multiple of `unit`."""
        step = max(_PIECE_VALUES // self.columns // unit, 1) * unit
        for first in range(0, self.rows, step):
            yield first, self.read(first, min(first + step, self.rows))


class Norm(NamedTuple):
    """RMS norm over the last axis."""

    weight: Array
    eps: float


class Activation(NamedTuple):
    """How a gated MLP joins its gate `g` and its up projection `u`.

    `silu` and `gelu_tanh` are that function of g, times u. `clamped` first keeps g under `limit`
    and u within it, and is then `g * sigmoid(1.702 * g) * (u + 1)`.
    """

    kind: str = "silu"
    limit: float = 0.0


class Mlp(NamedTuple):
    """A gated MLP: `down(activation(gate(x), up(x)))`."""

    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation = Activation()


class BaseOps(Protocol):
    """A backend's ops on arrays and weights."""

    @property
    def backend(self) -> str:
        """`native`, `gpu` or `torch`."""

    @property
    def isa(self) -> str:
        """The instruction set or device that does the work."""

    @property
    def fill_rows(self) -> int:
        """The fewest rows that `fill` takes at a time."""

    @property
    def chunk_tokens(self) -> int:
        """The most prompt tokens that a batch should hold: more would not run faster."""

    def prepare(self, *stacks: Sequence[Matrix | StoredMatrix]) -> None:
        """Get ready, while the model loads, for products with each of these stacks of matrices.

        A gate and its up projection are one stack.
        """

    def upload(self, values: Floats) -> Array:
        """A private copy of `values`."""

    def download(self, values: Array) -> Floats:
        """`values` in host memory; possibly a view."""

    def select(self, x: Array, rows: Rows) -> Array:
        """A copy of the given rows."""

    def matrix(self, stored: StoredMatrix) -> Matrix:
        """Load a weight piece by piece, so that no second copy of it is ever held."""

    def matrix_bytes(self, stored: StoredMatrix) -> int:
        """What `matrix_in` needs: a multiple of MATRIX_ALIGNMENT."""

    def memory(self, size: int, now: bool = False) -> Memory:
        """Freed once it and the matrices in it are dropped. Unless `now`, pages may come on use."""

    def matrix_in(self, stored: StoredMatrix, memory: Memory, offset: int) -> Matrix:
        """A view that has no values until all its rows are filled. Views may overlap."""

    def fill(self, matrix: Matrix, first: int, rows: Bytes) -> None:
        """Put stored rows in a view, from a multiple of `fill_rows` to another or to its end.

        Any threads may do this at once, also while ops run on other matrices.
        """

    def take_rows(self, matrix: Matrix, rows: Sequence[int]) -> Floats:
        """Rows of a weight, dequantised, in host memory: the embedding lookup."""

    def linear(
        self,
        x: Array,
        matrices: tuple[Matrix, ...],
        norm: Norm | None = None,
        bias: Array | None = None,
        add_to: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        """`add_to + scale * (norm(x) @ W.T + bias)`, with W the stack. May reuse `add_to`."""

    def gated_mlp(
        self, x: Array, mlp: Mlp, norm: Norm | None, add_to: Array | None, scale: float = 1.0
    ) -> Array:
        """`add_to + scale * mlp(norm(x))`. May reuse `add_to`, which may be `x`."""

    def normed(self, x: Array, norm: Norm) -> Array:
        """`norm(x)`, in a new array."""

    def add_normed(self, x: Array, y: Array, norm: Norm) -> Array:
        """`x + norm(y)`. May reuse `x`."""
