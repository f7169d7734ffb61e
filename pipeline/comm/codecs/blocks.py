"""ggml's block formats q8_0, q4_0 and q2_k as wire datatypes, for rows of any width and size.

docs/formats.md gives the payloads. They are ggml's own bytes, but for a row's short last block
and for scales past float16's range.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError

from .take import take

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_LARGEST = np.finfo(np.float32).max
_CHUNK_VALUES = 1 << 15  # quantised at a time, so that the temporaries stay in cache


class _Format(NamedTuple):
    """A block is its float16 scales and a body. `count` is how many values a block holds."""

    block: int
    scales: int
    scales_first: bool
    body_bytes: Callable[[int], int]  # of `count`
    quantise: Callable[[Floats], tuple[Floats, Bytes]]  # [n, count] -> [n, scales], bodies
    restore: Callable[[NDArray[np.floating], Bytes, int], NDArray[np.floating]]  # the reverse


def _halves(scales: Floats) -> NDArray[np.float16]:
    return scales.astype("<f2")


def _as_received(scales: Floats) -> Floats:
    halves = _halves(scales)
    return np.where(np.isinf(halves), scales, halves)


def _inverse(x: Floats, of: float = 1) -> Floats:
    """`of / x`, or 0 where that is not finite."""
    inverse = np.float32(of) / x
    return np.where(np.isfinite(inverse), inverse, np.float32(0))


def _padded(x: Floats, multiple: int) -> Floats:
    spare = -x.shape[1] % multiple
    return np.pad(x, ((0, 0), (0, spare))) if spare else x


def _pack(codes: Bytes, bits: int) -> Bytes:
    """Cuts the last axis into `8 / bits` runs, and puts the first in the lowest bits."""
    runs = np.split(codes, 8 // bits, axis=-1)
    packed = runs[0].copy()
    for i, run in enumerate(runs[1:], 1):
        packed |= run << i * bits
    return packed


def _unpack(packed: Bytes, bits: int) -> Bytes:
    return np.concatenate([packed >> at & (1 << bits) - 1 for at in range(0, 8, bits)], axis=-1)


def _quantise_q8_0(x: Floats) -> tuple[Floats, Bytes]:
    scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    scaled = x * _inverse(scale)
    # The float just under a half makes truncation round halves away from zero, and nothing else.
    rounded = scaled + np.copysign(np.float32(0.49999997), scaled)
    return scale, rounded.astype(np.int8).view(np.uint8)


def _restore_q8_0(scale: NDArray[np.floating], body: Bytes, _: int) -> NDArray[np.floating]:
    return np.asarray(scale * body.view(np.int8))


def _quantise_q4_0(x: Floats) -> tuple[Floats, Bytes]:
    extreme = np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1)
    scale = (extreme + np.float32(0)) / np.float32(-8)  # the sum turns -0 into 0, as ggml has it
    codes = (_padded(x, 2) * _inverse(scale) + np.float32(8.5)).astype(np.uint8)
    return scale, _pack(np.minimum(codes, 15), 4)


def _restore_q4_0(scale: NDArray[np.floating], body: Bytes, count: int) -> NDArray[np.floating]:
    return scale * (_unpack(body, 4)[:, :count].view(np.int8) - 8)


def _fit_groups(x: Floats) -> tuple[Floats, Floats, Floats]:
    """For each column of `[16, n]`: a step, a depth, and codes with `x ≈ step * code - depth`.

    ggml's search: 16 trial steps, each refitted by least squares with |x| as the weights, and
    judged by weighted absolute error.
    """
    weights, high, low = np.abs(x), x.max(axis=0), np.minimum(x.min(axis=0), 0)

    def total(terms: Floats) -> Floats:
        return np.asarray(terms.sum(axis=0))

    def codes_for(levels: float) -> Floats:
        return np.asarray(np.rint(_inverse(high - low, levels) * (x - low)).clip(0, 3))

    def error_of(step: NDArray[np.floating], codes: Floats, low: NDArray[np.floating]) -> Floats:
        return total(weights * np.abs(step * codes + low - x))

    sum_w, sum_x = total(weights), total(weights * x)
    step, codes = _inverse(_inverse(high - low, 3)), codes_for(3)
    error = error_of(step, codes, low)
    for levels in np.float32(-0.5) + np.float32(0.1) * np.arange(16, dtype=np.float32) + 3:
        trial = codes_for(levels)
        weighted = weights * trial
        sum_c, sum_cc, sum_cx = total(weighted), total(weighted * trial), total(weighted * x)
        determinant = sum_w * sum_cc - sum_c * sum_c
        new_low = (sum_cc * sum_x - sum_c * sum_cx) / determinant
        new_step = (sum_w * sum_cx - sum_x * sum_c) / determinant
        new_step, new_low = np.where(new_low > 0, sum_cx / sum_cc, new_step), np.minimum(new_low, 0)
        new_error = error_of(new_step, trial, new_low)
        better = (determinant > 0) & (new_error < error) & (high > low)
        for best, new in (step, new_step), (low, new_low), (codes, trial), (error, new_error):
            np.copyto(best, new, where=better)
    return step, -low, codes


def _quantise_q2_k(x: Floats) -> tuple[Floats, Bytes]:
    blocks, groups = len(x), -(-x.shape[1] // 16)
    # The search takes cubes. Scaling by a power of two keeps them in range, and rounds nothing.
    exponent = np.frexp(np.abs(x).max(axis=1, keepdims=True))[1]
    shift = np.where(exponent > 30, exponent - 30, 0)
    # At least two columns, since numpy sums a lone one in another order.
    grouped = np.ldexp(_padded(x, 32), -shift).reshape(blocks, -1, 16)
    steps, depths, fitted = _fit_groups(np.ascontiguousarray(grouped.reshape(-1, 16).T))
    both = np.stack([steps.reshape(blocks, -1), depths.reshape(blocks, -1)], axis=1)
    tops = np.maximum(both.max(axis=2), 0) + np.float32(0)
    multiples = np.rint(_inverse(tops, 15)[..., None] * both).clip(0, 15)
    scales = np.ldexp(tops / np.float32(15), shift)

    received = np.ldexp(_as_received(scales), -shift)[..., None] * multiples
    step, depth = received[:, 0, :, None], received[:, 1, :, None]
    codes = np.rint((grouped + depth) / step).clip(0, 3)
    codes = np.where(step != 0, codes, fitted.T.reshape(grouped.shape))[:, :groups]
    runs = codes.astype(np.uint8).reshape(blocks, 2 if groups == 16 else 1, -1)
    nibbles = _pack(multiples[..., :groups].astype(np.uint8).reshape(blocks, -1), 4)
    return scales, np.concatenate([nibbles, _pack(runs, 2).reshape(blocks, -1)], axis=1)


def _restore_q2_k(scales: NDArray[np.floating], body: Bytes, count: int) -> NDArray[np.floating]:
    blocks, groups = len(body), -(-count // 16)
    both = scales[..., None] * _unpack(body[:, :groups], 4).reshape(blocks, 2, groups)
    codes = _unpack(body[:, groups:].reshape(blocks, 2 if groups == 16 else 1, -1), 2)
    x = both[:, 0, :, None] * codes.reshape(blocks, groups, 16) - both[:, 1, :, None]
    return np.asarray(x.reshape(blocks, -1)[:, :count])


_FORMATS = {
    "q8_0": _Format(32, 1, True, lambda n: n, _quantise_q8_0, _restore_q8_0),
    "q4_0": _Format(32, 1, True, lambda n: -(-n // 2), _quantise_q4_0, _restore_q4_0),
    "q2_k": _Format(256, 2, False, lambda n: 5 * -(-n // 16), _quantise_q2_k, _restore_q2_k),
}


class _Run(NamedTuple):
    """Blocks of one size in a row: the whole ones, or the short last one."""

    values: int  # in each
    size: int  # bytes in each
    columns: slice
    place: slice  # in the row's bytes
    scales: slice  # in a block's bytes
    body: slice


def _runs(form: _Format, width: int) -> list[_Run]:
    runs, column, byte = [], 0, 0
    for blocks, count in (width // form.block, form.block), (1, width % form.block):
        if blocks and count:
            scales, body = 2 * form.scales, form.body_bytes(count)
            size = scales + body
            parts = slice(scales), slice(scales, size)
            if not form.scales_first:
                parts = slice(body, size), slice(body)
            columns = slice(column, column + blocks * count)
            place = slice(byte, byte + blocks * size)
            runs.append(_Run(count, size, columns, place, *parts))
            column, byte = columns.stop, place.stop
    return runs


def row_bytes(kind: str, width: int) -> int:
    """A row's size, if all its scales fit float16."""
    return int(_runs(_FORMATS[kind], width)[-1].place.stop)


