"""A layer's state as bytes that any backend can load. docs/state.md gives the format."""

import struct
import zlib

from ...errors import StateError
from ...params import MAX_CONTEXT
from .layer import Extent, LayerState, Layout

VERSION = 1
_MAGIC = b"PRSTATE\0"
_SHAPE = 8
# magic, version, layer, kind, number type, shape, extent
_HEADER = struct.Struct(f"<8sII8s8s{_SHAPE}I3I")
_CHECKSUM = struct.Struct("<I")


def dump_layer(layer: int, state: LayerState) -> bytes:
    kind, number_type, shape = _padded(state.layout)
    extent, parts = state.dump()
    header = _HEADER.pack(
        _MAGIC, VERSION, layer, kind.encode(), number_type.encode(), *shape, *extent
    )
    checksum = zlib.crc32(header)
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([header, *parts, _CHECKSUM.pack(checksum)])


def check_layer(layer: int, state: LayerState, dump: bytes) -> tuple[Extent, memoryview]:
    """The arguments for `state.load`, if the dump fits it. Nothing is allocated."""

    def refuse(cause: str) -> StateError:
        return StateError(f"the saved state of layer {layer} {cause}")

    if not dump.startswith(_MAGIC) or len(dump) < _HEADER.size + _CHECKSUM.size:
        raise refuse("is cut short, or is something else")
    _, version, saved_layer, kind, number_type, *numbers = _HEADER.unpack_from(dump)
    if version != VERSION:
        raise refuse(f"has format version {version}, and this release reads {VERSION}")
    covered = memoryview(dump)[: -_CHECKSUM.size]
    if (zlib.crc32(covered),) != _CHECKSUM.unpack_from(dump, len(covered)):
        raise refuse("is damaged: its checksum does not match")
    if saved_layer != layer:
        raise refuse(f"is that of layer {saved_layer}")
    saved = Layout(_text(kind), _text(number_type), tuple(numbers[:_SHAPE]))
    labels = ("kind", "cache type", "shape")
    for label, theirs, ours in zip(labels, saved, _padded(state.layout), strict=True):
        if theirs != ours:
            raise refuse(f"has the {label} {theirs!r}, where this layer has {ours!r}")

    extent, data = Extent(*numbers[_SHAPE:]), covered[_HEADER.size :]
    in_order = extent.first <= extent.committed <= extent.length <= MAX_CONTEXT
    size = state.dump_bytes(extent) if in_order else None
    if size is None:
        raise refuse(f"has impossible positions: {tuple(extent)}")
    if size != len(data):
        raise refuse(f"has {len(data)} bytes of values, where its positions need {size}")
    return extent, data


def _padded(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape + (0,) * (_SHAPE - len(layout.shape)))


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode("latin-1")
