"""What `shaped` knows of the rows at one cut, how that is fitted, and its bytes.

Rows are scaled to a root mean square of 1. Each channel then has a mean and a deviation, and the
rows themselves are kept as examples, at four bits a value. A new row often lies near one of the
same token or a like context, which predicts it better than principal directions do.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError

VERSION = 1
_MAGIC = b"PRSHAPED"
_HEADER = struct.Struct("<8sIII")  # the magic, the version, the width and the count of examples
_MAX_EXAMPLES, _MAX_SIGN_WORDS = 4096, 32  # csrc/shaped.h repeats these
_MAX_EXAMPLE_VALUES = 8 << 20  # which is 4 MiB to send
_LEAST_DEVIATION = 1e-6
_TYPICAL_SPREAD = 64


class Statistics(NamedTuple):
    """`arrays` are those of `Statistics` in csrc/shaped.h, end to end."""

    width: int
    arrays: bytes


def most_examples(width: int) -> int:
    """A narrow row has too few bits to pay for a choice among many."""
    return min(_MAX_EXAMPLES, _MAX_EXAMPLE_VALUES // width, 8 * width)


def largest_size(width: int) -> int:
    return _size(width, most_examples(width))


def _size(width: int, examples: int) -> int:
    return _HEADER.size + 9 * width + examples * -(-width // 2)


def fit(rows: NDArray[np.float32]) -> bytes:
    """The stored statistics of finite `[rows, width]`. No matrix product can change a bit."""
    x = _of_unit_size(rows.astype(np.float64))
    width, count = x.shape[1], min(len(x), most_examples(x.shape[1]))
    mean, deviations = x.mean(axis=0), x.std(axis=0)
    typical = max(float(np.median(deviations)), 16 * _LEAST_DEVIATION)
    deviations = np.maximum(deviations, typical / 16)
    spreads = np.rint(16 * np.log2(deviations / typical)) + _TYPICAL_SPREAD  # sixteenths of a bit
    examples = _of_unit_size((x[np.arange(count) * len(x) // max(count, 1)] - mean) / deviations)
    levels = np.zeros((count, width + width % 2), np.uint8)
    levels[:, :width] = (np.floor(3 * examples) + 8).clip(0, 15)
    arrays = (
        mean.astype("<f4"),
        deviations.astype("<f4"),
        spreads.clip(0, 255).astype(np.uint8),
        levels[:, ::2] | levels[:, 1::2] << 4,
    )
    header = _HEADER.pack(_MAGIC, VERSION, width, count)
    return header + b"".join(array.tobytes() for array in arrays)


def _of_unit_size(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(x / (np.sqrt(np.square(x).mean(axis=1, keepdims=True)) + 1e-300))


def read(data: bytes, width: int) -> Statistics:
    """Raises WireError unless these are sound statistics for rows of that width."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise WireError("the statistics are cut short, or are something else")
    _, version, own_width, count = _HEADER.unpack_from(data)
    if version != VERSION:
        raise WireError(f"the statistics have version {version}, and this release reads {VERSION}")
    if own_width != width or count > most_examples(width) or len(data) != _size(width, count):
        raise WireError(f"the statistics do not have the size for rows of {width} values")
    channels = data[_HEADER.size : _size(width, 0)]
    floats = np.frombuffer(channels, "<f4", 2 * width)
    if not (np.abs(floats) < 1e6).all() or floats[width:].min() < _LEAST_DEVIATION / 2:
        raise WireError("the statistics hold a mean or a deviation that is out of range")
    pairs = np.frombuffer(data, np.uint8)[_size(width, 0) :].reshape(count, -(-width // 2))
    examples = np.empty((count, width), np.int8)
    examples[:, ::2], examples[:, 1::2] = pairs & 15, pairs[:, : width // 2] >> 4
    examples = 2 * examples - 15
    negative = np.zeros((count, 64 * min(-(-width // 64), _MAX_SIGN_WORDS)), np.bool_)
    negative[:, :width] = examples[:, : negative.shape[1]] < 0
    signs = np.packbits(negative, axis=1, bitorder="little")
    return Statistics(width, signs.tobytes() + channels + examples.tobytes())
