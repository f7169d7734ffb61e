"""The rotated codecs without a compiler: the C in ../csrc, step for step in numpy.

It makes the same bytes and the same values, so every float32 and float64 here is on purpose. The
C has the reasons. A row's bits are a string of 0 and 1, lowest first.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .rotated import FIRST_TABLE, LAST_TABLE, STATE_BITS, STATES, Floats, tables

Ints = NDArray[np.int64]

LANES, FINE = 16, 16
_PASSES, _ROOT_TWO = 6, np.float32(2**0.5)

_NODES = np.arange(16)
# By a symbol's low bit, then by node.
_AFTER = np.array([_NODES >> 1 ^ (_NODES & 1) * (0o23 >> 1) ^ odd * (0o04 >> 1) for odd in (0, 1)])
_BEFORE = _AFTER.argsort(axis=1)
_SUBSET = (_BEFORE & 1) + np.array([[0], [2]])  # point % 4 on the way in
_HEADER_BITS, _NOT_FINITE, _MULTIPLE_BITS = 1 + 2 * STATE_BITS, 255, 8
_GAIN_BIAS, _GAIN_SHIFT = 96 << 23, 12
_MAX_LIMITS, _MAX_TRIES, _MAX_TARGET, _DEVIATIONS, _MARGIN = 16, 16, 32000, 3.5, 0.3
_LARGEST = float(np.finfo(np.float32).max)


def _flip_signs(x: Floats) -> Floats:
    mixed = np.arange(len(x), dtype=np.uint32) * np.uint32(0x9E3779B1)
    return np.where((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) >> 31, -x, x)


def rotate(x: Floats) -> Floats:
    x, (half, odd) = _flip_signs(x), divmod(len(x), 2)
    for _ in range(_PASSES):
        a, b, out = x[:half], x[half : 2 * half], np.empty_like(x)
        out[:odd], out[odd::2], out[odd + 1 :: 2] = x[2 * half :] * _ROOT_TWO, a + b, a - b
        x = out
    return x


def rotate_back(x: Floats) -> Floats:
    odd = len(x) % 2
    for _ in range(_PASSES):
        a, b = x[odd::2], x[odd + 1 :: 2]
        x = np.concatenate([a + b, a - b, x[:odd] * _ROOT_TWO])
    return _flip_signs(x)


def in_lanes(x: NDArray[np.generic]) -> NDArray[np.generic]:
    """`[steps, LANES]`, with zeros at the end."""
    return np.concatenate([x, np.zeros(-len(x) % LANES, x.dtype)]).reshape(-1, LANES)


def find_points(targets: Ints) -> Ints:
    """The allowed points nearest to the targets, by Viterbi's search."""
    grid = in_lanes(targets).astype(np.int64)
    above = grid[:, None] + 3 * FINE // 2 - FINE * np.arange(4)[:, None]  # [steps, 4, LANES]
    errors = (above % (4 * FINE) - 2 * FINE) ** 2
    sums = np.where(_NODES, 8192, 0)[:, None].repeat(LANES, axis=1)
    choices = []
    for step in errors:
        even, odd = sums[_BEFORE] + step[_SUBSET]
        choices.append(odd < even)
        sums = np.minimum(even, odd)
    nodes, lanes, subsets = sums.argmin(axis=0), np.arange(LANES), np.empty_like(grid)
    for i in reversed(range(len(grid))):
        odd = choices[i][nodes, lanes].view(np.uint8)
        subsets[i], nodes = _SUBSET[odd, nodes], _BEFORE[odd, nodes]
    nearest: Ints = (grid + 3 * FINE // 2 - FINE * subsets) // (4 * FINE) * 4 + subsets
    return nearest.ravel()[: len(targets)]


def follow_symbols(symbols: Ints) -> Floats:
    """What the symbols stand for, in units of half the lattice's step."""
    grid = in_lanes(symbols).astype(np.int64)
    nodes = np.zeros_like(grid)
    for i in range(1, len(grid)):
        nodes[i] = _AFTER[grid[i - 1] & 1, nodes[i - 1]]
    return (4 * grid + 2 * (nodes & 1) + 1).astype(np.float32).ravel()[: len(symbols)]


def _bits_of(x: float | np.float32) -> int:
    return int(np.float32(x).view(np.uint32))


def _float_of(bits: int) -> np.float32:
    return np.uint32(bits).view(np.float32)


def _most_outliers(width: int) -> int:
    return width // 8 + 1


def _gap_bits(width: int, outliers: int) -> int:
    return (width // (outliers + 1) | 1).bit_length() - 1


def _table_for(width: int, room: int) -> Any:
    quarters = (4 * room + width // 2) // width
    return tables()[min(max(quarters, FIRST_TABLE), LAST_TABLE) - FIRST_TABLE]


def _field(value: int, count: int) -> str:
    return bin(value % (1 << count) | 1 << count)[:2:-1]


def _unary(zeros: int) -> str:
    return "0" * zeros + "1"


def _gamma(n: int) -> str:
    return _unary(n.bit_length() - 1) + _field(n, n.bit_length() - 1)


def _energy(x: Floats) -> float:
    return float(np.square(in_lanes(x), dtype=np.float64).cumsum(axis=0)[-1].cumsum()[-1])


class _Split(NamedTuple):
    """A row taken apart into its outliers and the rest."""

    exponent: int
    outliers: str
    rest: Floats  # in units


def _split_at(x: Floats, limit: float, bound: float) -> _Split:
    exponent = min(max(_bits_of(bound) + (3 << 20) >> 23, 1), 253)
    inverse = _float_of(254 - exponent << 23)
    indices, rest = np.flatnonzero(np.abs(x) > limit), x * inverse
    low, fields = _gap_bits(len(x), len(indices)), [_gamma(len(indices) + 1)]
    for index, gap in zip(indices, (np.diff(indices, prepend=-1) - 1).tolist(), strict=True):
        fields += _unary(gap >> low), _field(gap, low)
        multiple = int(abs(float(x[index])) * float(inverse) + 0.5)
        if multiple < 1 << _MULTIPLE_BITS:
            fields += _gamma(multiple), _field(int(x[index] < 0), 1)
            rest[index] -= math.copysign(multiple, x[index])
        else:
            fields += _unary(_MULTIPLE_BITS), _field(_bits_of(x[index]), 32)
            rest[index] = 0
    return _Split(exponent, "".join(fields), rest)


def _split_row(x: Floats, row_bits: int) -> _Split:
    if not np.isfinite(x).all():
        return _Split(_NOT_FINITE, _gamma(1), np.zeros_like(x))
    limits = [_LARGEST]
    while len(limits) <= _MAX_LIMITS:
        past = np.abs(x) > limits[-1]
        above = np.count_nonzero(past)
        if above > _most_outliers(len(x)) or above == len(x):
            break
        rest = np.where(past, np.float32(0), x)
        lower = _DEVIATIONS * math.sqrt(_energy(rest) / (len(x) - above))
        limits.append(float(np.float32(min(max(lower, 2.0**-126), _LARGEST))))
        if limits[-1] >= 0.95 * limits[-2]:
            break
    while True:
        bound = limits.pop()
        split = _split_at(x, limits[-1], bound)
        room = row_bits - _HEADER_BITS - len(split.outliers)
        if len(limits) == 1 or 4 * room >= FIRST_TABLE * len(x):
            return split


def _gain_of(targets: Ints, points: Ints, scale: np.float32) -> int:
    if not targets.any():
        return 0
    ratio = float(np.square(targets).sum()) / float(np.square(2 * points + 1).sum())
    gain = _bits_of(math.sqrt(ratio) / (64 * float(scale)))
    return min(max(gain - _GAIN_BIAS + (1 << _GAIN_SHIFT - 1) >> _GAIN_SHIFT, 0), 0xFFFF)


def _write_symbols(symbols: Ints, table: Any, seed: int) -> str:
    edge, moves, following = int(table["edge"]), table["symbols"].tolist(), table["next"].tolist()
    states, fields = [STATES + seed % STATES, STATES + seed // STATES], []
    for i, symbol in reversed(list(enumerate((symbols + edge).clip(0, 2 * edge - 1).tolist()))):
        state, (shed, offset) = states[i & 1], moves[symbol]
        count = state + shed >> 16
        fields.append(_field(state, count))
        states[i & 1] = following[(state >> count) + offset]
    sizes = np.maximum(symbols, ~symbols)
    excesses = [_gamma(size - edge + 2) for size in sizes[sizes >= edge - 1].tolist()]
    return "".join([_field(state, STATE_BITS) for state in states] + fields[::-1] + excesses)


def _encode_row(x: Floats, row_bits: int) -> str | None:
    n, split = len(x), _split_row(x, row_bits)
    room = row_bits - _HEADER_BITS - len(split.outliers)
    table, values = _table_for(n, room), rotate(split.rest)
    energy, base, slope = _energy(values), float(table["base"]), float(table["slope"])
    bits = min(room - _MARGIN * math.sqrt(n), (LAST_TABLE + 1) / 4 * n)
    for attempt in range(1, _MAX_TRIES + 1):
        scale = np.float32(FINE * math.sqrt(slope * (bits - base * n) / energy) if energy else 0)
        targets = np.rint(values * scale).clip(-_MAX_TARGET, _MAX_TARGET).astype(np.int64)
        points = find_points(targets)
        seed = _gain_of(targets, points, scale) << 8 | split.exponent
        body = _write_symbols(points >> 1, table, seed)
        used = len(body) - 2 * STATE_BITS
        if used <= room:
            return split.outliers + _unary(room - used) + body
        bits -= min(used - room + attempt * _MARGIN * math.sqrt(n), (bits - base * n) / 2)
    return None


def encode(x: Floats, width: int, row_bytes: int) -> bytes | int:
    rows = []
    for row, values in enumerate(x.reshape(-1, width)):
        with np.errstate(all="ignore"):
            bits = _encode_row(values, 8 * row_bytes)
        if bits is None:
            return row
        rows.append(int(bits[::-1], 2).to_bytes(row_bytes, "little"))
    return b"".join(rows)


class _Damaged(Exception):
    """A row's bits do not add up to a row."""


def _require(holds: object) -> None:
    if not holds:
        raise _Damaged


class _Reader:
    """Reads the fields of one row, bit by bit."""

    def __init__(self, data: memoryview) -> None:
        self._bits = _field(int.from_bytes(data, "little"), 8 * len(data))
        self._at = 0

    @property
    def left(self) -> int:
        return len(self._bits) - self._at

    def take(self, count: int) -> int:
        self._at += count
        return int("0" + self._bits[self._at - count : self._at][::-1], 2)

    def unary(self) -> int:
        zeros = self._bits.find("1", self._at) - self._at
        _require(zeros >= 0)
        self._at += zeros + 1
        return zeros

    def gamma(self, limit: int) -> int:
        count = self.unary()
        _require(count < limit)
        return 1 << count | self.take(count)


def _read_outliers(reader: _Reader, width: int) -> tuple[dict[int, int], dict[int, np.float32]]:
    """By index: the multiples of the unit, and the values that came exactly."""
    count = reader.gamma(30) - 1
    _require(count <= _most_outliers(width))
    low, index, multiples, exact = _gap_bits(width, count), -1, {}, {}
    for _ in range(count):
        index += 1 + (reader.unary() << low | reader.take(low))
        size = reader.unary()
        _require(index < width and size <= _MULTIPLE_BITS)
        if size < _MULTIPLE_BITS:
            multiples[index] = (1 << size | reader.take(size)) * (1 - 2 * reader.take(1))
        else:
            exact[index] = _float_of(reader.take(32))
            _require(np.isfinite(exact[index]))
    return multiples, exact


def _read_symbols(reader: _Reader, width: int, table: Any) -> tuple[Ints, int]:
    edge, entries = int(table["edge"]), table["states"].tolist()
    states, read = [reader.take(STATE_BITS), reader.take(STATE_BITS)], []
    for i in range(width):
        start, count, symbol = entries[states[i & 1]]
        states[i & 1] = start + reader.take(count)
        read.append(symbol)
    symbols = np.array(read, np.int64)
    for at in np.flatnonzero(np.maximum(symbols, ~symbols) >= edge - 1):
        symbols[at] += (reader.gamma(10) - 1) * np.sign(symbols[at])
    _require(reader.left == 0)
    return symbols, states[0] + states[1] * STATES


def _decode_row(reader: _Reader, x: Floats) -> None:
    multiples, exact = _read_outliers(reader, len(x))
    table = _table_for(len(x), reader.left - _HEADER_BITS)
    reader.unary()
    symbols, seed = _read_symbols(reader, len(x), table)
    gain, exponent = divmod(seed, 256)
    _require(exponent)
    if exponent == _NOT_FINITE:
        x[:] = np.nan
        return
    units = rotate_back(follow_symbols(symbols))
    units *= _float_of((gain << _GAIN_SHIFT) + _GAIN_BIAS if gain else 0)
    units[list(multiples)] += np.array(list(multiples.values()), np.float32)
    x[:] = (units * _float_of(exponent << 23)).clip(-_LARGEST, _LARGEST)
    x[list(exact)] = list(exact.values())


def decode(payload: memoryview, x: Floats, width: int, row_bytes: int) -> int | None:
    for row, values in enumerate(x.reshape(-1, width)):
        try:
            with np.errstate(all="ignore"):
                _decode_row(_Reader(payload[row * row_bytes : (row + 1) * row_bytes]), values)
        except _Damaged:
            return row
    return None
