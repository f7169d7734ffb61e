from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .interface import AttentionSpec, Bytes, Floats, Norm, Run
from .interface.base import Activation
from .interface.experts import ExpertBiases, Routing
from .interface.recurrent import ScanRun, ScanSpec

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
def take_row(context: object, matrix: object, row: int, out: Floats, /) -> None: ...
def linear(
    context: object,
    x: Floats,
    matrices: list[object],
    norm: Norm | None,
    bias: Floats | None,
    out: Floats,
    accumulate: bool,
    scale: float,
    /,
) -> None: ...
def normed(
    context: object, x: Floats, width: int, norm: Norm, out: Floats, accumulate: bool, /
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
    /,
) -> None: ...
def expert_set(
    experts: tuple[_Mlp | None, ...], biases: ExpertBiases, activation: Activation, /
) -> object: ...
def route(
    context: object, logits: Floats, routing: Routing, ids: _Ids, weights: Floats, /
) -> None: ...
def run_experts(
    context: object, x: Floats, experts: object, choices: _Choices, add_to: Floats, /
) -> None: ...
def begin_mixture(context: object, x: Floats, like: object, choices: _Choices, /) -> None: ...
def add_to_mixture(context: object, experts: object, /) -> None: ...
def finish_mixture(context: object, add_to: Floats, /) -> None: ...
def reader(context: object, chunk: int, threads: int, /) -> object: ...
def stop_reader(reader: object, /) -> None: ...
def totals_read(reader: object, /) -> tuple[int, float, float]: ...
def start_fill(
    reader: object, places: tuple[tuple[object, ...], ...], prefetch: bool, /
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
    out_heads: int,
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
    out: Floats,
    /,
) -> None: ...
def scan_state_size(spec: ScanSpec, /) -> int: ...
def scan(
    context: object, rows: Floats, spec: ScanSpec, runs: list[ScanRun], out: Floats, /
) -> None: ...
