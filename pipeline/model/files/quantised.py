"""Safetensors stored as FP8 or MXFP4, with their scales apart.

FP8 weights are scaled and quantised again, by default to Q8_0, which is 6% larger than the file and
adds little to FP8's own error. MXFP4 is read as GGUF's blocks.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes, Floats

from .dequantise import fp8_values
from .scheme import Scheme
from .tensor import Tensor

FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_MXFP4_BLOCK = np.dtype([("scale", "u1"), ("codes", "V16")])
_LOW_HALVES = np.uint64(0x0F0F0F0F0F0F0F0F)


def from_fp8(weight: Tensor, scale: Tensor | None, scheme: Scheme) -> Tensor:
    """An FP8 tensor as the floats that it stands for, and any other as it is."""
    if weight.type not in FP8_TYPES:
        if scale:
            raise InputError(f"{weight.label} has a scale, but is {weight.type:.20}.")
        return weight
    if scheme.method and not scale:
        raise InputError(f"{weight.label} is FP8, but has no scale. Download the model again.")
    if not scale:  # a plain cast
        return _widened(weight, lambda start, stop: 1.0)
    if len(weight.shape) < 2 or not math.prod(weight.shape):
        raise weight.misshapen("a matrix")
    *lead, rows, columns = weight.shape
    matrices, count = math.prod(lead), math.prod(scale.shape)
    # By block, by tensor, by row, or by groups within a row.
    group = columns // max(scale.shape[-1], 1) or 1
    for height, width in scheme.block or (rows, columns), (rows, columns), (1, columns), (1, group):
        grid = -(-rows // height), -(-columns // width)
        if count == matrices * math.prod(grid) and (1 in grid or scale.shape[-2:] == grid):
            break
    else:
        raise scale.misshapen(f"scales for {list(weight.shape)}")

    @lru_cache(1)
    def table() -> Floats:
        if scale.type in ("F8_E8M0", "U8"):  # bare exponents
            values = np.exp2(scale.read(0, scale.height).astype(np.float32) - 127)
            return np.asarray(values, np.float32).reshape(matrices, *grid)
        return scale.floats().reshape(matrices, *grid)

    def scales(start: int, stop: int) -> Floats:
        matrix, row = np.divmod(np.arange(start, stop), rows)
        chosen: Floats = table()[matrix, row // height]
        return chosen if grid[1] == 1 else chosen.repeat(width, axis=1)[:, :columns]

    return _widened(weight, scales)


def _widened(weight: Tensor, scales: Callable[[int, int], Floats | float]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        values = fp8_values(weight.type).take(weight.read(start, stop))
        values *= scales(start, stop)
        return values.view(np.uint8)

    return replace(weight, type="F32", read=read, widened=True)


def from_mxfp4(codes: Tensor, scales: Tensor, rows: range | None = None, of: int = 0) -> Tensor:
    """From `[..., blocks, 16]` and `[..., blocks]` bytes; perhaps only some `rows` out of `of`."""
    for part in codes, scales:
        if part.type != "U8":
            raise InputError(f"{part.label} is {part.type:.20}, but MXFP4 is stored as U8.")
    if codes.shape != (*scales.shape, 16):
        raise codes.misshapen([*scales.shape, 16])
    blocks, read_codes = scales.shape[-1], codes.read

    def read_rows(start: int, stop: int) -> Bytes:
        return read_codes(start * blocks, stop * blocks).reshape(stop - start, -1)

    codes = replace(codes, shape=(*scales.shape[:-1], 16 * blocks), read=read_rows)
    if rows is not None:
        codes, scales = codes.rows(rows, of), scales.rows(rows, of)
    return mxfp4_of_rows(codes, scales)


def mxfp4_of_rows(codes: Tensor, scales: Tensor) -> Tensor:
    """From `[..., blocks]` scales, and rows that have the codes of all those blocks in order."""
    blocks = scales.shape[-1]

    def read(start: int, stop: int) -> Bytes:
        out = np.empty((stop - start) * blocks, _MXFP4_BLOCK)
        out["scale"] = scales.read(start, stop).ravel()
        out["codes"] = _in_gguf_order(codes.read(start, stop)).view("V16")
        return out.view(np.uint8).reshape(stop - start, -1)

    return Tensor(codes.label, "MXFP4", (*scales.shape[:-1], 32 * blocks), read)


def _in_gguf_order(codes: Bytes) -> Bytes:
    """A block's byte i goes from holding codes 2i and 2i + 1 to holding i and i + 16."""
    first, second = np.ravel(codes).view(np.uint64).reshape(-1, 2).T
    out = np.empty(codes.size, np.uint8)
    out[0::2] = (first & _LOW_HALVES | (second & _LOW_HALVES) << np.uint64(4)).view(np.uint8)
    out[1::2] = (first >> np.uint64(4) & _LOW_HALVES | second & ~_LOW_HALVES).view(np.uint8)
    return out
