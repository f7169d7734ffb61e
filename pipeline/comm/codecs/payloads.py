"""Rows to a payload and back: a built-in codec or a plugin, then lz4.

A built-in codec codes `[rows, width]` float32 values, each row on its own. docs/protocol.md gives
the payloads byte by byte.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import lz4.block
import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError, WireError
from pipeline.params import CommParams

from . import blocks, calibration, rotated, shaped
from .datatypes import AUTO, SHAPED, CodecContext, Datatype, describe_failure, is_shaped, resolve
from .statistics import Statistics
from .take import take, take_all

Floats = NDArray[np.float32]
MAX_VALUES = 64 << 20  # in all the tensors of a message
_WORST_BYTES_A_VALUE = 7  # f16 with every value escaped, and a bitmap
MAX_FRAME_BYTES = MAX_VALUES * _WORST_BYTES_A_VALUE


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


class Place(NamedTuple):
    """Where in a run some rows belong, for plugins and `shaped`. The default is no run."""

    layer: int | None = None
    start: int = 0  # the first row's position
    state: dict[Any, Any] | None = None
    statistics: Statistics | None = None  # of the rows at this cut


NOWHERE = Place()
_BUILT_IN = {name: resolve(name) for name in CODECS}
_shaped_type = lru_cache(maxsize=32)(resolve)


def received_type(text: str) -> Datatype:
    """The datatype that a peer's header names."""
    if built_in := _BUILT_IN.get(text):
        return built_in
    try:
        datatype = _shaped_type(text) if is_shaped(text) else resolve(text)
    except InputError as error:
        raise WireError(f"this side knows only its own datatypes: {error}") from None
    if datatype.name == AUTO:
        raise WireError("auto is a way to choose a datatype, and nothing travels as it")
    return datatype


def encode(
    datatype: Datatype, x: Floats, comm: CommParams, place: Place = NOWHERE
) -> tuple[bytes, int]:
    """The payload of contiguous `[rows, width]`, and its size before lz4, or 0 without lz4."""
    if datatype.plugin:
        payload = _plugin_encode(datatype, x, place)
    elif datatype.name == SHAPED:
        payload = shaped.encode(datatype.options["bits"], place.statistics, x)
    else:
        payload = CODECS[datatype.name].encode(x, comm)
    size = len(payload)
    if size > MAX_FRAME_BYTES:
        raise WireError(f"{datatype.name} made {size} bytes, and the limit is {MAX_FRAME_BYTES}")
    if comm.compress == "lz4" and size <= _lz4_limit(x.size):
        squeezed = lz4.block.compress(payload, store_size=False)
        if len(squeezed) < size:
            return squeezed, size
    return payload, 0


def decode(
    datatype: Datatype, payload: bytes, size: int, rows: int, width: int, place: Place = NOWHERE
) -> Floats:
    """The reverse of `encode`, as an array that the caller may write to."""
    if size:
        if not 0 < size <= min(255 * len(payload), _lz4_limit(rows * width)):
            raise WireError(f"its {len(payload)} bytes of lz4 cannot hold the {size} claimed")
        try:
            payload = lz4.block.decompress(payload, uncompressed_size=size)
        except lz4.block.LZ4BlockError:
            raise WireError("its lz4 data is damaged") from None
    if datatype.plugin:
        return _plugin_decode(datatype, payload, rows, width, place)
    if datatype.name == SHAPED:
        bits = datatype.options["bits"]
        return shaped.decode(bits, place.statistics, memoryview(payload), rows, width)
    return CODECS[datatype.name].decode(memoryview(payload), rows, width)


def row_bytes(entry: str, width: int, comm: CommParams) -> int:
    """The size of an ordinary row, before lz4. A plugin's is taken to be that of f32."""
    if is_shaped(entry):
        return shaped.row_bytes(_shaped_type(entry).options["bits"], width)
    row = np.linspace(-1, 1, width, dtype=np.float32)[None]
    return len(CODECS.get(entry, _F32).encode(row, comm))


def _lz4_limit(values: int) -> int:
    """What a receiver will unpack. A larger payload goes without lz4."""
    return 4 + values * _WORST_BYTES_A_VALUE


def _plugin_encode(datatype: Datatype, x: Floats, place: Place) -> bytes:
    payload = _call(datatype, "encode", x.copy(), len(x), x.shape[1], place)  # its own to keep
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise WireError(
            f"the codec {datatype.name!r} returned {type(payload).__name__} from encode, "
            "where bytes are due"
        )
    return bytes(payload)


def _plugin_decode(
    datatype: Datatype, payload: bytes, rows: int, width: int, place: Place
) -> Floats:
    x = _call(datatype, "decode", payload, rows, width, place)
    if not isinstance(x, np.ndarray):
        problem = type(x).__name__
    elif x.dtype.kind != "f" or x.shape != (rows, width):
        problem = f"{x.dtype} of shape {x.shape}"
    else:
        x = np.array(x, np.float32, order="C")  # a copy, since the plugin may keep the original
        if place.layer is None or np.isfinite(x).all():  # a ring sends only finite values
            return x
        problem = "a NaN or an infinity"
    raise WireError(
        f"the codec {datatype.name!r} returned {problem} from decode, where a numpy array of "
        f"finite floats of shape {(rows, width)} is due"
    )


def _call(datatype: Datatype, step: str, data: object, rows: int, width: int, place: Place) -> Any:
    assert datatype.plugin
    options = dict(datatype.options)
    for key in (key for key, option in datatype.plugin.options.items() if option.is_file):
        try:
            options[key] = calibration.content(options[key])
        except InputError as error:
            raise WireError(f"the codec {datatype.name!r} cannot {step}: {error}") from None
    context = CodecContext(
        options=MappingProxyType(options),
        layer=place.layer,
        positions=np.arange(place.start, place.start + rows, dtype=np.int64),
        rows=rows,
        width=width,
        state={} if datatype.stateful and place.state is None else place.state,
    )
    try:
        return getattr(datatype.plugin, step)(data, context)
    except (Exception, SystemExit) as error:
        reason = describe_failure(error)
        raise WireError(f"the codec {datatype.name!r} failed in {step}: {reason}") from error
