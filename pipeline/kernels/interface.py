"""What a model may ask of a backend: a few coarse, fused calls per layer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .group import Columns, Group

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]
Ids: TypeAlias = NDArray[np.int32]

# These belong to the backend that made them, and only it may look inside.
Array: TypeAlias = Any  # float32 values, wherever the backend computes
Matrix: TypeAlias = Any  # weights, at about their stored size
Memory: TypeAlias = Any  # bytes for weights, wherever the backend computes
Plan: TypeAlias = Any  # where a batch's rows lie in one layer's cache; see Ops.plan
Page: TypeAlias = Any  # the keys and values of PAGE_TOKENS positions of one layer
ExpertSet: TypeAlias = Any  # one layer's experts
ScanState: TypeAlias = Any  # what one layer remembers of one sequence
Chosen: TypeAlias = Any  # int32 `[tokens, 1 + most]`: a count, then so many positions, ascending
Graphs: TypeAlias = dict[Any, Any]  # the steps that a backend has recorded for one stage
Rows: TypeAlias = Any  # row numbers: a Sequence[int], or a Step's `keep`

MATRIX_ALIGNMENT = 256  # of a matrix within a Memory
_PIECE_VALUES = 1 << 18  # weights read at a time

PAGE_TOKENS = 64
_VALUE_TYPES = {"f32": "<f4", "f16": "<f2", "q8_0": "i1"}

MAX_EXPERTS = 4096
MAX_USED = 64  # experts for one token, and groups
MAX_STREAMS = 8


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

    `silu`, `gelu` and `gelu_tanh` are that function of g, times u. `clamped` first keeps g under
    `limit` and u within it, and is then `g * sigmoid(1.702 * g) * (u + 1)`. `clamped_silu` keeps
    them so too, and is then `silu`. `relu2` is `max(u, 0) ** 2`, for an MLP that has no gate.
    """

    kind: str = "silu"
    limit: float = 0.0


class Mlp(NamedTuple):
    """A gated MLP: `down(activation(gate(x), up(x)))`."""

    gate: Matrix | None  # None for `relu2`, and for no other
    up: Matrix
    down: Matrix
    activation: Activation = Activation()

    @property
    def first_matrices(self) -> tuple[Matrix, ...]:
        """Those that read its input."""
        if (self.gate is None) != (self.activation.kind == "relu2"):
            raise ValueError("an MLP has a gate unless its activation is relu2")
        return (self.up,) if self.gate is None else (self.gate, self.up)


PLAIN_ACTIVATIONS = "gelu", "gelu_tanh", "quick_gelu", "silu", "relu"


class PlainMlp(NamedTuple):
    """An MLP with no gate: `down(activation(up(x) + up_bias)) + down_bias`."""

    up: Matrix
    up_bias: Array | None
    down: Matrix
    down_bias: Array | None
    activation: str  # one of PLAIN_ACTIVATIONS


# What `Ops.combine` makes of a and b, with its `scale`:
#     sum         (a + b) * scale, or a * scale without b
#     product     a * b * scale
#     soft_cap    scale * tanh(a / scale), without b
#     silu        silu(a) * scale, without b
#     sigmoid     sigmoid(a) * b * scale, or without b
#     root        sign(a) * sqrt(max(abs(a), 1e-6)) * scale, without b
#     Activation  activation(a, b) * scale, with the bits of a gated MLP. For relu2, a is u
Rule: TypeAlias = Literal["sum", "product", "soft_cap", "silu", "sigmoid", "root"] | Activation
RULES = "sum", "product", "soft_cap", "silu", "sigmoid", "root"
ACTIVATIONS = "silu", "gelu_tanh", "clamped", "clamped_silu", "gelu", "relu2"


