"""The header of one GGUF file: its metadata, and where each tensor lies.

gguf-py's reader maps the file and builds an object for every array element, which takes seconds
on a large vocabulary. This one steps over arrays and decodes one only when it is asked for.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from pipeline.errors import InputError

from .blob import Blob, TensorInfo

MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
# Every other value type, by its code, in struct's and numpy's notation.
_SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?"}
_SCALARS |= {10: "<Q", 11: "<q", 12: "<d"}
_LENGTH = struct.Struct("<Q")
_WINDOW = 1 << 16

# A file of many gigabytes would pass any damaged count on size alone.
_MAX_ENTRIES = 1 << 20
_MAX_HEADER = 1 << 28


class _Array(NamedTuple):
    """An array that is still in the file, at bytes [start, stop)."""

    kind: int
    length: int
    start: int
    stop: int


class _Metadata(Mapping[str, Any]):
    """A GGUF file's metadata. Arrays are read at each look-up, so none stays in memory."""

    def __init__(self, blob: Blob, values: dict[str, Any]) -> None:
        self._blob = blob
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if not isinstance(value, _Array):
            return value
        data = self._blob.read(value.start, value.stop - value.start)
        if value.kind != _STRING:
            return np.frombuffer(data, _SCALARS[value.kind]).tolist()
        strings, stop = [], 0
        for _ in range(value.length):
            start = stop + 8
            stop = start + _LENGTH.unpack_from(data, stop)[0]
            strings.append(data[start:stop].decode(errors="replace"))
        return strings

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class GgufFile:
    """The parsed header of a GGUF file."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]


class _Cursor:
    """Walks a header through a small window, checking every step against the file's size."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.position = 0
        self._window = b""
        self._window_start = 0

    def damaged(self, why: str) -> InputError:
        return InputError(f"{self.blob.label} is damaged: {why}. Download it again.")

    def require(self, count: int) -> None:
        self.blob.require(self.position + count)
        if self.position + count > _MAX_HEADER:
            raise self.damaged(f"its header claims more than {_MAX_HEADER >> 20} MiB")

    def skip(self, count: int) -> None:
        self.require(count)
        self.position += count

    def take(self, count: int) -> bytes:
        start = self.position
        self.skip(count)
        if self.position > self._window_start + len(self._window):
            self._window = self.blob.read(start, min(max(count, _WINDOW), self.blob.size - start))
            self._window_start = start
        return self._window[start - self._window_start : self.position - self._window_start]

    def scalar(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def string(self) -> str:
        return self.take(self.scalar("<Q")).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        self.require(8 * count)
        while count:
            self.skip(self.scalar("<Q"))  # moves the window when it has to
            count -= 1
            # The hot loop: every further string whose length lies inside the window.
            window, unpack = self._window, _LENGTH.unpack_from
            at, last = self.position - self._window_start, len(window) - 8
            while count and at <= last:
                at += 8 + unpack(window, at)[0]
                count -= 1
            self.skip(self._window_start + at - self.position)

    def value(self, key: str) -> Any:
        kind = self.scalar("<I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(self._layout(key, kind))
        kind, length = self.scalar("<I"), self.scalar("<Q")
        start = self.position
        if kind == _STRING:
            self.skip_strings(length)
        else:
            self.skip(length * struct.calcsize(self._layout(key, kind)))
        return _Array(kind, length, start, self.position)

    def _layout(self, key: str, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"{key[:80]!r} has the unknown value type {kind}")
        return _SCALARS[kind]

    def tensor(self, name: str) -> TensorInfo:
        """The next tensor's entry. Its offset counts from the end of the padded header."""
        dimensions = self.scalar("<I")
        if not 1 <= dimensions <= 4:
            raise self.damaged(f"tensor {name[:80]!r} has {dimensions} dimensions")
        shape = tuple(reversed([self.scalar("<Q") for _ in range(dimensions)]))
        code, offset = self.scalar("<I"), self.scalar("<Q")
        if code not in GGML_QUANT_SIZES:
            raise InputError(
                f"{self.blob.label} stores {name[:80]!r} in the unknown GGUF type {code}. "
                "Use another quantisation, such as Q8_0 or Q4_0."
            )
        kind = GGMLQuantizationType(code)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block_values:
            raise self.damaged(f"the rows of {name[:80]!r} are not whole {kind.name} blocks")
        return TensorInfo(kind.name, shape, offset, math.prod(shape) // block_values * block_bytes)


def is_gguf(blob: Blob) -> bool:
    return blob.size >= len(MAGIC) and blob.read(0, len(MAGIC)) == MAGIC


def parse_gguf(blob: Blob) -> GgufFile:
    if not is_gguf(blob):
        blob.refuse_lfs_pointer()
        raise InputError(f"{blob.label} is not a GGUF file. Check the path, or download it again.")
    cursor = _Cursor(blob)
    cursor.skip(len(MAGIC))
    version = cursor.scalar("<I")
    if version not in (2, 3):
        found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise InputError(
            f"{blob.label} is {found}; only little-endian versions 2 and 3 are read. "
            "Convert the model again."
        )
    tensor_count, key_count = cursor.scalar("<Q"), cursor.scalar("<Q")
    cursor.require(32 * tensor_count + 13 * key_count)  # the smallest entry of each kind
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise cursor.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")

    values: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in values:
            raise cursor.damaged(f"the key {key[:80]!r} appears twice")
        values[key] = cursor.value(key)
    entries: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        name = cursor.string()
        if name in entries:
            raise cursor.damaged(f"the tensor {name[:80]!r} appears twice")
        entries[name] = cursor.tensor(name)

    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged("its alignment is not a power of two")
    data = cursor.position + -cursor.position % alignment
    tensors = {
        name: TensorInfo(entry.type, entry.shape, data + entry.offset, entry.size)
        for name, entry in entries.items()
    }
    blob.require(max((tensor.offset + tensor.size for tensor in tensors.values()), default=0))
    return GgufFile(_Metadata(blob, values), tensors)
