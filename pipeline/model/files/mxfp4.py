"""MXFP4 as safetensors hold it, with codes and scales apart, read as GGUF's blocks."""

from dataclasses import replace

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes

from .tensor import Tensor

_BLOCK = np.dtype([("scale", "u1"), ("codes", "V16")])
_LOW_HALVES = np.uint64(0x0F0F0F0F0F0F0F0F)


def from_mxfp4(codes: Tensor, scales: Tensor, rows: range | None = None, of: int = 0) -> Tensor:
    """From `[..., blocks, 16]` and `[..., blocks]` bytes; perhaps only some `rows` out of `of`."""
    for part in codes, scales:
        if part.type != "U8":
            raise InputError(f"{part.label} is {part.type:.20}, but MXFP4 is stored as U8.")
    if codes.shape != (*scales.shape, 16):
        raise codes.misshapen([*scales.shape, 16])
    blocks, read_codes = scales.shape[-1], codes.read
    codes = replace(
        codes,
        shape=(*scales.shape[:-1], 16 * blocks),
        read=lambda start, stop: read_codes(start * blocks, stop * blocks).reshape(
            stop - start, -1
        ),
    )
    if rows is not None:
        codes, scales = codes.rows(rows, of), scales.rows(rows, of)

    def read(start: int, stop: int) -> Bytes:
        out = np.empty((stop - start) * blocks, _BLOCK)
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