def check_rule(a: Array, b: Array | None, rule: Rule, scale: float) -> None:
    name = rule.kind if isinstance(rule, Activation) else rule
    if name not in (ACTIVATIONS if isinstance(rule, Activation) else RULES):
        raise ValueError(f"unknown rule {name!r}")
    takes_one = rule in ("soft_cap", "silu", "root") or name == "relu2"
    if rule not in ("sum", "sigmoid") and (b is None) != takes_one:
        raise ValueError(f"{name} takes {'two arrays' if b is None else 'one array'}")
    if b is not None and tuple(a.shape) != tuple(b.shape):
        raise ValueError("an array has the wrong size")
    if name == "soft_cap" and not scale > 0:
        raise ValueError("a soft cap must be positive")


def check_columns(x: Array, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= x.shape[1]:
        raise ValueError("the columns are out of range")


def check_heads(x: Array, size: int, start: int = 0, rotation: Array | None = None) -> None:
    if size < 1 or x.shape[1] % size:
        raise ValueError("the heads do not fill a row")
    turning = 0 if rotation is None else rotation.shape[1]
    if turning % 2 or not 0 <= start <= size - turning:
        raise ValueError("the rotation does not fit a head")


class StreamMixing(NamedTuple):
    """How hyper-connections turn a token's logits z into weights, after `z * scale + bias`.

    The first `streams` become `sigmoid + eps`. If there are more, the next `streams` become
    `2 * sigmoid`, and the rest are a square whose rows become `softmax + eps`. Its columns and rows
    are then divided in turn by their sums plus eps: the columns first, last, and `rounds` times.
    """

    streams: int
    scale: Array  # both are [streams] or [streams * (streams + 2)]
    bias: Array
    rounds: int
    eps: float


def check_mixing(logits: Array, mixing: StreamMixing) -> None:
    n = mixing.streams
    if not (0 < n <= MAX_STREAMS and logits.shape[1] in (n, n * (n + 2)) and mixing.rounds > 0):
        raise ValueError("this mixing of streams is not supported")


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
    v_norm: Norm | None = None  # per head, before a value is cached
    soft_cap: float = 0.0  # if not 0, a score s becomes soft_cap * tanh(s / soft_cap)
    # Only queries are given, and nothing is written: the plan is that of an earlier layer of the
    # same step, whose keys and values have this shape and window.
    reads_only: bool = False
    query_scales: bool = False  # the rotation has one more column, which multiplies each query
    sparse: bool = False  # pages are laid out for reading a few positions of each
    # If not 1, the pool holds one entry for each so many positions, and only `store` writes it.
    # Pages and dumps then count entries, but runs still count positions.
    rate: int = 1

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def cached_heads(self) -> int:
        """The keys' heads and then the values'."""
        return self.kv_heads * (1 if self.latent else 2)

    @property
    def position_bytes(self) -> int:
        return self.record.itemsize

    def pages_for(self, positions: int) -> int:
        return -(-positions // (self.rate * PAGE_TOKENS))

    def first_page(self, position: int) -> int:
        """The first page that a query at `position` sees."""
        return max(position + 1 - self.window, 0) // PAGE_TOKENS if self.window else 0

    @property
    def record(self) -> np.dtype[np.void]:
        """One position of a dumped page. q8_0 has a scale for each 32 values of a head."""
        blocks = -(-self.head_dim // 32) if self.cache_type == "q8_0" else 0
        values = ("values", _VALUE_TYPES[self.cache_type], (self.cached_heads, self.head_dim))
        return np.dtype([values, ("scales", "<f4", (self.cached_heads, blocks))])

    def new_records(self, tokens: int) -> NDArray[np.void]:
        if not 0 < tokens <= PAGE_TOKENS:
            raise ValueError(f"a page holds 1 to {PAGE_TOKENS} positions, not {tokens}")
        return np.zeros(tokens, self.record)

    def read_records(self, data: bytes) -> NDArray[np.void]:
        tokens, rest = divmod(len(data), self.position_bytes)
        if rest or not 0 < tokens <= PAGE_TOKENS:
            raise ValueError(
                f"a page is 1 to {PAGE_TOKENS} positions of {self.position_bytes} bytes, "
                f"but this one has {len(data)} bytes"
            )
        return np.frombuffer(data, self.record)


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


class Entries(NamedTuple):
    """A pool like a layer's own, with one entry for each `rate` positions and no window."""

    plan: Plan
    rate: int


class Choice(NamedTuple):
    """How many entries of an indexer's pool a token takes."""

    entries: int
    # The result lists the positions that they stand for, and then those after the last whole entry.
    as_positions: bool = False

    def most(self, rate: int) -> int:
        return (self.entries + 1) * rate - 1 if self.as_positions else self.entries


class Pooling(NamedTuple):
    """How each `rate` positions become one entry: by their mean, or with a bias, by a softmax.

    With a bias, a row is values and then as many scores, to which the bias of its place among the
    `rate` is added. Each column has its own softmax. If it `overlaps`, values and scores each have
    two halves: the second counts for the position's own entry, and the first for the next entry.
    """

    rate: int
    bias: Array | None = None  # [rate, scores]
    overlaps: bool = False

    def width(self, row: int) -> int:
        return row // (1 if self.bias is None else 4 if self.overlaps else 2)

    def spec(self, row: int) -> AttentionSpec:
        """Of the pool that keeps the rows until their entries are made."""
        window = self.rate * (1 + self.overlaps)
        return AttentionSpec(1, 1, row, 1.0, window, "f32", latent=row, sparse=True)


def check_sparse(spec: AttentionSpec, chosen: Chosen | None, entries: Entries | None) -> None:
    if spec.rate != 1:
        raise ValueError("a pool of entries has no attention of its own")
    if (chosen is not None or entries) and not spec.sparse:
        raise ValueError("only a sparse layer attends to chosen positions or to entries")
    if chosen is not None and not entries and spec.window:
        raise ValueError("positions cannot be chosen within a window")


def check_keys(spec: AttentionSpec, to_choose: bool = False) -> None:
    if spec.latent != spec.head_dim or spec.kv_heads != 1:
        raise ValueError("this pool holds more than one key for a position")
    if to_choose and (spec.sparse or spec.window):
        raise ValueError("an indexer's pool is not sparse, and has no window")


class Routing(NamedTuple):
    """A router's rule: a token takes the `used` experts of most merit, score plus `choice_bias`."""

    experts: int
    used: int
    sigmoid: bool = False  # a score is its logit's sigmoid, and otherwise its softmax
    normalise: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this, to give the weights
    groups: int = 1  # of consecutive experts. A group's merit is the sum of its two best
    groups_used: int = 1
    choice_bias: Array | None = None
    expert_scales: Array | None = None  # [experts]: last of all, multiplies each chosen weight
    root_softplus: bool = False  # a score is the square root of its logit's softplus instead


class Routes(NamedTuple):
    """Each token's experts, ascending, and their weights: the backend's `[tokens, used]` arrays."""

    ids: Any
    weights: Array


class ExpertBiases(NamedTuple):
    """The biases of a layer's experts. Each is `[experts, rows]`."""

    gate: Array | None = None
    up: Array | None = None
    down: Array | None = None


class Mixture(Protocol):
    """One call of `run_experts` in steps, for experts that are not all in memory at once."""

    def add(self, experts: ExpertSet) -> None:
        """Run those of these that are chosen. Their memory may then be filled anew."""

    def finish(self, add_to: Array) -> Array:
        """Once each chosen expert was added. The order in which they were changes no bit."""


ScanRule: TypeAlias = Literal["delta", "kda", "mamba", "conv", "silu_conv"]


class ScanSpec(NamedTuple):
    """All that lies between a recurrent layer's two products.

    Queries, keys and values pass through a causal convolution and silu. Each head has a memory M
    of `[key_dim, value_dim]`. A token fades it by `exp(rate * step)`, where `step` is
    `softplus(dt + step_bias)`, adds the outer product of its key k and a vector u, and reads
    `y = q @ M`. Then, by rule:

                delta                               mamba
        a row   q, k, v, gate, beta, dt             gate, v, k, q, dt
        q, k    at unit length; q / sqrt(key_dim)   as they are
        u       sigmoid(beta) * (v - k @ M)         step * v
        result  norm(y) * silu(gate), by head       norm((y + skip * v) * silu(gate)), by key head

    The rule `kda` is `delta` with a key head for each head, and a dt, a step_bias and so a fade for
    each row of M.

    The rule `conv` has no memory and no silu. A row is b, c, x, and the result is
    `c * convolution(b * x)`. It has one head and one key head, a `key_dim` of 0, its channels as
    `value_dim`, and None for all after `conv_bias`. So has `silu_conv`, which is
    `silu(convolution(row))`.
    """

    rule: ScanRule
    heads: int
    key_heads: int  # each has one query and one key, for `heads / key_heads` heads
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    tiled: bool  # head h uses key head `h % key_heads`; if not, neighbours share one
    conv: Array  # [taps, channels], with the last tap on the token itself
    conv_bias: Array | None  # [channels]
    step_bias: Array | None  # [heads]
    rate: Array | None  # [heads], negative
    skip: Array | None  # [heads], for mamba alone
    norm: Norm | None  # of value_dim for delta. Of heads * value_dim for mamba, or None
    sigmoid_gate: bool = False  # in place of silu(gate), for delta and kda
    # For kda, if not 0: the fade is exp(least_log * sigmoid(-rate * (dt + step_bias))) instead.
    least_log: float = 0.0

    @property
    def steps(self) -> int:
        """The values of dt."""
        return self.heads * (self.key_dim if self.rule == "kda" else 1)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def row_width(self) -> int:
        if not self.key_dim:
            return self.channels * (3 if self.rule == "conv" else 1)
        return self.channels + self.heads * (self.value_dim + (self.rule != "mamba")) + self.steps

    @property
    def state_shape(self) -> tuple[int, ...]:
        """All that the layout of a dumped state depends on."""
        return self.heads, self.key_dim, self.value_dim, self.taps - 1, self.channels

    @property
    def state_bytes(self) -> int:
        return 4 * (self.heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels)


class ScanRun(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    state: ScanState
    tokens: int


class ScanPool(Protocol):
    """One layer's states, for all sequences. A state returns to it when its last reference goes."""

    @property
    def spec(self) -> ScanSpec: ...

    def new(self) -> ScanState:
        """The state before a sequence's first token."""

    def copy(self, state: ScanState) -> ScanState: ...

    def dump(self, state: ScanState) -> bytes:
        """As `pack_state` lays it out, whatever the backend."""

    def load(self, data: bytes) -> ScanState: ...


def pack_state(memory: Floats, history: Floats) -> bytes:
    """Little-endian float32: the memories, `[heads, key_dim, value_dim]`, and then the
    convolution's last inputs, `[taps - 1, channels]` with the oldest first."""
    return b"".join(np.asarray(part, "<f4").tobytes() for part in (memory, history))


def unpack_state(spec: ScanSpec, data: bytes) -> tuple[Floats, Floats]:
    if len(data) != spec.state_bytes:
        raise ValueError(f"this layer's state has {spec.state_bytes} bytes, not {len(data)}")
    shape = spec.heads, spec.key_dim, spec.value_dim
    memory, history = np.split(np.frombuffer(data, "<f4"), [int(np.prod(shape))])
    return memory.reshape(shape), history.reshape(spec.taps - 1, spec.channels)


def check_runs(runs: list[ScanRun], tokens: int) -> None:
    if (covered := sum(run.tokens for run in runs)) != tokens:
        raise ValueError(f"the runs cover {covered} tokens, but the batch has {tokens}")
    if len({id(run.state) for run in runs if run.tokens > 0}) != len(runs):
        raise ValueError("each run needs a state of its own, and at least one token")


Runs: TypeAlias = list[Run] | list[ScanRun]  # one layer's


class HostStep(NamedTuple):
    """All that differs from one batch to the next."""

    x: Floats
    rotations: list[Floats]
    runs: list[Runs]  # by layer. Every layer's runs have the same starts and lengths
    keep: list[int] | None  # the rows that leave the model's last layer, if not all
    inputs: Sequence[Floats] = ()  # further `[tokens, width]` arrays, of the same widths each step


class Step(NamedTuple):
    """A HostStep, where the backend computes."""

    x: Array
    rotations: list[Array]
    plans: list[Plan]  # by layer
    keep: Rows | None
    inputs: Sequence[Array] = ()


class Part(NamedTuple):
    """This member's columns of an array that its group is to gather."""

    own: Array
    edges: tuple[int, ...]  # member i has the columns from edges[i] to edges[i + 1]
    repeats: int = 1  # a row is so many runs of all the members' columns
    is_rounded: bool = False  # only a product reads it, which first rounds it to 8 bits
    add_to: Array | None = None  # the result is then this plus the whole, and may reuse it


class Gathering(NamedTuple):
    """A gather that has begun."""

    exact: list[Columns]
    coded: list[Columns]  # under the group's lossy datatype
    results: list[NDArray[Any]]


class Ops(Protocol):
    """A backend. Activations are `[tokens, width]`. One thread at a time may use an instance.

    The bodies here serve a backend that runs each op when it is called, with ids on the host.
    """

    backend: str  # `native`, `gpu` or `torch`
    isa: str  # the instruction set or device that does the work
    fill_rows: int  # the fewest rows that `fill` takes at a time
    chunk_tokens: int  # the most prompt tokens that a batch should hold: more would not run faster

    # Arrays, matrices and their products.

    def prepare(self, *stacks: Sequence[Matrix | StoredMatrix]) -> None:
        """Get ready, while the model loads, for products with each of these stacks of matrices.

        A gate and its up projection are one stack.
        """
        return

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

    def gated(self, x: Array, mlp: Mlp, norm: Norm | None) -> Array:
        """The first half of `gated_mlp`, which `down` would take. That may have any shape here."""

    def normed(self, x: Array, norm: Norm) -> Array:
        """`norm(x)`, in a new array."""

    def add_normed(self, x: Array, y: Array, norm: Norm) -> Array:
        """`x + norm(y)`. May reuse `x`."""

    def norm_columns(self, x: Array, start: int, norm: Norm) -> Array:
        """x, with as many columns as the norm has weights normed from `start` on. May reuse `x`."""

    def columns(self, x: Array, start: int, stop: int) -> Array:
        """`x[:, start:stop]`, in a new array."""

    def join(self, *parts: Array) -> Array:
        """Side by side, in a new array."""

    def combine(self, a: Array, b: Array | None, rule: Rule, scale: float = 1.0) -> Array:
        """Value by value, in a new array."""

    def normed_parts(self, x: Array, size: int, norm: Norm, bias: Array | None = None) -> Array:
        """Each `size` columns normed apart, in a new array. The weight is that wide, or as wide as
        x. With a bias like it, this is a layer norm: each part first loses its mean."""

    def rotated(
        self,
        x: Array,
        size: int,
        start: int,
        rotation: Array,
        backwards: bool = False,
        paired: bool = False,
    ) -> Array:
        """Each head of `size` columns turned as by `attend`, from `start` on, in a new array.

        If `paired`, value 2i turns with value 2i + 1 instead.
        """

    def linear_by_head(self, x: Array, matrix: Matrix, heads: int) -> Array:
        """Each head of x times its own share of the matrix's rows."""

    # A residual state of several streams, side by side in a row.

    def stream_weights(self, logits: Array, mixing: StreamMixing) -> Array: ...

    def mix_streams(
        self,
        x: Array,
        streams: tuple[int, int],
        weights: Array | None,
        start: int = 0,
        add_to: Array | None = None,
    ) -> Array:
        """From m streams to n, for `streams` of (m, n). Stream j of the result is the sum over i of
        `weights[:, start + i * n + j]`, or of 1, times stream i. May reuse `add_to`, never `x`."""

    # Attention over a paged cache.

    def page_pool(self, spec: AttentionSpec) -> PagePool: ...

    def attend(
        self,
        qkv: Array,
        spec: AttentionSpec,
        rotation: Array | None,
        plan: Plan,
        chosen: Chosen | None = None,
        entries: Entries | None = None,
        ahead: Array | None = None,
    ) -> Array:
        """Rotate q and k, write k and v to the pages, and attend. May overwrite `qkv`.

        qkv is `[tokens, (heads + cached_heads) * head_dim]`, gates aside, with the runs' rows in
        order. rotation is `[tokens, 2 * pairs]`: cosines, then sines. Value i of a head pairs with
        value i + pairs, and later ones do not turn. The result is `[tokens, heads * value_dim]`.

        A token of a sparse layer sees only its `chosen` positions. With `entries`, it sees its
        window and then the entries that are whole by its position: those chosen, or else all.

        In any other layer, `ahead` is `[tokens, 1]`: how many later rows of its run each token also
        sees. No token sees further than the next one does. A window still counts from the token.
        """

    def store(self, keys: Array, spec: AttentionSpec, plan: Plan) -> None:
        """Write them as they are to a pool that holds one key and no value. With a rate, only the
        last row of each entry is written."""

    def compress(self, rows: Array, pooling: Pooling, plan: Plan) -> Array:
        """Store the rows in a pool of `pooling.spec`. In the result, the last row of each entry is
        that entry, and the others are zeros."""

    def choose_positions(
        self, q: Array, weights: Array | None, spec: AttentionSpec, plan: Plan, choice: Choice
    ) -> Chosen:
        """Each token's best among the keys that `store` has written for positions up to its own.

        A key's merit is the sum over heads of `weights[:, head] * relu(q_head . key)`, with weights
        of 1 if there are none. The earlier key wins a tie, and a NaN wins over all.
        """

    def attend_latent(
        self,
        q: Array,
        kv: Array,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Array | None,
        plan: Plan,
        chosen: Chosen | None = None,
    ) -> Array:
        """`attend` with one latent key a token, `kv`, between two products by head.

        Each head has its own rows of the `absorbed` matrices, `[heads * latent, plain]` and
        `[heads * out, latent]`. A head of q is `plain` values, which the first takes into the
        latent space, and then those that turn. The result is `[tokens, heads * out]`.
        """

    # Encoders.

    def attend_both_ways(
        self, qkv: Array, spec: AttentionSpec, rotation: Array | None, lengths: Sequence[int]
    ) -> Array:
        """As `attend` with no cache, for a spec from `encoder_attention`. The rows are sequences of
        these lengths, end to end, and a token sees all of its own."""

    def plain_mlp(self, x: Array, mlp: PlainMlp, add_to: Array | None = None) -> Array:
        """`add_to + mlp(x)`. May reuse `add_to`, which may be `x`."""

    def clamped(self, x: Array, low: float, high: float) -> Array:
        """In a new array."""

    # Mixtures of experts.

    def prepare_experts(self, like: Matrix | StoredMatrix) -> None:
        """As `prepare`, for routing and for experts of this matrix's type."""
        return

    def route(self, logits: Array, routing: Routing, counts: Array | None = None) -> Routes:
        """A NaN among a token's logits makes its weights NaN.

        `counts`, like the logits, says how often a table names each expert for each token. They are
        then the merits, and multiply the scores.
        """

    def download_ids(self, routes: Routes) -> Ids:
        """For stores that read experts from disk or send them work. It makes a GPU wait."""
        return np.asarray(routes.ids)

    def upload_routes(self, ids: Ids, weights: Floats) -> Routes:
        return Routes(ids, self.upload(weights))

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> ExpertSet:
        """By id, with None for those not held. The rest are alike in shape, types and
        activation, and lie in one Memory."""

    def run_experts(
        self, x: Array, experts: ExpertSet, routes: Routes, add_to: Array, only: range | None = None
    ) -> Array:
        """`add_to` plus each token's weighted sum of its experts' outputs. May reuse `add_to`.

        Experts whose ids are not in `only` are left out. The sum follows the binary tree over
        ids. So those of a subtree can be summed elsewhere, and the result does not change by a bit.
        """
        mixture = self.mixture(x, routes, only)
        mixture.add(experts)
        return mixture.finish(add_to)

    def mixture(self, x: Array, routes: Routes, only: range | None = None) -> Mixture:
        """Until it is finished or dropped, no other experts may run on these ops."""

    def gated_experts(self, x: Array, experts: ExpertSet, routes: Routes) -> Array:
        """As `gated`, with a row for each token's each expert. All must be held."""

    def sum_experts(self, hidden: Array, experts: ExpertSet, routes: Routes) -> Array:
        """The second half: what `run_experts` would add, for the rows that `down` has."""

    # Recurrent layers.

    def scan_pool(self, spec: ScanSpec) -> ScanPool: ...

    def scan(self, rows: Array, spec: ScanSpec, plan: Plan) -> Array:
        """Advance each run's state in place by its rows, which are left as they are.

        rows is `[tokens, row_width]`, with the runs' rows in order. The result is
        `[tokens, heads * value_dim]`.
        """

    # A tensor-parallel group. Other ops may run between the two halves of a gather.

    def begin_gather(self, group: Group, parts: Sequence[Part]) -> Gathering:
        """Send one or two parts, which may be overwritten. Every member must do the same.

        Two that add to one array do so in order.
        """
        gathering = Gathering([], [], [])
        for part in parts:
            own, width = self.download(part.own), part.repeats * part.edges[-1]
            adds = part.add_to is not None
            if adds and gathering.results and part.add_to is parts[0].add_to:
                whole = gathering.results[0]
            else:
                whole = self.download(part.add_to) if adds else np.empty((len(own), width), "f4")
            is_coded = group.codec and not part.is_rounded
            columns = Columns(own, whole, len(own) * part.repeats, part.edges, adds)
            (gathering.coded if is_coded else gathering.exact).append(columns)
            gathering.results.append(whole)
        group.begin(gathering.exact, gathering.coded)
        return gathering

    def finish_gather(self, group: Group, gathering: Gathering) -> list[Array]:
        """The whole of each part. One that is rounded may only go to `linear` or `sum_experts`."""
        group.finish(gathering.exact, gathering.coded)
        return [self.upload(whole) for whole in gathering.results]

    # One batch's pass through a stage's layers.

    def plan(self, runs: Sequence[Runs]) -> list[Plan]:
        """Each layer's runs as `attend` and `scan` take them, made once for a batch."""
        return list(runs)

    def run_step(
        self, compute: Callable[[Step], Array], step: HostStep, graphs: Graphs | None
    ) -> Floats:
        """The result of `compute`, in host memory. No array that its ops return may outlive it,
        apart from those that `select` makes of rows named by the host.

        With `graphs`, the caller promises that `compute` makes the same calls for any step of the
        same shapes, and that none of them touches the host. The backend may then replay them.
        """
        rotations = [self.upload(rotation) for rotation in step.rotations]
        inputs = [self.upload(values) for values in step.inputs]
        ready = Step(self.upload(step.x), rotations, self.plan(step.runs), step.keep, inputs)
        return self.download(compute(ready))
