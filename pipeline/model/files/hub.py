"""One commit of a hub repository, as a source of files. The disk is always asked first."""

import json
import logging
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from pipeline.errors import InputError
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from . import hub_client
from .blob import Blob, local_blob
from .hub_client import HubFile, HubUnreachable
from .source import stays_inside

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_WEIGHT_FILES = (".safetensors", ".index.json", ".gguf")
_FIRST_READ = 1 << 16
_PROBE_LASTS_S = 30

logger = logging.getLogger(__name__)


class HubRepo:
    """The Source of a model that is named by its hub id. It downloads a file on first use."""

    def __init__(self, repo: str, commit: str) -> None:
        self.label = repo
        self.commit = commit
        self._record = cache_folder("listings") / key_for(repo, commit)
        self._listing = self._remembered_listing()
        self._probed_at: float | None = None
        self._outage: str | None = None
        self._etags: dict[str, str] = {}

    @classmethod
    def cached(cls, repo: str) -> "HubRepo | None":
        """The repository as earlier downloads left it, if there were any. It makes no request."""
        commit = hub_client.cached_commit(repo)
        return cls(repo, commit) if commit and _COMMIT.fullmatch(commit) else None

    @classmethod
    def latest(cls, repo: str) -> "HubRepo":
        commit = hub_client.latest_commit(repo)
        if not _COMMIT.fullmatch(commit):
            raise InputError(f"The hub names no commit for {repo}. Check HF_ENDPOINT.")
        source = cls(repo, commit)
        source._probed_at = time.monotonic()
        source.listing()
        return source

    @property
    def is_listed(self) -> bool:
        """Whether `files` has the whole repository, or only what is on disk."""
        return self._listing is not None

    def listing(self) -> dict[str, HubFile]:
        """Every file of the commit. Once the hub has told all, it is not asked again."""
        if self._listing is None:
            self._probe()
            self._listing = hub_client.list_files(self.label, self.commit)
            if not _hides_digests(self._listing):
                save_record(self._record, json.dumps(self._listing).encode())
        return self._listing

    def files(self) -> Collection[str]:
        return sorted(self._listing or hub_client.cached_names(self.label, self.commit))

    def on_disk(self, filename: str) -> Path | None:
        if not stays_inside(filename):
            return None
        return hub_client.cached_file(self.label, self.commit, filename)

    def fetch(self, filename: str) -> Path | None:
        if path := self.on_disk(filename):
            return path
        if self._listing is None and self._evidently_absent(filename):
            return None
        if filename not in self.listing():
            return None
        self._probe()
        size = self.listing()[filename].size
        if size >= 1e7:
            logger.info("Downloading %s of %s (%.0f MB)", filename, self.label, size / 1e6)
        return hub_client.download(self.label, self.commit, filename)

    def peek(self, filename: str) -> Blob | None:
        if path := self.on_disk(filename):
            return local_blob(path)
        if filename not in self.listing():
            return None
        size = self.listing()[filename].size
        record = cache_folder("headers") / key_for(self.label, self.commit, filename)
        header = _RemoteHeader(record, size, partial(self._read_remote, filename))
        return Blob(f"{self.label}/{filename}", size, header.read)

    def sha256(self, filename: str) -> str | None:
        path, digest = self.on_disk(filename), None
        if path and (self._listing is None or _hides_digests(self._listing)):
            if filename not in self._etags:
                self._etags = hub_client.cached_etags(self.label, self.commit)
            digest = self._etags.get(filename)
        else:
            with suppress(HubUnreachable, KeyError):
                digest = self.listing()[filename].sha256
        return digest if digest and _SHA256.fullmatch(digest) else None

    def _read_remote(self, filename: str, start: int, stop: int) -> bytes:
        self._probe()
        return hub_client.read_remote(self.label, self.commit, filename, start, stop)

    def _probe(self) -> None:
        """Fail at once without a network, where the library would retry each request at length."""
        if self._probed_at is None or time.monotonic() - self._probed_at > _PROBE_LASTS_S:
            try:
                hub_client.latest_commit(self.label)
                self._outage = None
            except HubUnreachable as error:
                self._outage = str(error)
            self._probed_at = time.monotonic()
        if self._outage:
            raise HubUnreachable(self._outage)

    def _remembered_listing(self) -> dict[str, HubFile] | None:
        record = json.loads(load_record(self._record) or b"{}")
        listing: dict[str, HubFile] | None = {name: HubFile(*at) for name, at in record.items()}
        if not listing or _hides_digests(listing):
            listing = hub_client.cached_listing(self.label, self.commit)
        return None if listing and _hides_digests(listing) else listing

    def _evidently_absent(self, filename: str) -> bool:
        """Whether a download that left no listing shows that the repository lacks a file."""
        if not stays_inside(filename):
            return True
        if hub_client.is_cached_as_absent(self.label, self.commit, filename):
            return True
        # Whoever loaded the tokenizer took all of its optional files that there were.
        optional = filename != "config.json" and not filename.endswith(_WEIGHT_FILES)
        vocabulary = self.on_disk("tokenizer.json") or self.on_disk("tokenizer.model")
        return bool(optional and vocabulary and self.on_disk("tokenizer_config.json"))


def _hides_digests(listing: dict[str, HubFile]) -> bool:
    """A gated repository lists asterisks in their place, until access is granted."""
    return any(file.sha256 and not _SHA256.fullmatch(file.sha256) for file in listing.values())


class _RemoteHeader:
    """The first bytes of a file on the hub: as many as were ever read, kept in the cache."""

    def __init__(self, record: Path, size: int, read_remote: Callable[[int, int], bytes]) -> None:
        self._record = record
        self._size = size
        self._read_remote = read_remote
        self._data = load_record(self._record) or b""
        self._writable = True

    def read(self, offset: int, count: int) -> bytes:
        have = len(self._data)
        if offset + count > have:
            stop = min(self._size, max(offset + count, 2 * have, _FIRST_READ))
            self._data += self._read_remote(have, stop)
            self._writable = self._writable and save_record(self._record, self._data)
        return self._data[offset : offset + count]
