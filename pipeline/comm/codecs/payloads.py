"""Rows to a payload and back: a built-in codec or a plugin, then lz4."""

from typing import Any, NamedTuple

import lz4.block
import numpy as np

from pipeline.errors import InputError, WireError
from pipeline.params import CommParams

from .builtin import CODECS, Floats
from .datatypes import AUTO, Datatype, resolve
from .plugins import CodecContext, describe_failure

MAX_VALUES = 64 << 20  # in all the tensors of a message
_WORST_BYTES_A_VALUE = 7  # f16 with every value escaped, and a bitmap
MAX_FRAME_BYTES = MAX_VALUES * _WORST_BYTES_A_VALUE


class Place(NamedTuple):
    """Where in a run some rows belong, which only plugins are told. The default is no run."""

    layer: int | None = None
    start: int = 0  # the first row's position
    state: dict[Any, Any] | None = None


NOWHERE = Place()
_BUILT_IN = {name: resolve(name) for name in CODECS}


def received_type(text: str) -> Datatype:
    """The datatype that a peer's header names."""
    if built_in := _BUILT_IN.get(text):
        return built_in
    try:
        datatype = resolve(text)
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
    return CODECS[datatype.name].decode(memoryview(payload), rows, width)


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
    context = CodecContext(
        options=datatype.options,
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
