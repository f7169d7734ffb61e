"""The cache of weights on disk, which processes share: filling it, using it and pruning it.

entries/DIGEST        an entry's bytes, with no header
parts/DIGEST.HOLDER   the first bytes of an entry
models/HASH.json      {"version": 1, "name": ..., "used": {DIGEST: seconds since 1970}}
leases/HOLDER.json    {DIGEST: size}: what a process uses, or has made room for. If a full
                      disk has no room for this file, that process counts as using every entry
leases/HOLDER.lock    locked by that process, so that a lease ends with it
lock                  held while leases are read or changed, and while files are removed
"""

import errno
import json
import logging
import os
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from pipeline.cluster.protocol import DIGEST
from pipeline.errors import InputError, PipelineError, RingError, WireError
from pipeline.model.files.digests import file_state, hash_spans, wait_until_changes_show
from pipeline.model.manifest import combined
from pipeline.options import shown_size
from pipeline.progress import Progress
from pipeline.system.cache import cache_folder
from pipeline.system.files import replacing

from .listing import Entry, sizes_of

log = logging.getLogger(__name__)

RECORD_VERSION = 1
_LOCK_PATIENCE_S = 20
_SHORTEST_PREFIX = 6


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


class Survey(NamedTuple):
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
        leases, records = self._live_leases() | dict(known or {}), self.models.glob("*.json")
        models = {path.stem: _record(path) for path in records if DIGEST.fullmatch(path.stem)}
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
        _write_json(path, {"version": RECORD_VERSION, "name": name, "used": used})

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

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


def _write_json(path: Path, value: object) -> None:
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


class NoRoom(InputError):
    """The cache has no room. With `fits_alone`, it would if no other entries were in use."""

    def __init__(self, reason: str, fits_alone: bool) -> None:
        super().__init__(reason)
        self.fits_alone = fits_alone


