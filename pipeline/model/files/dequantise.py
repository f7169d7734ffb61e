"""The values of stored rows, in numpy. The ops never need them: this is for small tensors."""

from functools import cache

import numpy as np
from gguf import GGMLQuantizationType, quants

from pipeline.kernels.block_types import AFFINE_TYPES, BLOCKS, Affine
from pipeline.kernels.interface import Bytes, Floats


def dequantised(kind: str, data: Bytes, columns: int) -> Floats:
    """`[rows, columns]`, from `[rows, bytes a row]` of one of WEIGHT_TYPES."""
    if kind in AFFINE_TYPES:
        return _affine(AFFINE_TYPES[kind], data, columns)
    if kind == "NVFP4_S":
        codes, scales, whole = np.split(data, [columns // 2, -4], axis=1)
        values = np.array(quants.MXFP4.kvalues, np.float32)[unpacked(codes, 4)] / 2
        values *= fp8_values("F8_E4M3")[scales].repeat(16, axis=1)
        return np.asarray(values * dequantised("F32", whole, 1), np.float32)
    if kind in ("Q1_0", "Q2_0"):  # which older releases of gguf-py lack
        blocks = data.reshape(-1, BLOCKS[kind].bytes)
        codes = 2 * unpacked(blocks[:, 2:], 1) if kind == "Q1_0" else unpacked(blocks[:, 2:], 2)
        scaled = (codes.astype(np.float32) - 1) * dequantised("F16", blocks[:, :2], 1)
        return np.asarray(scaled, np.float32).reshape(len(data), columns)
    data = np.ascontiguousarray(data)
    return np.asarray(quants.dequantize(data, GGMLQuantizationType[kind]), np.float32)


def _affine(kind: Affine, data: Bytes, columns: int) -> Floats:
    groups, size = columns // kind.group, columns * kind.bits // 8
    codes, scales, offsets = np.split(data, [size, size + BLOCKS[kind.scale].row_bytes(groups)], 1)
    values = unpacked(codes, kind.bits).reshape(len(data), groups, kind.group).astype(np.float32)
    if kind.offset != "B":
        values -= offsets[..., None] if kind.offset else 1 << kind.bits - 1
    values *= dequantised(kind.scale, scales, groups)[..., None]
    if kind.offset == "B":
        values += dequantised(kind.scale, offsets, groups)[..., None]
    return values.reshape(len(data), columns)


def unpacked(data: Bytes, bits: int) -> Bytes:
    """A byte for each number of `bits` bits along the last axis, where the lowest come first."""
    each = 8 // bits
    numbers = np.empty((*data.shape[:-1], each * data.shape[-1]), np.uint8)
    for place in range(each):
        numbers[..., place::each] = data >> place * bits & (1 << bits) - 1
    return numbers


@cache
def fp8_values(kind: str) -> Floats:
    """What each of the 256 codes stands for."""
    codes = np.arange(256, dtype=np.uint16)
    if kind == "F8_E5M2":  # the upper byte of a float16
        halves = np.where(codes & 127 > 124, 126, codes).astype(np.uint16) << 8  # one quiet NaN
        return halves.view(np.float16).astype(np.float32)
    # As a float16 with one more exponent bit, whose bias is greater by 8.
    values = ((codes & 128) << 8 | (codes & 127) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 127 == 127, np.float32("nan"), values)