def encode(kind: str, x: Floats) -> bytes:
    """`[rows, width]` values. A block that holds an infinity or a NaN will arrive as NaNs."""
    form = _FORMATS[kind]
    runs, at_once = _runs(form, x.shape[1]), max(_CHUNK_VALUES // x.shape[1], 1)
    with np.errstate(all="ignore"):
        parts = [_encode_rows(form, runs, x[i : i + at_once]) for i in range(0, len(x), at_once)]
    return b"".join([blocks for blocks, _ in parts] + [escaped for _, escaped in parts])


def _encode_rows(form: _Format, runs: list[_Run], x: Floats) -> tuple[bytes, bytes]:
    coded, all_scales = [], []
    for run in runs:
        values = x[:, run.columns].reshape(-1, run.values)
        if np.isfinite(values).all():
            scales, body = form.quantise(values)
        else:
            finite = np.isfinite(values).all(axis=1, keepdims=True)
            scales, body = form.quantise(np.where(finite, values, np.float32(0)))
            scales = np.where(finite, scales, np.float32(np.nan))
        blocks = np.empty((len(values), run.size), np.uint8)
        blocks[:, run.scales], blocks[:, run.body] = _halves(scales).view(np.uint8), body
        coded.append(blocks.reshape(len(x), -1))
        all_scales.append(scales.reshape(len(x), -1))
    scales = np.concatenate(all_scales, axis=1)
    escaped = scales[np.isinf(_halves(scales))].astype("<f4")
    return np.concatenate(coded, axis=1).tobytes(), escaped.tobytes()


def decode(kind: str, payload: memoryview, rows: int, width: int) -> Floats:
    form = _FORMATS[kind]
    runs = _runs(form, width)
    data, rest = take(payload, "u1", rows * row_bytes(kind, width))
    data = data.reshape(rows, -1)
    blocks = [data[:, run.place].reshape(-1, run.size) for run in runs]
    stored = [b[:, run.scales].reshape(rows, -1) for b, run in zip(blocks, runs, strict=True)]
    x = np.empty((rows, width), np.float32)
    with np.errstate(all="ignore"):
        scales = _full_scales(np.concatenate(stored, axis=1).view("<f2"), rest)
        for run, block, own in zip(runs, blocks, stored, strict=True):
            mine, scales = np.split(scales, [own.shape[1] // 2], axis=1)
            values = form.restore(mine.reshape(-1, form.scales), block[:, run.body], run.values)
            if values.dtype == np.float64:
                values = values.clip(-_LARGEST, _LARGEST)
            x[:, run.columns] = values.reshape(rows, -1)
    return x


def _full_scales(halves: NDArray[np.float16], rest: memoryview) -> NDArray[np.floating]:
    """With those past float16 put back, and then as float64, in which no product overflows."""
    escaped = np.isinf(halves)
    size = 4 * np.count_nonzero(escaped)
    if len(rest) < size:
        raise WireError(f"the payload is cut off: it lacks {size - len(rest)} bytes of its scales")
    if len(rest) > size:
        raise WireError(f"the payload has {len(rest) - size} bytes more than its shape needs")
    if not size:
        return halves.astype(np.float32)
    large = np.frombuffer(rest, "<f4")
    if not (np.isfinite(large) & (_halves(large) == halves[escaped])).all():
        raise WireError("the payload's float32 scales do not match the blocks that they belong to")
    scales = halves.astype(np.float64)
    scales[escaped] = large
    return scales
