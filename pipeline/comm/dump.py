"""--dump-folder: activations as files, and their readers. docs/formats.md has the layout."""

import contextlib
import json
import logging
import os
import stat
import struct
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from pipeline.batch import Batch
from pipeline.errors import InputError, RingError
from pipeline.system.files import replacing

log = logging.getLogger(__name__)

FORMAT = "pipeline-run dump"
VERSION = 2  # 1 had no token ids, and no layer_N.bin
INDEX = "index.jsonl"
_HEADER = struct.Struct("<BQQQ")  # type, hidden size, tokens, bytes of data
_F32 = 0
_MAX_LINE_BYTES = 16 << 20

Side = Literal["send", "recv", "layer"]
_SIDES = ("send", "recv", "layer")
_Number = Annotated[int, Meta(ge=0, lt=1 << 62)]


def read_dump(path: str | os.PathLike[str]) -> NDArray[np.float32]:
    """The `[tokens, hidden]` values in one file of a dump. A bad one raises InputError."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a file; read_dumps reads a folder")
        with open(path, "rb") as file:
            tokens, hidden = _shape(path, file.read(_HEADER.size), status.st_size - _HEADER.size)
            values = np.fromfile(file, "<f4", tokens * hidden)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if values.size != tokens * hidden:
        raise InputError(f"{path} was cut off while it was read")
    return values.astype(np.float32, copy=False).reshape(tokens, hidden)


def _shape(path: object, header: bytes, stored: int) -> tuple[int, int]:
    if len(header) < _HEADER.size:
        raise InputError(f"{path} is cut off: it has {len(header)} of a header's 25 bytes")
    kind, hidden, tokens, size = _HEADER.unpack(header)
    if kind != _F32:
        raise InputError(f"{path} is not a dump of f32: its type is {kind}, not {_F32}")
    if size != 4 * hidden * tokens or not 0 < hidden < 1 << 32:
        raise InputError(
            f"{path} is not a dump: its header gives {size} bytes for {tokens} tokens "
            f"of {hidden} values"
        )
    if stored != size:
        problem = "is cut off" if stored < size else "is too long"
        raise InputError(f"{path} {problem}: it has {stored} bytes of data, not {size}")
    return tokens, hidden


@dataclass(frozen=True)
class Activations:
    """All the rows that were dumped at one place in the model, in the order of their computing."""

    values: NDArray[np.float32]  # [rows, hidden]
    sequences: NDArray[np.int64]
    positions: NDArray[np.int64]
    ids: NDArray[np.int64] | None  # each row's token, if the dump has them


class _About(msgspec.Struct):
    format: str
    version: int
    run: str = ""


class _Rows(msgspec.Struct):
    sequence: _Number
    start: _Number
    tokens: _Number


class _Entry(msgspec.Struct):
    file: Annotated[str, Meta(pattern=r"\A(send|recv|layer)_[0-9]+\.bin\Z")]
    layer: _Number
    rows: list[_Rows]
    ids: list[_Number] | None = None


def read_dumps(
    folder: str | os.PathLike[str], side: Side = "send", layers: Collection[int] | None = None
) -> dict[int, Activations]:
    """One run's files, joined for each link or dumped layer, by the number of layers before it.

    It reads the folder and its `rank_*`. A bad or incomplete dump raises InputError.
    """
    if side not in _SIDES:
        raise InputError(f"the side {side!r} is not one of {', '.join(_SIDES)}")
    top = Path(folder)
    indexes = [
        path for path in (top / INDEX, *sorted(top.glob(f"rank_*/{INDEX}"))) if path.exists()
    ]
    if not indexes:
        raise InputError(f"{folder} is not a dump's folder: it has no {INDEX}")
    runs: set[str] = set()
    found: dict[int, tuple[Path, list[_Entry]]] = {}
    for index in indexes:
        for entry in _entries(index, runs):
            if entry.file.startswith(side) and (layers is None or entry.layer in layers):
                home, entries = found.setdefault(entry.layer, (index.parent, []))
                if home != index.parent:
                    raise InputError(f"{home} and {index.parent} both hold layer {entry.layer}")
                entries.append(entry)
    if missing := sorted(set(layers or ()) - set(found)):
        raise InputError(f"{folder} has no {side}_N.bin from after {missing[0]} layers")
    if not found:
        raise InputError(f"{folder} has no {side}_N.bin")
    if (top / "run_2").exists():
        log.warning("%s holds a later run, which is not read with this one", top / "run_2")
    return {layer: _joined(*found[layer]) for layer in sorted(found)}


def _entries(index: Path, runs: set[str]) -> Iterator[_Entry]:
    """A last line with no end is one that a rank is still writing, or was killed in."""
    try:
        with index.open("rb") as file:
            about = msgspec.json.decode(file.readline(_MAX_LINE_BYTES), type=_About)
            if about.format != FORMAT or not 1 <= about.version <= VERSION:
                raise InputError(
                    f"{index} is version {about.version} of {about.format!r:.40}, and this release "
                    f"reads versions 1 to {VERSION} of {FORMAT!r}"
                )
            runs.add(about.run)
            if len(runs) > 1:
                raise InputError(f"{index} is of another run than the folders beside it")
            while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
                yield msgspec.json.decode(line, type=_Entry)
            if file.read(1):
                raise InputError(f"{index} is damaged: it has a line that is too long")
    except OSError as error:
        raise InputError(f"cannot read {index}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{index} is damaged: {error}") from None


def _joined(folder: Path, entries: list[_Entry]) -> Activations:
    """The array is made once, and only when the files' sizes bear the index out."""
    counts = [sum(rows.tokens for rows in entry.rows) for entry in entries]
    width = read_dump(folder / entries[0].file).shape[1]
    for entry, count in zip(entries, counts, strict=True):
        path = folder / entry.file
        fits = path.is_file() and path.stat().st_size == _HEADER.size + 4 * count * width
        if not fits or (entry.ids is not None and len(entry.ids) != count):
            read_dump(path)  # which knows more causes
            raise InputError(f"{path} is not the {count} rows of {width} that its index lists")
    try:
        values = np.empty((sum(counts), width), np.float32)
    except MemoryError:
        raise InputError(f"{folder} is too large for memory; ask for fewer layers") from None
    for entry, part in zip(entries, np.split(values, np.cumsum(counts)[:-1]), strict=True):
        if (read := read_dump(folder / entry.file)).shape != part.shape:
            raise InputError(f"{folder / entry.file} does not have the shape that its index lists")
        part[:] = read
    spans = [rows for entry in entries for rows in entry.rows]
    has_ids = all(entry.ids is not None for entry in entries)
    return Activations(
        values,
        np.repeat(np.array([s.sequence for s in spans], np.int64), [s.tokens for s in spans]),
        np.array([s.start + row for s in spans for row in range(s.tokens)], np.int64),
        np.array([i for entry in entries for i in entry.ids or ()], np.int64) if has_ids else None,
    )


