"""shaped:bits=B: a row less its prediction, with each channel coded for its own spread.

All channels share one step and one trellis, so the error is even, and the bits go where the
variance is. A row that comes out closer as a rotated one of the same size goes as that, so rows
that are unlike the statistics lose no more than under the rot types.

docs/formats.md gives the payload. The work is done by ../csrc/shaped.c, and has no twin in numpy.
"""

import importlib.util
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError

from .rotated import tables
from .statistics import Statistics
from .take import take_all

Floats = NDArray[np.float32]
NOT_BUILT = "shaped needs the codecs' C, which was not built; install a C compiler, then reinstall"


@cache
def is_built() -> bool:
    return importlib.util.find_spec("pipeline.comm._rotated") is not None


@cache
def raw_tables() -> bytes:
    """Its own, and then those for the rows that go rotated."""
    return tables(mirrored=True).tobytes() + tables().tobytes()


def row_bytes(bits: float, width: int) -> int:
    """At most `bits` bits a value from a width of 160 up. csrc/shaped.h repeats the floor."""
    return max(round(bits * 1e6) * width // 8_000_000, 3 * width // 16 + 10)


def encode(bits: float, statistics: Statistics | None, x: Floats) -> bytes:
    """`[rows, width]` values. A row that holds an infinity or a NaN will arrive as NaNs."""
    width = x.shape[1]
    arrays = _arrays(statistics, width)
    from pipeline.comm import _rotated

    payload = _rotated.encode(raw_tables(), x, width, row_bytes(bits, width), False, arrays)
    if isinstance(payload, int):
        raise WireError(f"row {payload} does not fit the bytes that shaped has for it")
    return payload


def decode(
    bits: float, statistics: Statistics | None, payload: memoryview, rows: int, width: int
) -> Floats:
    arrays, size = _arrays(statistics, width), row_bytes(bits, width)
    from pipeline.comm import _rotated

    take_all(payload, "u1", rows * size)
    x = np.empty((rows, width), np.float32)
    if (row := _rotated.decode(raw_tables(), payload, x, width, size, False, arrays)) is not None:
        raise WireError(f"the payload is damaged: the fields of row {row} do not add up to a row")
    return x


def _arrays(statistics: Statistics | None, width: int) -> bytes:
    if not is_built():
        raise WireError(NOT_BUILT)
    if statistics is None:
        raise WireError("shaped needs statistics of the rows, which only a ring's links have")
    if statistics.width != width:
        raise WireError(f"the statistics are of rows of {statistics.width} values, not {width}")
    return statistics.arrays
