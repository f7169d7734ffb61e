"""Random weights of every stored type, for checks and benchmarks."""

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .block_types import AFFINE_TYPES, BLOCKS, FLOAT_TYPES
from .interface import Bytes, StoredMatrix

# Per type: where a block keeps its float16 scales, and the RMS of its values when those are 1.
_SCALES: dict[str, tuple[tuple[int, ...], float]] = {
    "Q4_0": ((0,), 4.6),
    "Q4_1": ((0, 2), 8.9),
    "Q5_0": ((0,), 9.2),
    "Q5_1": ((0, 2), 18),
    "Q8_0": ((0,), 74),
    "Q2_K": ((80, 82), 19),
    "Q3_K": ((108,), 43),
    "Q4_K": ((0, 2), 320),
    "Q5_K": ((0, 2), 660),
    "Q6_K": ((208,), 1370),
    "IQ4_NL": ((0,), 68),
    "IQ4_XS": ((0,), 1250),
    "IQ1_S": ((0,), 7.4),
    "IQ1_M": ((), 7.4),
    "IQ2_XXS": ((0,), 51),
    "IQ2_XS": ((0,), 55),
    "IQ2_S": ((0,), 55),
    "IQ3_XXS": ((0,), 150),
    "IQ3_S": ((0,), 150),
    "Q1_0": ((0,), 1),
    "Q2_0": ((0,), 1.2),
    "TQ1_0": ((52,), 0.8),
    "TQ2_0": ((64,), 1.2),
}


def random_matrix(
    type: str, rows: int, columns: int, seed: int = 0, size: float = 0.1
) -> StoredMatrix:
    """A matrix of random valid blocks, whose values are of the order of `size`."""
    rng = np.random.default_rng(seed)
    block_values, block_bytes, _ = BLOCKS[type]
    if columns % block_values:
        raise ValueError(f"{type} needs a multiple of {block_values} columns, not {columns}")
    if type in FLOAT_TYPES:
        floats = size * rng.standard_normal((rows, columns), dtype=np.float32)
        data = _as_bytes(floats, type)
    elif type in AFFINE_TYPES or type == "NVFP4_S":
        data = np.hstack(_pieces(type, rows, columns, rng, size))
    else:
        blocks = rng.integers(0, 256, (rows * columns // block_values, block_bytes), dtype=np.uint8)
        _tame_scales(type, blocks, rng, size)
        data = blocks.reshape(rows, -1)
    data.flags.writeable = False  # as a mapped file is
    return StoredMatrix(f"random.{type}", type, rows, columns, lambda a, b: data[a:b])


def _as_bytes(values: ArrayLike, type: str) -> Bytes:
    floats = np.asarray(values, np.float32)
    return gguf.quantize(floats, gguf.GGMLQuantizationType[type]).view(np.uint8)


def _pieces(
    type: str, rows: int, columns: int, rng: np.random.Generator, size: float
) -> list[Bytes]:
    """The codes, scales and so on of a type that has them side by side."""

    def below(high: int, count: int) -> Bytes:
        return rng.integers(0, high, (rows, count), dtype=np.uint8)

    def around(middle: float, count: int) -> NDArray[np.float64]:
        return middle * rng.uniform(0.5, 1.5, (rows, count))

    if type == "NVFP4_S":
        return [
            below(256, columns // 2),
            below(127, columns // 16),
            _as_bytes(around(size / 300, 1), "F32"),
        ]
    bits, group, scale_type, offset = AFFINE_TYPES[type]
    groups, middle = columns // group, 1 << bits - 1
    scales = around(size / middle, groups) * rng.choice([-1, 1], (rows, groups))
    pieces = [below(256, columns * bits // 8), _as_bytes(scales, scale_type)]
    if offset == "B":
        pieces.append(_as_bytes(scales * around(-middle, groups), scale_type))
    return [*pieces, below(2 * middle, groups)] if offset == "Z" else pieces


def _tame_scales(type: str, blocks: Bytes, rng: np.random.Generator, size: float) -> None:
    """Make each block's float scales finite and modest, of either sign. All else stays random."""
    count = len(blocks)
    if type == "MXFP4":
        blocks[:, 0] = rng.integers(0, 4, count) + round(123 + np.log2(size))  # an exponent, + 128
        return
    offsets, rms = _SCALES[type]

    def halves() -> NDArray[np.float16]:
        scales = rng.uniform(0.5, 1.5, (count, 1)) * size / rms
        return np.asarray(scales * rng.choice([-1, 1], (count, 1)), np.float16)

    for offset in offsets:
        blocks[:, offset : offset + 2] = halves().view(np.uint8)
    if type == "IQ1_M":  # its scale is spread over the top nibbles of the last four 16-bit words
        nibbles = (halves().view(np.uint16) >> np.array([0, 4, 8, 12])) & 15
        blocks[:, 49::2] = (blocks[:, 49::2] & 15) | (nibbles << 4)