class Lease:
    """A hold on some entries: as long as this object lives, no process evicts them."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}


class Store:
    """The cache of weights, as one process fills and uses it.

    Any thread may take a lease or claim an entry. The rest is for one thread.
    """

    def __init__(self, cache_dir: str | None, limit: int | None) -> None:
        self.folder = CacheFolder(cache_dir)
        self._limit = limit
        self._holder = uuid.uuid4().hex
        self._listed = self.folder.leases / f"{self._holder}.json"
        self._alive = FileLock(self.folder.leases / f"{self._holder}.lock", 0, thread_local=False)
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._mutex = threading.RLock()
        self._published: dict[str, int] = {}
        self._verified: dict[str, str] = {}  # digest -> the state of the file that had it

    def open(self) -> None:
        """Raises InputError if the folder cannot be written."""
        with self._mutex, self.folder.locked():
            self._publish()

    def lease(self) -> Lease:
        lease = Lease()
        with self._mutex:
            self._leases.add(lease)
        return lease

    def release_dead(self) -> None:
        """Let other processes know of the leases that have ended."""
        with self._mutex, suppress(PipelineError):  # they then last until the next change
            if self._held() != self._published:
                self.open()

    def reserve(self, lease: Lease, model_hash: str, name: str, entries: Collection[Entry]) -> None:
        """Make room for these entries, or raise NoRoom and evict nothing."""
        sizes = sizes_of(entries)
        with self._mutex, self.folder.locked():
            self._publish()
            self._evict_for(sizes, self.folder.survey({self._holder: self._held()}))
            lease.sizes = sizes
            self._publish()
            with _unless_full():  # it only orders evictions
                self.folder.note_use(model_hash, name, dict.fromkeys(sizes, time.time()))

    def lacking(self, entries: Collection[Entry]) -> dict[str, int]:
        """The reserved entries that are not there and sound, each with the bytes that are."""
        distinct = list({entry.digest: entry for entry in entries}.values())
        sound: list[bool] = []
        with (
            Progress("checking cached weights", len(distinct), "tensors", sound.__len__),
            ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "verify") as pool,
        ):
            sound.extend(pool.map(self._is_sound, distinct))
        lacking = {}
        with self.folder.explained():
            for entry in (e for e, there in zip(distinct, sound, strict=True) if not there):
                if _size(self._part(entry)) < entry.size or not self._finish(entry):
                    lacking[entry.digest] = _size(self._part(entry))
        return lacking

    def write(self, entry: Entry, offset: int, data: memoryview) -> None:
        """Add bytes to an entry. Another caller may have brought some of them already."""
        part = self._part(entry)
        have = _size(part)
        if have < offset or offset + len(data) <= have or self._is_verified(entry):
            return  # after a gap, `lacking` asks again
        if offset + len(data) > entry.size:
            raise WireError("a piece reaches past the end of its tensor")
        with self.folder.explained():
            with part.open("ab") as file:
                file.write(data[have - offset :])
            if offset + len(data) == entry.size:
                self._finish(entry)

    def claim(self, lease: Lease, entry: Entry) -> Path:
        """An entry's file, which stays as long as the lease."""
        with self._mutex:
            lease.sizes[entry.digest] = entry.size
            if entry.digest not in self._published:
                self.open()
        if not self._is_sound(entry):
            raise InputError(
                f"{next(iter(entry.pieces))} has gone from the cache in {self.folder.path} since "
                "it was sent. Start again, and raise --cache-limit if several models share it."
            )
        return self.folder.entries / entry.digest

    def close(self) -> None:
        with self._mutex:
            if self._alive.is_locked:
                with suppress(OSError):
                    self._listed.unlink()
                self._alive.release()
            self._leases.clear()
            self._published = {}

    def _held(self) -> dict[str, int]:
        return {digest: n for lease in list(self._leases) for digest, n in lease.sizes.items()}

    def _publish(self) -> None:
        if self._alive.is_locked and not os.path.exists(self._alive.lock_file):
            self._alive.release()  # the folder has been deleted under a waiting worker
        self._listed.unlink(missing_ok=True)  # on a full disk, no list is safer than an old one
        held = self._held()
        with _unless_full():
            if not self._alive.is_locked:
                self._alive.acquire()
            _write_json(self._listed, held)
        if not held and not self._listed.exists():
            self._alive.release()
        self._published = held

    def _evict_for(self, sizes: dict[str, int], survey: Survey) -> None:
        kept: list[Stored] = []
        spare: list[Stored] = []
        for file in reversed(survey.files):
            if file.is_part and file.digest in sizes and not file.in_use:
                mine = self.folder.parts / f"{file.digest}.{self._holder}"
                if file.path == mine or file.size > _size(mine):
                    file.path.replace(mine)  # a transfer that broke off goes on from here
                    kept.append(file)
                    continue
            wanted = file.in_use or (file.digest in sizes and not file.is_part)
            (kept if wanted else spare).append(file)
        needed, used = sum((survey.leased | sizes).values()), sum(f.size for f in survey.files)
        free = self.folder.free_bytes()
        disk, limit = used + free, limit_for(self._limit, used, free)
        # What others have made room for must not keep out weights that are all there.
        at_hand = sizes.keys() <= {file.digest for file in kept if not file.is_part}
        if needed > limit and (self._limit or not at_hand):
            own = sum(sizes.values())
            raise NoRoom(self._shortage(own, needed, limit, disk), fits_alone=own <= limit)
        excess, evicted = needed + sum(file.size for file in spare) - limit, []
        while excess > 0 and spare:
            evicted.append(spare.pop())
            excess -= evicted[-1].size
        if evicted:
            self.folder.remove(evicted, survey)
            freed = shown_size(sum(file.size for file in evicted))
            log.info("evicted %s of the least recently used weights from the cache", freed)

    def _shortage(self, own: int, needed: int, limit: int, disk: int) -> str:
        others = f", and {shown_size(needed - own)} more is in use" if needed > own else ""
        if needed > disk:
            bound = f"its disk has room for {shown_size(disk)}. Give another --cache-dir"
        else:
            default = "" if self._limit else ", half of the free disk"
            bound = f"--cache-limit is {shown_size(limit)}{default}. Raise it"
        return (
            f"The weights need {shown_size(own)} in {self.folder.path}{others}, but {bound}, "
            "or give this rank less of the model."
        )

    def _part(self, entry: Entry) -> Path:
        return self.folder.parts / f"{entry.digest}.{self._holder}"

    def _is_verified(self, entry: Entry) -> bool:
        try:
            status = (self.folder.entries / entry.digest).stat()
        except OSError:
            return False
        is_whole = status.st_size == entry.size
        return is_whole and file_state(status) == self._verified.get(entry.digest)

    def _is_sound(self, entry: Entry) -> bool:
        """A process hashes an entry when it first uses it, and again if the file has changed."""
        if self._is_verified(entry):
            return True
        path = self.folder.entries / entry.digest
        try:
            status = path.stat()
        except OSError:
            return False
        wait_until_changes_show(status)
        if _matches(path, entry):
            self._verified[entry.digest] = file_state(status)
            return True
        log.warning("%s is damaged in the cache, and is fetched again", next(iter(entry.pieces)))
        with suppress(OSError):
            path.unlink()
        return False

    def _finish(self, entry: Entry) -> bool:
        part, path = self._part(entry), self.folder.entries / entry.digest
        if not _matches(part, entry):
            log.warning("%s arrived damaged, and is fetched again", next(iter(entry.pieces)))
            part.unlink(missing_ok=True)
            return False
        with self.folder.locked():  # no survey may miss the file, or meet it twice
            part.replace(path)
        self._verified[entry.digest] = file_state(path.stat())
        return True


