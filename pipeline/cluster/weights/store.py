"""One process's use of the cache: making room, receiving entries, and keeping them there."""

import errno
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline.errors import InputError, PipelineError, WireError
from pipeline.model.files.digests import file_state, hash_spans, wait_until_changes_show
from pipeline.model.manifest import combined
from pipeline.options import shown_size

from .folder import CacheFolder, Stored, Survey, limit_for, write_json
from .listing import Entry, sizes_of

log = logging.getLogger(__name__)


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
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "verify") as pool:
            sound = list(pool.map(self._is_sound, distinct))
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
                    (self.folder.leases / f"{self._holder}.json").unlink()
                self._alive.release()
            self._leases.clear()
            self._published = {}

    def _held(self) -> dict[str, int]:
        return {digest: n for lease in list(self._leases) for digest, n in lease.sizes.items()}

    def _publish(self) -> None:
        if self._alive.is_locked and not os.path.exists(self._alive.lock_file):
            self._alive.release()  # the folder has been deleted under a waiting worker
        listed = self.folder.leases / f"{self._holder}.json"
        listed.unlink(missing_ok=True)  # on a full disk, no list is safer than an old one
        held = self._held()
        with _unless_full():
            if not self._alive.is_locked:
                self._alive.acquire()
            write_json(listed, held)
        if not held and not listed.exists():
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
