"""One commit of a hub repository, as a source of files. The disk is always asked first.

Every call of huggingface_hub is here, with its errors turned into advice.
"""

import json
import logging
import re
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

from pipeline.errors import InputError
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from .blob import Blob, local_blob
from .hub_id import HubId
from .source import VOCABULARY_FILES, HubUnreachable, stays_inside

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_WEIGHT_FILES = (".safetensors", ".index.json", ".gguf")
_NOT_THE_TOKENIZERS = ("config.json", "modules.json")
_FIRST_READ = 1 << 16
_PROBE_LASTS_S = 30
_TIMEOUT_S = 20


class _HubFile(NamedTuple):
    size: int
    sha256: str | None  # the hub publishes it for large files only


class HubRepo:
    """The Source of a model that is named by its hub id. It downloads a file on first use.

    With a folder in the id, file names start there.
    """

    def __init__(self, id: HubId, commit: str) -> None:
        self._id, self._repo, self._folder = id, id.repo, id.folder and f"{id.folder}/"
        self.label = str(id._replace(quant=""))
        self.commit = commit
        self._record = cache_folder("listings") / key_for(id.repo, commit)
        self._listing = self._remembered_listing()
        self._probed_at: float | None = None
        self._outage: str | None = None
        self._etags: dict[str, str] = {}

    @classmethod
    def cached(cls, id: HubId) -> "HubRepo | None":
        """The repository as any program's earlier downloads left it. This makes no request."""
        try:
            commit = hf.resolve_revision(
                id.repo, revision=id.revision or None, local_files_only=True
            ).resolved
        except Exception:  # nothing is cached, or the name is bad, which a request will explain
            return None
        return cls(id, commit) if commit and _COMMIT.fullmatch(commit) else None

    @classmethod
    def latest(cls, id: HubId) -> "HubRepo":
        commit = _latest_commit(id)
        if not _COMMIT.fullmatch(commit):
            raise InputError(f"The hub names no commit for {id.repo}. Check HF_ENDPOINT.")
        source = cls(id, commit)
        source._probed_at = time.monotonic()
        source.listing()
        return source

    def pin(self) -> None:
        """Have the library record the latest commit in its cache, where `cached` finds it."""
        api: Any = hf.HfApi()
        api.repo_info = partial(api.repo_info, timeout=_TIMEOUT_S)  # resolve_revision takes none
        with _explained(self._repo, self.label):
            api.resolve_revision(self._repo, revision=self._id.revision or None)

    @property
    def whole(self) -> "HubRepo":
        return HubRepo(self._id._replace(folder=""), self.commit) if self._folder else self

    @property
    def is_listed(self) -> bool:
        """Whether `files` has the whole repository, or only what is on disk."""
        return self._listing is not None

    def listing(self) -> dict[str, _HubFile]:
        """Every file of the commit. Once the hub has told all, it is not asked again."""
        if self._listing is None:
            with self._request(f"the file list of {self.label}"):
                tree = hf.HfApi().list_repo_tree(self._repo, revision=self.commit, recursive=True)
                self._listing = _by_name(tree)
            if not _hides_digests(self._listing):
                save_record(self._record, json.dumps(self._listing).encode())
        return self._listing

    def files(self) -> Collection[str]:
        names = self._listing or self._downloaded()
        return sorted(n.removeprefix(self._folder) for n in names if n.startswith(self._folder))

    def _downloaded(self) -> list[str]:
        try:  # with every file ignored, a partial download counts as complete
            folder = hf.snapshot_download(
                self._repo, revision=self.commit, local_files_only=True, ignore_patterns="*"
            )
        except errors.LocalEntryNotFoundError:
            return []
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return [path.relative_to(folder).as_posix() for path in paths]

    def on_disk(self, filename: str) -> Path | None:
        found = self._look_up(filename)
        return Path(found) if isinstance(found, str) else None

    def fetch(self, filename: str) -> Path | None:
        """A download goes into the shared cache, with a progress bar on standard error."""
        if path := self.on_disk(filename):
            return path
        if self._listing is None and self._evidently_absent(filename):
            return None
        if not (file := self.listing().get(self._folder + filename)):
            return None
        with self._request(f"{filename} of {self.label}"):
            if file.size >= 1e7:
                log.info("Downloading %s of %s (%.0f MB)", filename, self.label, file.size / 1e6)
            return Path(
                hf.hf_hub_download(self._repo, self._folder + filename, revision=self.commit)
            )

    def peek(self, filename: str) -> Blob | None:
        """Of a file on the hub, as many of the first bytes as were ever read stay in the cache."""
        if path := self.on_disk(filename):
            return local_blob(path)
        if not (file := self.listing().get(self._folder + filename)):
            return None
        record = cache_folder("headers") / key_for(self._repo, self.commit, self._folder + filename)
        data, writable = load_record(record) or b"", True

        def read(offset: int, count: int) -> bytes:
            nonlocal data, writable
            if offset + count > len(data):
                stop = min(file.size, max(offset + count, 2 * len(data), _FIRST_READ))
                data += self._read_remote(filename, len(data), stop)
                writable = writable and save_record(record, data)
            return data[offset : offset + count]

        return Blob(f"{self.label}/{filename}", file.size, read)

    def sha256(self, filename: str) -> str | None:
        path, digest, filename = self.on_disk(filename), None, self._folder + filename
        if path and (self._listing is None or _hides_digests(self._listing)):
            if filename not in self._etags:
                self._etags = self._cached_etags()
            digest = self._etags.get(filename)
        else:
            with suppress(HubUnreachable, KeyError):
                digest = self.listing()[filename].sha256
        return digest if digest and _SHA256.fullmatch(digest) else None

    def _read_remote(self, filename: str, start: int, stop: int) -> bytes:
        """HfFileSystem would take a mirror's whole file for the range, and retry at length."""
        with self._request(f"the header of {filename} in {self.label}"):
            url = hf.hf_hub_url(self._repo, self._folder + filename, revision=self.commit)
            wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers = build_hf_headers() | wanted
            with hf.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
            ) as response:
                hf_raise_for_status(response)
                # A mirror may ignore the range and send the file from its start.
                first = 0 if response.status_code == 206 else start
                last = first + stop - start
                data = bytearray()
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) >= last:
                        return bytes(data[first:last])
            raise ConnectionError("the reply ended early")

    def _request(self, wanted: str) -> AbstractContextManager[None]:
        """Fails at once without a network, where the library would retry each request at length."""
        if self._probed_at is None or time.monotonic() - self._probed_at > _PROBE_LASTS_S:
            try:
                _latest_commit(self._id)
                self._outage = None
            except HubUnreachable as error:
                self._outage = str(error)
            self._probed_at = time.monotonic()
        if self._outage:
            raise HubUnreachable(self._outage)
        return _explained(self._repo, wanted)

    def _look_up(self, filename: str) -> object:
        """A cached file's path, the library's mark for an absent one, or None if it is unknown."""
        if not stays_inside(filename):
            return hf._CACHED_NO_EXIST
        return hf.try_to_load_from_cache(self._repo, self._folder + filename, revision=self.commit)

    def _cached_etags(self) -> dict[str, str]:
        """The hub's ETag of each downloaded file, by name. A large file's is its SHA-256."""
        try:
            repos = hf.scan_cache_dir().repos
        except OSError:  # some other repository's folder cannot be read
            return {}
        return {
            file.file_path.relative_to(revision.snapshot_path).as_posix(): file.blob_path.name
            for cached in repos
            for revision in cached.revisions
            if (cached.repo_id, revision.commit_hash) == (self._repo, self.commit)
            for file in revision.files
        }

    def _remembered_listing(self) -> dict[str, _HubFile] | None:
        """Our own record, or else the list that the library keeps beside a whole download."""
        record = json.loads(load_record(self._record) or b"{}")
        listing = {name: _HubFile(*entry) for name, entry in record.items()}
        if not listing or _hides_digests(listing):
            try:
                listing = _by_name(hf.get_cached_repo_tree(self._repo, revision=self.commit))
            except errors.CachedRepoTreeNotFoundError:
                return None
        return None if _hides_digests(listing) else listing

    def _evidently_absent(self, filename: str) -> bool:
        """Whether a download that left no listing shows that the repository lacks a file."""
        if self._look_up(filename) is hf._CACHED_NO_EXIST:
            return True
        # Whoever loaded the tokenizer took all of its optional files that there were.
        optional = filename not in _NOT_THE_TOKENIZERS and not filename.endswith(_WEIGHT_FILES)
        vocabulary = any(map(self.on_disk, VOCABULARY_FILES))
        return bool(optional and vocabulary and self.on_disk("tokenizer_config.json"))


