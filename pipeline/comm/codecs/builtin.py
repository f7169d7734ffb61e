"""The built-in codecs. Each codes `[rows, width]` float32 values, each row on its own.

docs/protocol.md gives the payloads byte by byte.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError
from pipeline.params import CommParams

from . import blocks, rotated
from .take import take, take_all

Floats = NDArray[np.float32]


class Codec(NamedTuple):
    """The two functions of a built-in datatype."""

    encode: Callable[[Floats, CommParams], bytes]
    decode: Callable[[memoryview, int, int], Floats]  # (payload, rows, width); checks every size


def _encode_f32(x: Floats, _: CommParams) -> bytes:
    return x.astype("<f4", copy=False).tobytes()


def _decode_f32(payload: memoryview, rows: int, width: int) -> Floats:
    if len(payload) == 4 * rows * width:  # the usual case, in the fewest calls
        return np.ndarray((rows, width), "<f4", payload).astype(np.float32)
    return take_all(payload, "<f4", rows * width).astype(np.float32).reshape(rows, width)


def _encode_f16(x: Floats, _: CommParams) -> bytes:
    """A value past float16's range becomes an infinity, and follows at the end as float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        halves = x.astype("<f2")
    return halves.tobytes() + x[_escaped(halves)].astype("<f4").tobytes()


def _escaped(halves: NDArray[np.float16]) -> NDArray[np.bool_]:
    return np.asarray(halves.view("<u2") & 0x7FFF == 0x7C00)


def _decode_f16(payload: memoryview, rows: int, width: int) -> Floats:
    halves, rest = take(payload, "<f2", rows * width)
    escaped = _escaped(halves)
    exact = take_all(rest, "<f4", int(np.count_nonzero(escaped)))
    x = halves.astype(np.float32)
    x[escaped] = exact
    return x.reshape(rows, width)


def _encode_bf16(x: Floats, _: CommParams) -> bytes:
    bits = x.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest even
    # Rounding must not carry the largest values into infinity, nor a NaN into anything else.
    top = bits & 0x7FFFFFFF >= 0x7F7F8000
    rounded[top] = bits[top] >> 16 | np.isnan(x[top]) * np.uint32(0x40)
    return rounded.astype("<u2").tobytes()


def _decode_bf16(payload: memoryview, rows: int, width: int) -> Floats:
    bits = take_all(payload, "<u2", rows * width).astype(np.uint32) << 16
    return bits.view(np.float32).reshape(rows, width)


def _index_type(width: int, kept: int) -> str | None:
    """The type of a position where indices are smaller than a bitmap, else None."""
    dtype = np.dtype(np.min_scalar_type(width - 1)).newbyteorder("<")
    return dtype.str if kept * dtype.itemsize < math.ceil(width / 8) else None


def _largest(x: Floats, kept: int) -> NDArray[np.bool_]:
    """Marks each row's `kept` values of greatest magnitude. Earlier positions win ties."""
    sizes = x.view(np.uint32) & 0x7FFFFFFF  # ordered as the magnitudes are, with NaN on top
    cut = np.partition(sizes, -kept, axis=1)[:, -kept, None]
    above, level = sizes > cut, sizes == cut
    room = kept - np.count_nonzero(above, axis=1, keepdims=True)
    return np.asarray(above | level & (level.cumsum(axis=1, dtype=np.int32) <= room))


def _encode_sparse(values: Codec, x: Floats, params: CommParams) -> bytes:
    rows, width = x.shape
    kept = max(int(width * params.sparse_percentage / 100 + 0.5), 1)
    count = kept.to_bytes(4, "little")
    if kept == width:
        return count + values.encode(x, params)
    mask = _largest(x, kept)
    if index_type := _index_type(width, kept):
        positions = mask.nonzero()[1].astype(index_type)
    else:
        positions = np.packbits(mask, axis=1, bitorder="little")
    return count + positions.tobytes() + values.encode(x[mask].reshape(rows, kept), params)


def _decode_sparse(values: Codec, payload: memoryview, rows: int, width: int) -> Floats:
    count, payload = take(payload, "<u4", 1)
    kept = int(count[0])
    if not 0 < kept <= width:
        raise WireError(f"the payload keeps {kept} values of a row of {width}")
    if kept == width:
        return values.decode(payload, rows, width)
    if index_type := _index_type(width, kept):
        indices, payload = take(payload, index_type, rows * kept)
        columns = indices.reshape(rows, kept).astype(np.int64)
        if columns.max() >= width or (np.diff(columns, axis=1) <= 0).any():
            raise WireError("the payload's positions are out of range or out of order")
    else:
        bitmap, payload = take(payload, "u1", rows * math.ceil(width / 8))
        mask = np.unpackbits(bitmap.reshape(rows, -1), axis=1, count=width, bitorder="little")
        if (np.count_nonzero(mask, axis=1) != kept).any():
            raise WireError(f"the payload's bitmap does not mark {kept} values in each row")
        columns = mask.view(np.bool_).nonzero()[1].reshape(rows, kept)
    survivors = values.decode(payload, rows, kept)
    x = np.zeros((rows, width), np.float32)
    np.put_along_axis(x, columns, survivors, axis=1)
    return x


def _sparse(values: Codec) -> Codec:
    return Codec(partial(_encode_sparse, values), partial(_decode_sparse, values))


def _block(kind: str) -> Codec:
    return Codec(lambda x, _: blocks.encode(kind, x), partial(blocks.decode, kind))


def _rotated(bits: int) -> Codec:
    return Codec(lambda x, _: rotated.encode(bits, x), partial(rotated.decode, bits))


_F32, _F16 = Codec(_encode_f32, _decode_f32), Codec(_encode_f16, _decode_f16)
CODECS = {
    "f32": _F32,
    "f16": _F16,
    "bf16": Codec(_encode_bf16, _decode_bf16),
    "f32_sparsity": _sparse(_F32),
    "sparse": _sparse(_F16),
    **{kind: _block(kind) for kind in ("q8_0", "q4_0", "q2_k")},
    **{f"rot{bits}": _rotated(bits) for bits in (2, 3, 4, 6)},
}
