"""A layer's state as bytes that any backend can load. docs/formats.md gives the format."""

import struct
import zlib

from pipeline.errors import StateError
from pipeline.params import MAX_CONTEXT

from .layer import Extent, LayerState, Layout

VERSION = 1
_MAGIC = b"PRSTATE\0"
_SHAPE = 8
# magic, version, layer, kind, number type, shape, extent
_HEADER = struct.Struct(f"<8sII8s8s{_SHAPE}I3I")
_CHECKSUM = struct.Struct("<I")
HEAD_BYTES = _HEADER.size


def dump_layer(layer: int, state: LayerState) -> bytearray:
    kind, number_type, shape = _padded(state.layout)
    extent, parts = state.dump()
    header = _HEADER.pack(
        _MAGIC, VERSION, layer, kind.encode(), number_type.encode(), *shape, *extent
    )
    checksum = zlib.crc32(header)
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return bytearray().join([header, *parts, _CHECKSUM.pack(checksum)])


def check_layer(
    layer: int, state: LayerState, dump: bytes | bytearray
) -> tuple[Extent, memoryview]:
    """The arguments for `state.load`, if the dump fits it. Nothing is allocated."""
    _check_form(layer, dump, len(dump))
    covered = memoryview(dump)[: -_CHECKSUM.size]
    if (zlib.crc32(covered),) != _CHECKSUM.unpack_from(dump, len(covered)):
        raise _refusal(layer, "is damaged: its checksum does not match")
    return check_head(layer, state, dump, len(dump)), covered[HEAD_BYTES:]


def check_head(layer: int, state: LayerState, start: bytes | bytearray, size: int) -> Extent:
    """All that the start of a dump of `size` bytes shows, before the rest is taken in."""
    saved, extent = read_head(layer, start, size)
    labels = ("kind", "cache type", "shape")
    for label, theirs, ours in zip(labels, saved, _padded(state.layout), strict=True):
        if theirs != ours:
            raise _refusal(layer, f"has the {label} {theirs!r}, where this layer has {ours!r}")
    needed, held = state.dump_bytes(extent), size - HEAD_BYTES - _CHECKSUM.size
    if needed is None:
        raise _refusal(layer, f"has impossible positions: {tuple(extent)}")
    if needed != held:
        raise _refusal(layer, f"has {held} bytes of values, where its positions need {needed}")
    return extent


def read_head(layer: int, start: bytes | bytearray, size: int) -> tuple[Layout, Extent]:
    _check_form(layer, start, size)
    _, _, saved_layer, kind, number_type, *numbers = _HEADER.unpack_from(start)
    if saved_layer != layer:
        raise _refusal(layer, f"is that of layer {saved_layer}")
    extent = Extent(*numbers[_SHAPE:])
    if not extent.first <= extent.committed <= extent.length <= MAX_CONTEXT:
        raise _refusal(layer, f"has impossible positions: {tuple(extent)}")
    return Layout(_text(kind), _text(number_type), tuple(numbers[:_SHAPE])), extent


def _check_form(layer: int, start: bytes | bytearray, size: int) -> None:
    if not start.startswith(_MAGIC) or min(len(start), size - _CHECKSUM.size) < HEAD_BYTES:
        raise _refusal(layer, "is cut short, or is something else")
    if (version := _HEADER.unpack_from(start)[1]) != VERSION:
        raise _refusal(layer, f"has format version {version}, and this release reads {VERSION}")


def _refusal(layer: int, cause: str) -> StateError:
    return StateError(f"the saved state of layer {layer} {cause}")


def _padded(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape + (0,) * (_SHAPE - len(layout.shape)))


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode("latin-1")
