from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .group import Columns
from .interface import (
    Activation,
    AttentionSpec,
    Bytes,
    Choice,
    ExpertBiases,
    Floats,
    Norm,
    Pooling,
    Routing,
    Run,
    Runs,
    ScanRun,
    ScanSpec,
    StreamMixing,
)

_Mlp: TypeAlias = tuple[object, object, object]  # the gate, up and down matrices
_Ids: TypeAlias = NDArray[np.int32]
_Choices: TypeAlias = tuple[int, _Ids, Floats, int, int]  # used, ids, weights, and a span of ids

def isas() -> list[str]: ...
def context(isa: str, threads: int, /) -> object: ...
def matrix(
    type: str, rows: int, columns: int, grid: bytes, allocate: Callable[[int], memoryview], /
) -> object: ...
def size_of_matrix(type: str, rows: int, columns: int, /) -> int: ...
def load_rows(
    context: object, matrix: object, first: int, count: int, stored: Bytes, /
) -> None: ...
def gpu_form(type: str, /) -> tuple[int, int, int, int, int, int, int, float, bytes]: ...
def gpu_panels(context: object, type: str, rows: int, columns: int, stored: Bytes, /) -> bytes: ...
def take_row(context: object, matrix: object, row: int, out: Floats, /) -> None: ...
def linear(
    context: object,
    x: Floats,
    is_packed: bool,
    matrices: list[object],
    norm: Norm | None,
    bias: Floats | None,
    out: Floats,
    accumulate: bool,
    scale: float,
    /,
) -> None: ...
def normed(
    context: object,
    x: Floats,
    stride: int,
    start: int,
    width: int,
    norm: Norm,
    out: Floats,
    accumulate: bool,
    /,
) -> None: ...
def norm_parts(
    context: object,
    x: Floats,
    parts: int,
    size: int,
    norm: Norm,
    bias: Floats | None,
    is_wide: bool,
    out: Floats,
    /,
) -> None: ...
def rotate(
    context: object,
    x: Floats,
    parts: int,
    size: int,
    start: int,
    rotation: Floats,
    rotary: int,
    backwards: bool,
    paired: bool,
    out: Floats,
    /,
) -> None: ...
def stream_weights(
    context: object, logits: Floats, width: int, mixing: StreamMixing, out: Floats, /
) -> None: ...
def mix_streams(
    context: object,
    x: Floats,
    streams: tuple[int, int],
    size: int,
    weights: Floats | None,
    stride: int,
    start: int,
    out: Floats,
    accumulate: bool,
    /,
) -> None: ...
def copy_columns(
    context: object,
    x: Floats,
    stride: int,
    start: int,
    width: int,
    out: Floats,
    out_stride: int,
    out_start: int,
    /,
) -> None: ...
def combine(
    context: object,
    a: Floats,
    b: Floats | None,
    count: int,
    rule: int,
    activation: Activation,
    scale: float,
    out: Floats,
    /,
) -> None: ...
def gated_mlp(
    context: object,
    x: Floats,
    norm: Norm | None,
    mlp: _Mlp,
    activation: Activation,
    out: Floats,
    accumulate: bool,
    scale: float,
    stops_half_way: bool,
    /,
) -> None: ...
def pack(context: object, x: Floats, columns: int, out: Floats, /) -> None: ...
def expert_set(
    experts: tuple[_Mlp | None, ...], biases: ExpertBiases, activation: Activation, /
) -> object: ...
def route(
    context: object,
    logits: Floats,
    routing: Routing,
    counts: Floats | None,
    ids: _Ids,
    weights: Floats,
    /,
) -> None: ...
def run_experts(
    context: object,
    x: Floats,
    is_packed: bool,
    tokens: int,
    experts: object,
    choices: _Choices,
    out: Floats,
    halves: int,
    /,
) -> None: ...
def begin_mixture(context: object, x: Floats, like: object, choices: _Choices, /) -> None: ...
def add_to_mixture(context: object, experts: object, /) -> None: ...
def finish_mixture(context: object, add_to: Floats, /) -> None: ...
def reader(chunk: int, threads: int, /) -> object: ...
def stop_reader(reader: object, /) -> None: ...
def serve_reader(reader: object, thread: int, /) -> int: ...
def end_piece(reader: object, thread: int, succeeded: bool, /) -> None: ...
def start_pieces(reader: object, ticket: int, count: int, prefetch: bool, /) -> object: ...
def totals_read(reader: object, /) -> tuple[int, float, float]: ...
def start_fill(
    reader: object, context: object, places: tuple[tuple[object, ...], ...], prefetch: bool, /
) -> object: ...
def fill_outcome(fill: object, /) -> int: ...
def hurry_fill(fill: object, /) -> None: ...
def drop_fill(fill: object, /) -> None: ...
def await_fill(fill: object, /) -> None: ...
def read_memory(context: object, data: memoryview, /) -> None: ...
def linear_by_head(
    context: object,
    x: Floats,
    matrix: object,
    heads: int,
    carried: int,
    last: Floats | None,
    out: Floats,
    /,
) -> None: ...
def page_bytes(spec: AttentionSpec, /) -> int: ...
def attend(
    context: object,
    qkv: Floats,
    spec: AttentionSpec,
    rotation: Floats | None,
    rotary: int,
    runs: list[Run],
    chosen: Floats | None,
    most: int,
    entries: list[Run] | None,
    rate: int,
    out: Floats,
    ahead: Floats | None = None,
    /,
) -> None: ...
def store(
    context: object,
    keys: Floats,
    spec: AttentionSpec,
    runs: list[Run],
    pooling: Pooling = ...,
    out: Floats = ...,
    /,
) -> None: ...
def choose(
    context: object,
    q: Floats,
    weights: Floats | None,
    spec: AttentionSpec,
    runs: list[Run],
    choice: Choice,
    out: Floats,
    /,
) -> None: ...
def scan_state_size(spec: ScanSpec, /) -> int: ...
def scan(
    context: object, rows: Floats, spec: ScanSpec, runs: list[ScanRun], out: Floats, /
) -> None: ...
def expert_peer() -> object: ...
def use_group(peer: object, group: object, /) -> None: ...
def peer_state(peer: object, /) -> tuple[int, int, bool]: ...
def shared_experts(
    context: object,
    x: Floats,
    experts: object,
    choices: tuple[int, object, Floats, int, int],
    layer: int,
    peers: tuple[tuple[object, int, int], ...],
    add_to: Floats,
    /,
) -> None: ...
def answer_job(
    context: object, experts: object, used: int, job: bytearray, room: Floats, /
) -> int: ...
def attend_both_ways(
    context: object,
    qkv: Floats,
    shape: tuple[int, int, int, float],
    norms: tuple[Norm | None, ...],
    rotation: Floats | None,
    rotary: int,
    lengths: object,
    out: Floats,
    /,
) -> None: ...
def plain_mlp(
    context: object,
    x: Floats,
    up: tuple[object, Floats | None],
    down: tuple[object, Floats | None],
    activation: int,
    out: Floats,
    accumulate: bool,
    /,
) -> None: ...
def clamp(
    context: object, x: Floats, width: int, low: float, high: float, out: Floats, /
) -> None: ...
def begin_graph(context: object, plans: list[Runs], /) -> object: ...
def end_graph(context: object, /) -> None: ...
def replay_graph(context: object, graph: object, plans: list[Runs], /) -> None: ...
def group(
    links: list[tuple[int, int, int, bytes, bytes] | None],
    own: int,
    report: Callable[[int, int, float], None],
    /,
) -> object: ...
def send_message(group: object, member: int, message: bytes | memoryview, /) -> None: ...
def flush_messages(group: object, /) -> None: ...
def receive_message(group: object, member: int, limit: int, /) -> bytearray: ...
def has_message(group: object, member: int, seconds: float, /) -> bool: ...
def group_totals(group: object, /) -> tuple[int, int, float]: ...
def gather(
    context: object, group: object, arrays: tuple[Columns, ...], to: int, finishes: bool, /
) -> None: ...
