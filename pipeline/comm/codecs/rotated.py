"""rot2, rot3, rot4 and rot6: outliers apart, and the rest rotated, trellis-coded, entropy-coded.

The rotation makes the values close to Gaussian at any width, so fixed tables suit every model. The
trellis gives less error than rounding at the same rate. On Gaussian rows the result is within
about 1.3 dB of the best that any codec of that size could reach, which is 6.02 dB a bit.

docs/formats.md gives the payload. The work is done by the C in ../csrc, or where
that was not built by rotated_twin.py, which makes the same bytes.
"""

import decimal
import importlib.util
import logging
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError

from .take import take_all

log = logging.getLogger(__name__)

# csrc/rotated.h repeats these constants.
STATE_BITS = 12
STATES = 1 << STATE_BITS
FIRST_TABLE, LAST_TABLE = 6, 26  # each is made for this many quarters of a bit a value
_LN_2 = Decimal("0.69314718055994530942")

# One Gaussian's code, for the symbols from -edge to edge - 1. `Table` in csrc/rotated.h.
TABLE = np.dtype(
    [
        # At a mean square of m on the lattice, a value costs about `base + m / slope` bits.
        ("base", "f8"),
        ("slope", "f8"),
        ("edge", "i8"),
        # By symbol + edge. A state sheds `(state + shed) >> 16` bits, and what is left of it plus
        # `offset` is the place of its successor in `next`. Here states count from STATES.
        ("symbols", [("shed", "i4"), ("offset", "i4")], 256),
        ("next", "u2", STATES),
        # By state, counting from 0. The one before it is `start` plus the next `bits` bits.
        ("states", [("start", "u2"), ("bits", "u1"), ("symbol", "i1")], STATES),
    ]
)

Floats = NDArray[np.float32]
# As in _rotated.pyi, less the tables.
_Encode = Callable[[Floats, int, int], bytes | int]
_Decode = Callable[[memoryview, Floats, int, int], int | None]


def _counts(variance: Decimal, mirrored: bool) -> list[int]:
    """How many states each symbol gets: a Gaussian round -1/2, out to 4.3 deviations.

    It is round -1/4 for a `mirrored` code, which negates the odd points so that all are even.
    """
    edge = int(variance.sqrt() * Decimal("4.3")) + 1
    if mirrored:
        fall = (-1 / (4 * variance)).exp()
        weights = [fall ** (2 * k * k + k) for k in range(-edge, edge)]
        return _apportioned(weights, STATES, range(edge // 2, edge // 2 + edge))
    fall = (-1 / (2 * variance)).exp()
    half = _apportioned([fall ** (k * k + k) for k in range(edge)], STATES // 2, range(edge))
    return half[::-1] + half


def _apportioned(weights: list[Decimal], total: int, common: range) -> list[int]:
    """At least one each. The `common` symbols make up in turn for the rounding."""
    scale = total / sum(weights, Decimal(0))
    counts = [max(round(weight * scale), 1) for weight in weights]
    spare = total - sum(counts)
    for k in range(abs(spare)):
        counts[common[k % len(common)]] += 1 if spare > 0 else -1
    return counts


def _fill(table: Any, quarters: int, mirrored: bool) -> None:
    variance = Decimal(2**quarters).sqrt() / Decimal("17.0795")  # 2 pi e
    counts = np.array(_counts(variance, mirrored))
    edge, firsts = len(counts) // 2, np.cumsum(counts) - counts
    table["edge"] = edge
    # The lattice has two points a symbol. The rest is the code's overhead, as measured.
    table["slope"] = slope = 8 * variance * _LN_2
    overhead = Decimal("0.25" if mirrored else "0.5") / slope + Decimal("0.001") * variance.sqrt()
    table["base"] = Decimal(quarters) / 4 - 1 / (2 * _LN_2) + overhead

    # A symbol's states are spread evenly among the others'.
    symbols = np.repeat(np.arange(2 * edge), counts)
    ranks = np.arange(STATES) - firsts[symbols]
    order = np.argsort(((2 * ranks + 1) << 32) // counts[symbols] * 256 + symbols)
    table["next"][order] = STATES + np.arange(STATES)
    most = STATE_BITS + 1 - np.frexp(counts)[1]
    table["symbols"]["shed"][: 2 * edge] = (most << 16) - (counts << most)
    table["symbols"]["offset"][: 2 * edge] = firsts - counts
    left = (counts[symbols] + ranks)[order]
    table["states"]["bits"] = bits = STATE_BITS + 1 - np.frexp(left)[1]
    table["states"]["start"] = (left << bits) - STATES
    table["states"]["symbol"] = symbols[order] - edge


@cache
def tables(mirrored: bool = False) -> NDArray[np.void]:
    """The tables of the entropy code (tANS), from FIRST_TABLE to LAST_TABLE.

    Sender and receiver must build the very same tables, so they come from decimal and integer
    arithmetic, which no platform rounds differently.
    """
    made = np.zeros(LAST_TABLE - FIRST_TABLE + 1, TABLE)
    with decimal.localcontext(decimal.Context(20, decimal.ROUND_HALF_EVEN, traps=[])):
        for quarters, table in enumerate(made, FIRST_TABLE):
            _fill(table, quarters, mirrored)
    made.flags.writeable = False
    return made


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
