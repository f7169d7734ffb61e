"""The cache of weights on disk, as every process that shares it sees it.

entries/DIGEST        an entry's bytes, with no header
parts/DIGEST.HOLDER   the first bytes of an entry
models/HASH.json      {"version": 1, "name": ..., "used": {DIGEST: seconds since 1970}}
leases/HOLDER.json    {DIGEST: size}: what a process uses, or has made room for. If a full
                      disk has no room for this file, that process counts as using every entry
leases/HOLDER.lock    locked by that process, so that a lease ends with it
lock                  held while leases are read or changed, and while files are removed
"""

import json
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from pipeline.cluster.protocol import DIGEST
from pipeline.errors import InputError, RingError
from pipeline.system.cache import cache_folder
from pipeline.system.temporary import replacing

RECORD_VERSION = 1
_LOCK_PATIENCE_S = 20


class Stored(NamedTuple):
    """A file in the cache: an entry, or the first part of one."""

    path: Path
    digest: str
    size: int
    used: float
    in_use: bool

    @property
    def is_part(self) -> bool:
        return self.path.name != self.digest


class Record(NamedTuple):
    """A model's name, and when each of its entries was last used."""

    name: str
    used: dict[str, float]


@dataclass(frozen=True)
class Survey:
    """What the cache holds at one moment."""

    files: list[Stored]  # the least recently used first
    leased: dict[str, int]  # sizes, whether or not the entries are there yet
    models: dict[str, Record]


class CacheFolder:
    """The cache's folders, and the lock that processes take to change them."""

    def __init__(self, cache_dir: str | None) -> None:
        self.path = cache_folder("weights", cache_dir)
        self.entries, self.parts = self.path / "entries", self.path / "parts"
        self.models, self.leases = self.path / "models", self.path / "leases"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.explained():
            for folder in self.entries, self.parts, self.models, self.leases:
                folder.mkdir(parents=True, exist_ok=True)
            try:
                with FileLock(self.path / "lock", _LOCK_PATIENCE_S).acquire(poll_interval=0.005):
                    yield
            except Timeout:
                raise RingError(
                    f"Another process has held the lock of {self.path} for {_LOCK_PATIENCE_S} s. "
                    "End it if it is frozen, or give this one another --cache-dir."
                ) from None

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to the cache in {self.path}: {error.strerror or error}. "
                "Put that right, or give another --cache-dir."
            ) from error

    def survey(self, known: Mapping[str, dict[str, int]] | None = None) -> Survey:
        """Needs the lock. `known` has the leases, by holder, that need not be read."""
        leases, models = self._live_leases() | dict(known or {}), self._records()
        leased = {digest: size for lease in leases.values() for digest, size in lease.items()}
        used: dict[str, float] = {}
        for record in models.values():
            used |= {key: at for key, at in record.used.items() if at > used.get(key, 0)}
        files = []
        for path in *self.entries.iterdir(), *self.parts.iterdir():
            digest, _, holder = path.name.partition(".")
            if DIGEST.fullmatch(digest) and path.is_file():  # all else is not ours to remove
                status = path.stat()
                in_use = digest in (leases.get(holder, ()) if holder else leased)
                when = used.get(digest, status.st_mtime)
                files.append(Stored(path, digest, status.st_size, when, in_use))
        return Survey(sorted(files, key=lambda file: (file.used, file.path)), leased, models)

    def remove(self, files: Iterable[Stored], survey: Survey) -> None:
        """Needs the lock. A model's record goes with its last file."""
        gone = set(files)
        for file in gone:
            file.path.unlink(missing_ok=True)
        left = {file.digest for file in survey.files if file not in gone}.union(survey.leased)
        for model_hash, record in survey.models.items():
            if left.isdisjoint(record.used):
                (self.models / f"{model_hash}.json").unlink(missing_ok=True)

    def note_use(self, model_hash: str, name: str, used: dict[str, float]) -> None:
        """Needs the lock."""
        path = self.models / f"{model_hash}.json"
        used = _record(path).used | used
        write_json(path, {"version": RECORD_VERSION, "name": name, "used": used})

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def _records(self) -> dict[str, Record]:
        paths = (path for path in self.models.glob("*.json") if DIGEST.fullmatch(path.stem))
        return {path.stem: _record(path) for path in paths}

    def _live_leases(self) -> dict[str, dict[str, int]]:
        leases = {}
        for holder in {path.stem for path in self.leases.glob("[0-9a-f]" * 32 + ".*")}:
            lock, listed = self.leases / f"{holder}.lock", self.leases / f"{holder}.json"
            try:
                with FileLock(lock, 0):
                    listed.unlink(missing_ok=True)
                lock.unlink(missing_ok=True)
            except Timeout:
                leases[holder] = _numbers(_read_json(listed)) if listed.exists() else self._sizes()
        return leases

    def _sizes(self) -> dict[str, int]:
        paths = (path for path in self.entries.iterdir() if DIGEST.fullmatch(path.name))
        return {path.name: path.stat().st_size for path in paths}


def limit_for(cache_limit: int | None, used: int, free: int) -> int:
    """The bytes that the cache may hold. It keeps what it has when others fill the disk."""
    return min(cache_limit or max((used + free) // 2, used), used + free)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value).encode())


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def _record(path: Path) -> Record:
    """A damaged one costs only the model's name, and the order of eviction."""
    values = _read_json(path)
    name = "".join(c for c in str(values.get("name", ""))[:200] if c.isprintable())
    used = _numbers(values.get("used"))
    return Record(name, {digest: min(at, time.time()) for digest, at in used.items()})


def _numbers(values: object) -> dict[str, Any]:
    items = values.items() if isinstance(values, dict) else ()
    return {key: n for key, n in items if type(n) in (int, float) and 0 <= n < 1 << 60}
