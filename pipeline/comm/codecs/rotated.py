"""rot2, rot3, rot4 and rot6: outliers apart, and the rest rotated, trellis-coded, entropy-coded.

The rotation makes the values close to Gaussian at any width, so fixed tables suit every model. The
trellis gives less error than rounding at the same rate. On Gaussian rows the result is within
about 1.3 dB of the best that any codec of that size could reach, which is 6.02 dB a bit.

docs/formats.md gives the payload. The work is done by the C in ../csrc, or where
that was not built by rotated_twin.py, which makes the same bytes.
"""

import importlib.util
import logging
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError

from .rotated_tables import tables
from .take import take_all

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]
# As in _rotated.pyi, less the tables.
_Encode = Callable[[Floats, int, int], bytes | int]
_Decode = Callable[[memoryview, Floats, int, int], int | None]


@cache
def _coder() -> tuple[_Encode, _Decode]:
    if importlib.util.find_spec("pipeline.comm._rotated"):
        from pipeline.comm import _rotated

        raw = tables().tobytes()
        return partial(_rotated.encode, raw), partial(_rotated.decode, raw)
    from . import rotated_twin

    log.warning(
        "the rot datatypes are running on numpy, which is far slower, because their C was not "
        "built; install a C compiler, then reinstall"
    )
    return rotated_twin.encode, rotated_twin.decode


def row_bytes(bits: int, width: int) -> int:
    """At most `bits + 0.5` bits a value from a width of 64 up; below it, `bits` and 4 bytes."""
    return (bits * 2 * width + (width if width > 64 else 64)) // 16


def encode(bits: int, x: Floats) -> bytes:
    """`[rows, width]` values. A row that holds an infinity or a NaN will arrive as NaNs."""
    width = x.shape[1]
    payload = _coder()[0](x, width, row_bytes(bits, width))
    if isinstance(payload, int):
        raise WireError(f"row {payload} does not fit the bytes that rot{bits} has for it")
    return payload


def decode(bits: int, payload: memoryview, rows: int, width: int) -> Floats:
    size = row_bytes(bits, width)
    take_all(payload, "u1", rows * size)
    x = np.empty((rows, width), np.float32)
    if (row := _coder()[1](payload, x, width, size)) is not None:
        raise WireError(f"the payload is damaged: the fields of row {row} do not add up to a row")
    return x
