"""The recurrent mixers' scans: the gated delta net's, and Mamba-2's."""

from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from .base import Array, Floats, Norm, Plan

ScanState: TypeAlias = Any  # what one layer remembers of one sequence; the backend's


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
    """

    rule: Literal["delta", "mamba"]
    heads: int
    key_heads: int  # each has one query and one key, for `heads / key_heads` heads
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    tiled: bool  # head h uses key head `h % key_heads`; if not, neighbours share one
    conv: Array  # [taps, channels], with the last tap on the token itself
    conv_bias: Array | None  # [channels]
    step_bias: Array  # [heads]
    rate: Array  # [heads], negative
    skip: Array | None  # [heads], for mamba alone
    norm: Norm  # of value_dim for delta, and of heads * value_dim for mamba

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def row_width(self) -> int:
        return self.channels + self.heads * (self.value_dim + (2 if self.rule == "delta" else 1))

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


class RecurrentOps(Protocol):
    """A backend's ops for recurrent layers."""

    def scan_pool(self, spec: ScanSpec) -> ScanPool: ...

    def scan(self, rows: Array, spec: ScanSpec, plan: Plan) -> Array:
        """Advance each run's state in place by its rows, which are left as they are.

        rows is `[tokens, row_width]`, with the runs' rows in order. The result is
        `[tokens, heads * value_dim]`.
        """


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
