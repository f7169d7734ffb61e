"""Weight types as the kernels are told of them: the Forms of src/weights.h."""

from functools import cache
from itertools import accumulate

import numpy as np

from pipeline.kernels import _native
from pipeline.kernels.interface import FLOAT_TYPES, WEIGHT_TYPES
from pipeline.kernels.native.base import grid_of

PANEL = 16
BLOCK = 32
_GRID_TYPES = tuple(kind for kind in WEIGHT_TYPES if kind.startswith(("IQ1", "IQ2", "IQ3")))


def has_grid(kind: str) -> bool:
    return kind in _GRID_TYPES


def all_grids() -> bytes:
    return b"".join(map(grid_of, _GRID_TYPES))


@cache
def panel_bytes(kind: str, columns: int) -> int:
    _native.size_of_matrix(kind, PANEL, columns)  # which refuses a shape that the type cannot have
    block_bytes, header_bytes, chunk_blocks = _native.gpu_form(kind)[4:7]
    blocks = -(-columns // BLOCK)
    return blocks * block_bytes + blocks // chunk_blocks * header_bytes


def form_macros(kinds: tuple[str, ...]) -> dict[str, object]:
    forms = {f"FORM_{n}": _form(kinds[min(n, len(kinds) - 1)]) for n in range(4)}
    return {"FORM_COUNT": len(kinds), **forms}


def _form(kind: str) -> str:
    scaling, *sizes, unit, table = _native.gpu_form(kind)
    grid_first = 0
    if has_grid(kind):
        starts = accumulate((len(grid_of(other)) // 4 for other in _GRID_TYPES), initial=0)
        grid_first = list(starts)[_GRID_TYPES.index(kind)]
    decoding = kind if has_grid(kind) or kind in FLOAT_TYPES else scaling
    words = ", ".join(f"{word}u" for word in np.frombuffer(table, "<u4"))
    return f"{{{decoding}, {', '.join(map(str, sizes))}, {unit}f, {{{words}}}, {grid_first}}}"
