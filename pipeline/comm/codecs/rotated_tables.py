"""The constants of the rotated codecs' format, and the tables of its entropy code (tANS).

Sender and receiver must build the very same tables, so they come from decimal and integer
arithmetic, which no platform rounds differently. csrc/rotated.h repeats the constants.
"""

import decimal
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def _counts(variance: Decimal) -> list[int]:
    """How many states each symbol gets: a Gaussian round -1/2, out to 4.3 deviations."""
    edge = int(variance.sqrt() * Decimal("4.3")) + 1
    fall = (-1 / (2 * variance)).exp()
    weights = [fall ** (k * k + k) for k in range(edge)]
    scale = STATES // 2 / sum(weights, Decimal(0))
    counts = [max(round(weight * scale), 1) for weight in weights]
    spare = STATES // 2 - sum(counts)
    for k in range(abs(spare)):
        counts[k % edge] += 1 if spare > 0 else -1
    return counts[::-1] + counts


def _fill(table: Any, quarters: int) -> None:
    variance = Decimal(2**quarters).sqrt() / Decimal("17.0795")  # 2 pi e
    counts = np.array(_counts(variance))
    edge, firsts = len(counts) // 2, np.cumsum(counts) - counts
    table["edge"] = edge
    # The lattice has two points a symbol. The rest is the code's overhead, as measured.
    table["slope"] = slope = 8 * variance * _LN_2
    overhead = Decimal("0.5") / slope + Decimal("0.001") * variance.sqrt()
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
def tables() -> NDArray[np.void]:
    """From FIRST_TABLE to LAST_TABLE."""
    made = np.zeros(LAST_TABLE - FIRST_TABLE + 1, TABLE)
    with decimal.localcontext(decimal.Context(20, decimal.ROUND_HALF_EVEN, traps=[])):
        for quarters, table in enumerate(made, FIRST_TABLE):
            _fill(table, quarters)
    made.flags.writeable = False
    return made