def check_folder(folder: str) -> None:
    """Make the folder. Raises InputError if it cannot be written, or holds an earlier dump."""
    path = Path(folder)
    try:
        if path.exists() and not path.is_dir():
            raise InputError(f"--dump-folder: {folder} is a file, not a folder")
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        if found := _any_dump([path, *path.glob("rank_*")]):
            raise InputError(
                f"--dump-folder: {folder} already holds a dump ({found.relative_to(path)}). "
                "Name a new folder, or empty this one."
            )
    except OSError as error:
        raise InputError(f"--dump-folder: cannot write in {folder}: {error.strerror}") from None


def _any_dump(folders: Iterable[Path]) -> Path | None:
    return next((file for at in folders for s in _SIDES for file in at.glob(f"{s}_*.bin")), None)


class Dump:
    """One rank's files for one run. The first of them claims its folder."""

    def __init__(self, folder: str, epoch: int, rank: int, ranks: int, model: str) -> None:
        self._given = Path(folder).absolute()
        self._folder: Path | None = None
        self._counts = dict.fromkeys(_SIDES, 0)
        self._about: dict[str, Any] = {"format": FORMAT, "version": VERSION, "run": f"{epoch:016x}"}
        self._about |= {"model": model, "rank": rank, "ranks": ranks}

    def write(
        self,
        side: Side,
        batch: Batch,
        x: NDArray[np.float32],
        size: int,
        datatype: str,
        layer: int,
        last: bool = False,
    ) -> None:
        """Both ends of a link skip a batch with no rows, so their numbers stay in step.

        After the `last` layer, `x` has only the wanted rows.
        """
        if not len(x):
            return
        rows = [(s, s.wanted if last else s.tokens) for s in batch.spans]
        entry: dict[str, Any] = {
            "file": f"{side}_{self._counts[side]}.bin",
            "batch": batch.id,
            "layer": layer,
            "datatype": datatype,
            "wire_bytes": size,
            "rows": [
                {"sequence": s.sequence, "start": s.start + s.tokens - count, "tokens": count}
                for s, count in rows
                if count
            ],
        }
        if batch.ids:
            entry["ids"] = [batch.ids[row] for row in batch.wanted_rows()] if last else batch.ids
        try:
            self._folder = self._folder or _claim(self._given, self._about)
            _store(self._folder / entry["file"], x, entry)
        except OSError as error:
            where = self._folder or self._given
            raise RingError(
                f"--dump-folder: cannot write {entry['file']} in {where}: {error.strerror}"
            ) from None
        self._counts[side] += 1

    def write_layer(self, batch: Batch, x: NDArray[np.float32], layer: int, last: bool) -> None:
        """What --dump-layers asks for, which no link has carried."""
        self.write("layer", batch, x, 0, "f32", layer, last)


def _store(path: Path, x: NDArray[np.float32], entry: dict[str, Any]) -> None:
    try:
        with replacing(path, tidy=False) as file:  # the folder is this run's own
            file.write(_HEADER.pack(_F32, x.shape[1], len(x), 4 * x.size))
            file.write(np.ascontiguousarray(x, "<f4").data)
        _append(path.with_name(INDEX), entry)
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def _append(index: Path, entry: dict[str, Any]) -> None:
    size = index.stat().st_size
    try:
        with index.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    except OSError:
        os.truncate(index, size)  # half a line would spoil the rest
        raise


def _claim(folder: Path, about: dict[str, Any]) -> Path:
    """A folder is the first rank's to make an index in it, and never serves two runs."""
    base, runs = folder, 1
    while not _take(own := base, about):
        if _is_of_run(base, about["run"]) and _take(own := base / f"rank_{about['rank']}", about):
            break
        runs += 1
        base = folder / f"run_{runs}"
    if runs > 1:
        log.warning("%s holds another run's dump, so this one goes to %s", folder, own)
    else:
        log.info("dumping in %s", own)
    return own


def _take(folder: Path, about: dict[str, Any]) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    if _any_dump([folder]):
        return False
    try:
        (folder / INDEX).touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        _append(folder / INDEX, about)
    except OSError:
        (folder / INDEX).unlink()
        raise
    return True


def _is_of_run(folder: Path, run: str) -> bool:
    try:
        with (folder / INDEX).open("rb") as file:
            first = file.readline(1 << 16)
    except FileNotFoundError:
        return False
    return f'"run": "{run}"'.encode() in first
