"""A model in one GGUF file, or split into parts of which only the first has the metadata.

gguf-py's reader maps the file and builds an object for every array element, which takes seconds
on a large vocabulary. This parser steps over arrays and decodes one only when it is asked for.
"""

import math
import re
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.block_types import BLOCKS, GGUF_TYPES
from pipeline.model.config import EMBEDDING, OUTPUT, ModelConfig
from pipeline.model.families import find_reader

from .blob import Blob, TensorInfo
from .gguf_config import GgufKeys
from .reader import Gguf
from .scheme import Scheme
from .settings import Settings
from .source import HubUnreachable, Source, missing_file
from .weights import Recipe, Recipes, Weights, check_tensor_set, plan, some_of

_MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
# Every other value type, by its code, in struct's and numpy's notation.
_SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?"}
_SCALARS |= {10: "<Q", 11: "<q", 12: "<d"}
_LENGTH = struct.Struct("<Q")
_WINDOW = 1 << 16

# A file of many gigabytes would pass any damaged count on size alone.
_MAX_ENTRIES = 1 << 20
_MAX_HEADER = 1 << 28
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.+)")
PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")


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

    def named(self, what: str, count: int, read: Callable[[str], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if (name := self.string()) in found:
                raise self.damaged(f"the {what} {name[:80]!r} appears twice")
            found[name] = read(name)
        return found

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
        if code not in GGUF_TYPES:
            raise InputError(
                f"{self.blob.label} stores {name[:80]!r} in the unknown GGUF type {code}. "
                "Use another quantisation, such as Q8_0 or Q4_0."
            )
        kind = GGUF_TYPES[code]
        block_values, block_bytes, _ = BLOCKS[kind]
        if shape[-1] % block_values:
            raise self.damaged(f"the rows of {name[:80]!r} are not whole {kind} blocks")
        return TensorInfo(kind, shape, offset, math.prod(shape) // block_values * block_bytes)


def is_gguf(blob: Blob) -> bool:
    return blob.size >= len(_MAGIC) and blob.read(0, len(_MAGIC)) == _MAGIC


def parse_gguf(blob: Blob) -> GgufFile:
    if not is_gguf(blob):
        blob.refuse_lfs_pointer()
        raise InputError(f"{blob.label} is not a GGUF file. Check the path, or download it again.")
    cursor = _Cursor(blob)
    cursor.skip(len(_MAGIC))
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

    values = cursor.named("key", key_count, cursor.value)
    entries = cursor.named("tensor", tensor_count, cursor.tensor)
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged("its alignment is not a power of two")
    data = cursor.position + -cursor.position % alignment
    tensors = {name: replace(entry, offset=data + entry.offset) for name, entry in entries.items()}
    blob.require(max((tensor.offset + tensor.size for tensor in tensors.values()), default=0))
    return GgufFile(_Metadata(blob, values), tensors)


def first_part(filename: str) -> str:
    match = PART.fullmatch(filename)
    return f"{match['stem']}-00001-of-{match['count']}.gguf" if match else filename


def open_gguf(source: Source, filename: str) -> Weights:
    """Open a model, of which `filename` is the whole or any one part."""
    parts = _read_parts(source, filename)
    first_name, first = next(iter(parts.items()))
    if first is None:
        raise missing_file(source, first_name, "the metadata that every rank needs")
    label = f"{source.label}/{first_name}"
    homes, embedding_rows = _homes(parts)
    in_layers = {name: match for name in homes if (match := _IN_LAYER.fullmatch(name))}
    architecture = first.metadata.get("general.architecture")
    suffixes = {in_layers[name][2] if name in in_layers else name for name in homes}
    keys = GgufKeys(
        first.metadata, label, f"{architecture}.", suffixes, embedding_rows=embedding_rows
    )
    reader = find_reader(Gguf, architecture, keys)
    config = reader.config(keys)

    unseen = tuple(shard for shard, part in parts.items() if part is None)
    total = Settings(first.metadata, label).integer("split.tensors.count", len(homes), low=0)
    recipes, missing = plan(reader, config, _finder(homes, config, suffixes if unseen else set()))
    optional = {OUTPUT: missing.pop(OUTPUT)} if OUTPUT in missing else {}
    for name in reader.rope_tensors:
        absent = missing if reader.needs_rope_tensors else optional
        (recipes if name in homes else absent)[name] = Recipe((name,))
    drafts = range(config.layers, config.layers + keys.draft_layers)
    run = [name for name in homes if name not in in_layers or int(in_layers[name][1]) not in drafts]
    scheme = _scheme(parts, homes, recipes)
    run = scheme.weights_among(run)
    if unseen and scheme.sides:  # a weight whose scale is in one would seem to have none
        raise InputError(
            f"{label} is in NVFP4, and so needs all its parts. Fetch {some_of(unseen)}."
        )
    if unseen:
        # Tensors that are not run cannot be counted, and then only the output matrix is guessed.
        countable = not drafts and not any(re.fullmatch(reader.skipped, name) for name in homes)
        optional = {name: optional[name] for name in optional if countable or name == OUTPUT}
        recipes, missing = recipes | missing, {}
        _assume_unseen(homes, recipes, optional, total)
        if len(homes) > total or (len(homes) < total and countable):
            check_tensor_set(run, recipes, missing, reader, label)  # the likelier cause
            raise InputError(
                f"The parts of {label} that are here do not show which tensors the model has. "
                f"Fetch those with this rank's layers, from among {some_of(unseen)}."
            )
    check_tensor_set(run, recipes, missing, reader, label)
    if len(homes) != total and len(parts) > 1 and not unseen:
        raise _mixed_parts(f"{label} counts {total} tensors, but its parts hold {len(homes)}")
    return Weights(
        *("gguf", source, reader, config, recipes, homes, _tensors, first.metadata, unseen),
        scheme=scheme,
    )


def _scheme(
    parts: Mapping[str, GgufFile | None], names: Collection[str], recipes: Recipes
) -> Scheme:
    """An NVFP4 weight may have a `.scale`, unless the family reads that as a tensor of its own."""
    used, sides = {stored for recipe in recipes.values() for stored in recipe.sources}, {}
    for part in filter(None, parts.values()):
        for name in (name for name, tensor in part.tensors.items() if tensor.type == "NVFP4"):
            scale = name.removesuffix(".weight") + ".scale"
            sides[name] = (scale,) if scale in names and scale not in used else ()
    return Scheme("gguf", sides=sides) if sides else Scheme()


def _homes(parts: Mapping[str, GgufFile | None]) -> tuple[dict[str, str | None], int]:
    """The part that holds each tensor, and the embedding's rows or 0."""
    homes: dict[str, str | None] = {}
    embedding_rows = 0
    for shard, part in parts.items():
        for name, tensor in part.tensors.items() if part else ():
            if name in homes:
                raise _mixed_parts(f"{name[:80]} is in both {homes[name]} and {shard}")
            homes[name] = shard
            if name == EMBEDDING:
                embedding_rows = tensor.shape[0]
    return homes, embedding_rows


def _finder(
    homes: Collection[str], config: ModelConfig, elsewhere: set[str]
) -> Callable[[str], str | None]:
    """Absent parts are taken to hold for their layers what other layers have `elsewhere`.

    A name that the config asks for needs no such evidence, and may mean another thing in another
    kind of layer. Only biases can be asked for and still be absent.
    """
    asked = {name for block in config.blocks for name in block.tensors(config.hidden)}
    assumed = {name for name in elsewhere if name not in asked or name.endswith(".bias")}

    def find(name: str) -> str | None:
        match = _IN_LAYER.fullmatch(name)
        return name if name in homes or (match and match[2] in assumed) else None

    return find


def _tensors(blob: Blob) -> Mapping[str, TensorInfo]:
    return parse_gguf(blob).tensors


def _read_parts(source: Source, filename: str) -> dict[str, GgufFile | None]:
    """Every part's header in order, or None where it is out of reach."""
    match = PART.fullmatch(filename)
    blob = source.peek(filename)
    if blob is None:
        raise missing_file(source, filename, "the metadata that every rank needs")
    given = parse_gguf(blob)
    count = Settings(given.metadata, blob.label).integer("split.count", 0, low=0, high=99999)
    if count <= 1:
        return {filename: given}
    if not match or int(match["count"]) != count or not 1 <= int(match["number"]) <= count:
        raise InputError(
            f"{blob.label} is one of {count} parts, which are found by their names. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    parts: dict[str, GgufFile | None] = {}
    for index in range(count):
        name = f"{match['stem']}-{index + 1:05}-of-{count:05}.gguf"
        part = parts[name] = given if name == filename else _read_part(source, name)
        said = part and (part.metadata.get("split.no"), part.metadata.get("split.count"))
        if said and said != (index, count):
            raise _mixed_parts(f"{name} in {source.label} is not part {index + 1} of {count}")
    return parts


def _read_part(source: Source, filename: str) -> GgufFile | None:
    try:
        blob = source.peek(filename)
        return None if blob is None or blob.is_lfs_pointer() else parse_gguf(blob)
    except HubUnreachable:  # the parts on disk may be all that this rank needs
        return None


def _mixed_parts(what: str) -> InputError:
    return InputError(f"{what}. The parts are from different splits; download them again.")


def _assume_unseen(
    homes: dict[str, str | None], recipes: Recipes, optional: Recipes, total: int
) -> None:
    """Add what the absent parts must hold, and as many optional tensors as `total` leaves room for.

    When one tensor is left over, it is taken for the output matrix rather than for `rope_freqs`,
    which llama.cpp writes ahead of the layers. A wrong guess cannot give wrong text: the head
    then asks for the absent parts, and with them it knows the tensor set that workers must match.
    """
    for recipe in recipes.values():
        for stored in recipe.sources:
            homes.setdefault(stored, None)
    for name in list(optional)[: max(0, total - len(homes))]:
        recipes[name], homes[name] = optional[name], None
