"""All that a rank with no model file needs to read tensors out of cache entries.

An entry is the stored bytes of a tensor's pieces, end to end, and is named by their digest.
Tensors that are cut from one fused tensor share its entry. The receiver applies the family's own
rules to those bytes, so it arrives at the same bits as a rank with the file.
"""

import hashlib
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from msgspec import Raw, structs

from pipeline.cluster.protocol import StoredPiece, StoredScheme, TensorList
from pipeline.comm import schema
from pipeline.comm.wire import MAX_HEADER_BYTES
from pipeline.errors import InputError, WireError
from pipeline.kernels.block_types import BLOCKS, Block
from pipeline.kernels.interface import Bytes
from pipeline.model.checkpoint import Checkpoint, as_matrix
from pipeline.model.config import EMBEDDING, OUTPUT, ModelConfig, Shape
from pipeline.model.config.plain import from_plain, to_plain
from pipeline.model.families import all_readers
from pipeline.model.files.blob import TensorInfo, read_range
from pipeline.model.files.reader import Gguf, Reader
from pipeline.model.files.safetensors_model import VALUE_BYTES
from pipeline.model.files.scheme import Scheme
from pipeline.model.files.source import Folder
from pipeline.model.files.tensor import Tensor, in_file, row_bytes
from pipeline.model.files.weights import Recipe, Weights, all_ways
from pipeline.model.lora.adapters import Adapters
from pipeline.model.manifest import hash_tensors, model_hash
from pipeline.model.slices import Index
from pipeline.progress import Progress
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

_READ_BYTES = 1 << 20  # at a time, so that a piece is in memory only once
_Entries: TypeAlias = dict[tuple[str, ...], tuple[str, list[StoredPiece]]]  # by the pieces' names


class Contents(NamedTuple):
    """An entry's bytes, on the side that has the model."""

    size: int
    read: Callable[[int, int], Iterator[Bytes]]  # so many bytes from an offset on, in parts


class Cut(NamedTuple):
    """What a rank needs in place of some stored matrices. Each is sent as an entry of its own."""

    rows: Mapping[str, Index] = MappingProxyType({})  # that a member of a group has
    quant: str | None = None


WHOLE = Cut()


class Entry(NamedTuple):
    """One file of the cache."""

    digest: str
    pieces: dict[str, TensorInfo]  # by stored name, in order, with offsets within the entry

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces.values())


def make_listing(
    checkpoint: Checkpoint,
    names: list[str],
    cut: Cut = WHOLE,
    check: Callable[[], None] = lambda: None,
) -> tuple[bytes, dict[str, Contents]]:
    """The listing of these tensors, and each entry's contents by its digest."""
    checkpoint.fetch(names)  # only then are the recipes more than guesses
    checkpoint.keep_copies(names, cut.quant, check)
    made = {
        name: tensor
        for name in names
        if name in cut.rows or cut.quant
        if (tensor := checkpoint.loaded(name, cut.quant, cut.rows.get(name))).is_converted
        or name in cut.rows
    }
    slices = [_slice(name, tensor, cut) for name, tensor in made.items()]
    names = [name for name in names if name not in made]
    digests = hash_tensors(checkpoint, names)
    entries: _Entries = {}
    contents = {}
    for name in names:
        stored, digest = tuple(checkpoint.piece_names(name)), digests[name]["sha256"]
        places = checkpoint.pieces(name)
        contents[digest] = Contents(sum(at.size for _, at in places), partial(_in_files, places))
        pieces = zip(stored, places, strict=True)
        entries[stored] = digest, [(key, at.type, at.shape, at.size) for key, (_, at) in pieces]
    for (piece, own), digest in zip(slices, _digests(checkpoint, slices, check), strict=True):
        entries[piece[:1]], contents[digest] = (digest, [piece]), own
    return _encoded(checkpoint, names, entries), contents


def list_adapters(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], check: Callable[[], None]
) -> tuple[bytes, dict[str, Contents]]:
    """The same for some of its adapters' tensors. A member of a group cuts its own rows."""
    slices = [_slice(name, tensor, WHOLE) for name, tensor in tensors.items()]
    listed = list(zip(slices, _digests(checkpoint, slices, check), strict=True))
    entries: _Entries = {piece[:1]: (digest, [piece]) for (piece, _), digest in listed}
    return _encoded(checkpoint, [], entries), {digest: own for (_, own), digest in listed}


def _encoded(checkpoint: Checkpoint, names: list[str], entries: _Entries) -> bytes:
    weights = checkpoint.weights
    recipes, scheme = weights.recipes, weights.scheme
    sides = {key: scheme.sides[key] for stored in entries for key in stored if key in scheme.sides}
    listing = TensorList(
        name=checkpoint.name,
        reader=_reader_name(weights.reader),
        config=Raw(schema.encode(to_plain(checkpoint.config))),
        tensors=tuple(name for name in recipes if name != OUTPUT or checkpoint.has(name)),
        recipes={name: (key_for(*recipes[name].way), recipes[name].sources) for name in names},
        entries=list(entries.values()),
        scheme=StoredScheme(
            method=scheme.method, widths=scheme.widths, block=scheme.block, sides=sides
        ),
    )
    return schema.encode(listing)