@contextmanager
def _unless_full() -> Iterator[None]:
    """For bookkeeping, which must not stop a worker that has its weights."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.debug("the cache's disk is full", exc_info=True)


def _matches(path: Path, entry: Entry) -> bool:
    spans = [(piece.offset, piece.size) for piece in entry.pieces.values()]
    try:
        is_whole = _size(path) == entry.size
        return is_whole and combined(hash_spans(path, spans).values()) == entry.digest
    except InputError:  # it cannot be read
        return False


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


@dataclass(frozen=True)
class CachedModel:
    """One model's share of the cache. An entry that two models share counts for both."""

    name: str  # empty, as is the hash, for entries whose record is lost
    model_hash: str
    entries: int
    bytes: int
    unfinished_bytes: int
    in_use_bytes: int
    last_used: float  # seconds since 1970


@dataclass(frozen=True)
class CacheContents:
    """The cache as `pipeline-ctl cache` shows it."""

    folder: str
    bytes: int
    models: list[CachedModel]  # the most recently used first
    freed_bytes: int = 0
    spared_bytes: int = 0  # that pruning would have freed, were they not in use


def list_cache(cache_dir: str | None) -> CacheContents:
    folder = CacheFolder(cache_dir)
    if not os.path.exists(folder.path):
        return CacheContents(str(folder.path), 0, [])
    with folder.locked():
        return _contents(folder, folder.survey())


def prune_cache(
    cache_dir: str | None, limit: int | None = None, models: Collection[str] = ()
) -> CacheContents:
    """Remove entries of these models, or of all, the least recently used first, down to `limit`."""
    folder = CacheFolder(cache_dir)
    if not os.path.exists(folder.path):
        _of_models(Survey([], {}, {}), models)
        return CacheContents(str(folder.path), 0, [])
    with folder.locked():
        survey = folder.survey()
        excess = sum(file.size for file in survey.files) - (limit or 0)
        chosen, removed = _of_models(survey, models), []
        for file in chosen:
            if not file.in_use and (excess > 0 or not limit):
                removed.append(file)
                excess -= file.size
        folder.remove(removed, survey)
        spared = min(max(excess, 0), sum(file.size for file in chosen if file.in_use))
        return _contents(folder, folder.survey(), sum(file.size for file in removed), spared)


def _of_models(survey: Survey, wanted: Collection[str]) -> list[Stored]:
    """What only these models have."""
    if not wanted:
        return survey.files
    chosen = set()
    for word in wanted:
        found = {key for key, record in survey.models.items() if record.name == word}
        if len(word) >= _SHORTEST_PREFIX:
            found |= {key for key in survey.models if key.startswith(word)}
        if not found:
            raise InputError(
                f"The cache has no model {word!r}. Give a name or a hash that "
                "`pipeline-ctl cache` lists."
            )
        chosen |= found
    theirs = {digest for key in chosen for digest in survey.models[key].used}
    others = {digest for key in survey.models.keys() - chosen for digest in survey.models[key].used}
    return [file for file in survey.files if file.digest in theirs and file.digest not in others]


def _contents(
    folder: CacheFolder, survey: Survey, freed: int = 0, spared: int = 0
) -> CacheContents:
    models = [
        _model(record.name, model_hash, files)
        for model_hash, record in survey.models.items()
        if (files := [file for file in survey.files if file.digest in record.used])
    ]
    recorded = {digest for record in survey.models.values() for digest in record.used}
    if strays := [file for file in survey.files if file.digest not in recorded]:
        models.append(_model("", "", strays))
    models.sort(key=lambda model: -model.last_used)
    total = sum(file.size for file in survey.files)
    return CacheContents(str(folder.path), total, models, freed, spared)


def _model(name: str, model_hash: str, files: list[Stored]) -> CachedModel:
    return CachedModel(
        name,
        model_hash,
        entries=sum(not file.is_part for file in files),
        bytes=sum(file.size for file in files),
        unfinished_bytes=sum(file.size for file in files if file.is_part),
        in_use_bytes=sum(file.size for file in files if file.in_use),
        last_used=max(file.used for file in files),
    )
