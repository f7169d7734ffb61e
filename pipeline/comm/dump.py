"""--dump-folder: each activation that a rank sends or receives, as a file. See docs/formats.md."""

import contextlib
import json
import logging
import os
import stat
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.batch import Batch
from pipeline.errors import InputError, RingError
from pipeline.system.files import replacing

log = logging.getLogger(__name__)

FORMAT = "pipeline-run dump"
VERSION = 1
INDEX = "index.jsonl"
_HEADER = struct.Struct("<BQQQ")  # type, hidden size, tokens, bytes of data
_F32 = 0


def read_dump(path: str | os.PathLike[str]) -> NDArray[np.float32]:
    """The `[tokens, hidden]` values in a send_N.bin or recv_N.bin. A bad one raises InputError."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a file; name one send_N.bin or recv_N.bin")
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
    patterns = ("send_*.bin", "recv_*.bin")
    return next((file for at in folders for name in patterns for file in at.glob(name)), None)


class Dump:
    """One rank's files for one run. The first of them claims its folder."""

    def __init__(self, folder: str, epoch: int, rank: int, ranks: int, model: str) -> None:
        self._given = Path(folder).absolute()
        self._folder: Path | None = None
        self._counts = {"recv": 0, "send": 0}
        self._about: dict[str, Any] = {"format": FORMAT, "version": VERSION, "run": f"{epoch:016x}"}
        self._about |= {"model": model, "rank": rank, "ranks": ranks}

    def write(
        self,
        side: Literal["send", "recv"],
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
        try:
            self._folder = self._folder or _claim(self._given, self._about)
            _store(self._folder / entry["file"], x, entry)
        except OSError as error:
            where = self._folder or self._given
            raise RingError(
                f"--dump-folder: cannot write {entry['file']} in {where}: {error.strerror}"
            ) from None
        self._counts[side] += 1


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
