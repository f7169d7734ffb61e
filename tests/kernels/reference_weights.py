"""The values of stored rows: by gguf-py, or written out here from each type's description."""

import re

import gguf
import numpy as np

FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = np.float32(
    [(8 * (e > 0) + m) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)]
)


def fields(data, bits):
    """Each byte's numbers of `bits` bits, lowest first."""
    split = data[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return split.reshape(*data.shape[:-1], -1)


def floats(data, kind):
    return gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType[kind])


def values_of(kind, data, columns):
    """float32 `[rows, columns]`."""
    if kind in ("Q1_0", "Q2_0"):
        blocks = data.reshape(len(data), -1, 18)
        codes = 2 * fields(blocks[..., 2:], 1) if kind == "Q1_0" else fields(blocks[..., 2:], 2)
        return (np.float32(codes - 1) * floats(blocks[..., :2], "F16")).reshape(-1, columns)
    if kind == "NVFP4_S":
        codes, scales, whole = np.split(data, [columns // 2, -4], axis=1)
        return FP4[fields(codes, 4)] * E4M3[scales & 127].repeat(16, axis=1) * floats(whole, "F32")
    if match := re.fullmatch(r"INT(\d)_G(\d+)_(\w+?)(_Z|_B)?", kind):
        bits, group, scale_type, offset = int(match[1]), int(match[2]), match[3], match[4]
        sizes = columns * bits // 8, columns // group * int(scale_type[-2:]) // 8
        codes, scales, rest = np.split(data, np.cumsum(sizes), axis=1)
        zeros = rest.repeat(group, axis=1) if offset == "_Z" else 0 if offset else 1 << bits - 1
        values = np.float32(fields(codes, bits) - zeros) * floats(scales, scale_type).repeat(
            group, 1
        )
        return values + floats(rest, scale_type).repeat(group, 1) if offset == "_B" else values
    return np.array(floats(data, kind), np.float32)
