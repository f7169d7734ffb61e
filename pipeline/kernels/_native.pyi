from collections.abc import Callable

from .interface import AttentionSpec, Bytes, Floats, Norm, Run

def isas() -> list[str]: ...
def context(isa: str, threads: int, /) -> object: ...
def matrix(
    type: str, rows: int, columns: int, grid: bytes, allocate: Callable[[int], memoryview], /
) -> object: ...
def load_rows(matrix: object, first: int, count: int, stored: Bytes, /) -> None: ...
def take_row(context: object, matrix: object, row: int, out: Floats, /) -> None: ...
def linear(
    context: object,
    x: Floats,
    matrices: list[object],
    norm: Norm | None,
    bias: Floats | None,
    out: Floats,
    accumulate: bool,
    /,
) -> None: ...
def gated_mlp(
    context: object, x: Floats, norm: Norm, gate: object, up: object, down: object, /
) -> None: ...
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