def _in_files(places: list[tuple[Path, TensorInfo]], offset: int, count: int) -> Iterator[Bytes]:
    for path, piece in places:
        stop = min(offset + count, piece.size)
        for start in range(max(offset, 0), stop, _READ_BYTES):
            yield read_range(path, piece.offset + start, min(stop - start, _READ_BYTES))
        offset -= piece.size


def _made_name(name: str, rows: Index | None, is_converted: bool, quant: str | None) -> str:
    part = "" if rows is None else f" rows {key_for(rows.astype('<i8').tobytes())}"
    return f"{name}{part} as {(quant or 'loaded') if is_converted else 'stored'}"


def _slice(name: str, tensor: Tensor, cut: Cut) -> tuple[StoredPiece, Contents]:
    matrix = as_matrix(name, tensor)
    size = row_bytes(matrix.type, matrix.columns)

    def read(offset: int, count: int) -> Iterator[Bytes]:
        stop, step = -(-(offset + count) // size), max(_READ_BYTES // size, 1)
        for first in range(offset // size, stop, step):
            data, start = matrix.read(first, min(first + step, stop)).ravel(), first * size
            yield data[max(offset - start, 0) : offset + count - start]

    stored = _made_name(name, cut.rows.get(name), tensor.is_converted, cut.quant)
    piece = stored, matrix.type, tensor.shape, matrix.rows * size
    return piece, Contents(piece[-1], read)


def _digests(
    checkpoint: Checkpoint, slices: list[tuple[StoredPiece, Contents]], check: Callable[[], None]
) -> list[str]:
    """They are kept, so that a worker that has its slices costs the head no reading."""
    if not slices:
        return []
    path = cache_folder("slices") / key_for(model_hash(checkpoint), [one for one, _ in slices])
    if known := load_record(path):
        return known.decode().split()
    digests = []
    with Progress("hashing a worker's part", sum(one.size for _, one in slices)) as progress:
        for _, contents in slices:
            check()
            digest = hashlib.sha256()
            for data in contents.read(0, contents.size):
                digest.update(data.data)
                progress.advance(len(data))
            digests.append(digest.hexdigest())
    save_record(path, " ".join(digests).encode())
    return digests


@dataclass(frozen=True)
class Listing:
    """A TensorList that has been checked against this version's readers."""

    name: str
    reader: Reader[Any]
    config: ModelConfig
    tensors: tuple[str, ...]  # all that the model has
    recipes: dict[str, Recipe]  # those that are listed
    entries: list[Entry]
    scheme: Scheme

    @classmethod
    def parse(cls, payload: bytes) -> "Listing":
        sent = schema.decode(payload, TensorList)
        if len(sent.config) > MAX_HEADER_BYTES:
            raise _malformed("its config")
        config = from_plain(schema.decode(sent.config, dict))
        reader = next((one for one in all_readers() if _reader_name(one) == sent.reader), None)
        if reader is None:
            raise WireError(f"this version cannot read {sent.reader!r:.80}. Upgrade it.")
        entries = [_entry(digest, pieces) for digest, pieces in sent.entries]
        sizes = sizes_of(entries)
        if any(sizes[entry.digest] != entry.size for entry in entries):
            raise _malformed("its entries")
        recipes = _recipes(sent, reader, config)
        scheme = Scheme(**structs.asdict(sent.scheme)) if sent.scheme else Scheme()
        needed = {source for recipe in recipes.values() for source in recipe.sources}
        if not needed.union(*scheme.sides.values()) <= {
            n for entry in entries for n in entry.pieces
        }:
            raise _malformed("a tensor with no entry")
        return cls(sent.name[:200], reader, config, sent.tensors, recipes, entries, scheme)

    def after(self, earlier: "Listing") -> "Listing":
        """With the tensors of an earlier listing of the same model as well."""
        entries = {tuple(entry.pieces): entry for entry in earlier.entries + self.entries}
        return replace(
            self,
            recipes=earlier.recipes | self.recipes,
            entries=list(entries.values()),
            scheme=replace(self.scheme, sides={**earlier.scheme.sides, **self.scheme.sides}),
        )


class Received(Checkpoint):
    """A checkpoint that reads from the cache. `claim` gives an entry's file, and keeps it there."""

    def __init__(self, listing: Listing, folder: Path, claim: Callable[[Entry], Path]) -> None:
        self._claim = claim
        self._entries = {stored: entry for entry in listing.entries for stored in entry.pieces}
        self._paths: dict[str, Path] = {}
        absent = {name: Recipe((name,)) for name in listing.tensors}
        homes: dict[str, str | None] = dict.fromkeys(absent)
        homes |= {stored: entry.digest for stored, entry in self._entries.items()}
        weights = Weights(
            "gguf" if isinstance(listing.reader, Gguf) else "safetensors",
            Folder(folder),
            listing.reader,
            listing.config,
            absent | listing.recipes,
            homes,
            lambda blob: {},  # an entry has no header
            scheme=listing.scheme,
        )
        super().__init__(listing.name, weights, lambda: weights)

    def loaded(self, name: str, quant: str | None, rows: Index | None = None) -> Tensor:
        for is_converted in True, False:
            if (stored := _made_name(name, rows, is_converted, quant)) in self._entries:
                tensor, shape = in_file(name, *self._find(name, stored)), self._shapes[name]
                tensor.require_weights()
                if rows is not None:
                    shape = (*(shape[:1] if "_exps." in name else ()), len(rows), shape[-1])
                return replace(tensor.fitted(shape), is_converted=is_converted)
        return super().loaded(name, quant, rows)

    def as_adapters(self, digest: str) -> Adapters:
        """What `list_adapters` listed. An entry is claimed only once it is read."""

        def read(stored: str, start: int, stop: int) -> Bytes:
            return in_file(stored, *self._find(stored, stored)).read(start, stop)

        tensors = {}
        for stored, entry in self._entries.items():
            name, piece = stored.partition(" ")[0], entry.pieces[stored]
            tensors[name] = Tensor(name, piece.type, piece.shape or (1,), partial(read, stored))
        return Adapters(tensors, digest)

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        layers = map(self.config.layer_tensors, range(self.config.layers))
        return dict(ChainMap(self.config.end_tensors(), *layers))

    def files(self, name: str) -> list[Path]:
        stored = [one for one in self.piece_names(name) if one in self._entries]
        made = [one for one in self._entries if one.startswith(f"{name} ")]
        used = [one for one in made if self._entries[one].digest in self._paths]
        return sorted({self._find(name, one)[0] for one in used or stored})

    def _peek(self, stored: str) -> TensorInfo | None:
        return self._entries[stored].pieces[stored] if stored in self._entries else None

    def is_on_disk(self, name: str) -> bool:
        return bool(self.shards(name))

    def _version(self, path: Path) -> None:
        """An entry is verified when it is claimed, and only ever replaced by an equal one."""

    def _refuse_gaps(self, name: str) -> None:
        """The sender has done that."""

    def _find(self, name: str, stored: str) -> tuple[Path, TensorInfo]:
        entry = self._entries.get(stored)
        if entry is None:
            raise InputError(f"This rank has no model, and has not been sent {name}.")
        if entry.digest not in self._paths:
            self._paths[entry.digest] = self._claim(entry)
        return self._paths[entry.digest], entry.pieces[stored]


def _reader_name(reader: Reader[Any]) -> str:
    """Two readers of one name differ in whether they have a condition."""
    return f"{type(reader).__name__.lower()} {reader.name}{' variant' if reader.when else ''}"


def _recipes(sent: TensorList, reader: Reader[Any], config: ModelConfig) -> dict[str, Recipe]:
    known = {name: (shape, ways) for name, shape, ways in all_ways(reader, config)}
    known[EMBEDDING][1].extend(known[OUTPUT][1])  # tied weights may be stored under either name
    recipes = {}
    for name, (key, sources) in sent.recipes.items():
        shape, ways = known.get(name, (None, []))
        way = next((way for way in ways if key_for(*way.sources) == key), None)
        if name in reader.rope_tensors and len(sources) == 1:
            recipes[name] = Recipe(sources)
        elif way and len(way.sources) == len(sources):
            recipes[name] = Recipe(sources, way.make, shape, way.sources)
        else:
            raise _malformed(f"the recipe of {name!r:.80}")
    return recipes


def _entry(digest: str, listed: list[StoredPiece]) -> Entry:
    pieces, offset = {}, 0
    for name, kind, shape, size in listed:
        block = Block(1, VALUE_BYTES[kind]) if kind in VALUE_BYTES else BLOCKS.get(kind)
        if block is None:
            raise InputError(f"{name!r:.120} is stored as {kind!r:.20}, which is not supported.")
        columns = shape[-1] if shape else 1
        if math.prod(shape[:-1]) * block.row_bytes(columns) != size or columns % block.columns:
            raise _malformed("the size of a tensor")
        if name in pieces:
            raise _malformed("an entry")
        pieces[name] = TensorInfo(kind, shape, offset, size)
        offset += size
    return Entry(digest, pieces)


def _malformed(where: str) -> WireError:
    return WireError(
        f"the list of tensors is malformed in {where}. Run the same version on every rank."
    )


def sizes_of(entries: Collection[Entry]) -> dict[str, int]:
    return {entry.digest: entry.size for entry in entries}