def _latest_commit(id: HubId) -> str:
    with _explained(id.repo, str(id._replace(folder="", quant=""))):
        info = hf.HfApi().model_info(id.repo, revision=id.revision or None, timeout=_TIMEOUT_S)
    return str(info.sha)


def _hides_digests(listing: dict[str, _HubFile]) -> bool:
    """A gated repository lists asterisks in their place, until access is granted."""
    return any(file.sha256 and not _SHA256.fullmatch(file.sha256) for file in listing.values())


def _by_name(entries: Any) -> dict[str, _HubFile]:
    return {
        entry.path: _HubFile(entry.size, entry.lfs.sha256 if entry.lfs else None)
        for entry in entries
        if hasattr(entry, "blob_id")  # not a folder
    }


@contextmanager
def _explained(repo: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is a gated repository. Accept its terms on its hub page, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"There is no {wanted}: it names no branch, tag or commit.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repo} is neither a path here nor a repository on the hub. "
            "Check the spelling; for a private repository, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the library passes on whatever its HTTP and Xet clients raise
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise InputError(
                f"Cannot save {wanted} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Fix that, or point HF_HUB_CACHE at another folder."
            ) from error
        cause = error.__cause__ or error
        if isinstance(cause, errors.OfflineModeIsEnabled):
            raise HubUnreachable(
                f"Cannot get {wanted}: it is not on disk, and HF_HUB_OFFLINE is set. "
                "Unset it, or give the path of a local copy."
            ) from error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise InputError(
                f"The hub refused {wanted} (HTTP {status}). "
                "Check the name, and that `hf auth login` or HF_TOKEN gives access to it."
            ) from error
        why = f"HTTP {status}" if status else str(cause).partition("\n")[0][:120] or "no reply"
        raise HubUnreachable(
            f"Cannot reach the hub for {wanted} ({why}). "
            "Check the network, or give the path of a local copy."
        ) from error
