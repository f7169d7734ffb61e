"""Every call of huggingface_hub, for the hub or its cache, with its errors turned into advice.

The library is imported only here and only on use: a local model never pays for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError

_TIMEOUT_S = 20


class HubUnreachable(InputError):
    """No network, offline mode, or a hub that is down."""


class HubFile(NamedTuple):
    """An entry of a repository's list of files."""

    size: int
    sha256: str | None  # the hub publishes it for large files only


def cached_commit(repo: str) -> str | None:
    """The commit that earlier downloads used, ours or any other program's."""
    from huggingface_hub import resolve_revision

    with suppress(Exception):  # nothing is cached, or the name is bad, which a request will explain
        return resolve_revision(repo, local_files_only=True).resolved
    return None


def cached_file(repo: str, commit: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repo, filename, revision=commit)
    return Path(found) if isinstance(found, str) else None


def is_cached_as_absent(repo: str, commit: str, filename: str) -> bool:
    """Whether the library once asked for the file, and was told that there is none."""
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    return try_to_load_from_cache(repo, filename, revision=commit) is _CACHED_NO_EXIST


def cached_names(repo: str, commit: str) -> list[str]:
    """The files of a commit that have been downloaded."""
    from huggingface_hub import errors, snapshot_download

    try:  # with every file ignored, a partial download counts as complete
        folder = snapshot_download(
            repo, revision=commit, local_files_only=True, ignore_patterns="*"
        )
    except errors.LocalEntryNotFoundError:
        return []
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path.relative_to(folder).as_posix() for path in paths]


def cached_etags(repo: str, commit: str) -> dict[str, str]:
    """The hub's ETag of each downloaded file, by name. A large file's is its SHA-256."""
    from huggingface_hub import scan_cache_dir

    try:
        repos = scan_cache_dir().repos
    except OSError:  # some other repository's folder cannot be read
        return {}
    return {
        file.file_path.relative_to(revision.snapshot_path).as_posix(): file.blob_path.name
        for cached in repos
        for revision in cached.revisions
        if (cached.repo_id, revision.commit_hash) == (repo, commit)
        for file in revision.files
    }


def pin_latest(repo: str) -> None:
    """Have the library record the latest commit in its cache, where `cached_commit` finds it."""
    from huggingface_hub import HfApi

    api: Any = HfApi()
    api.repo_info = partial(api.repo_info, timeout=_TIMEOUT_S)  # resolve_revision takes no timeout
    with _explained(repo, repo):
        api.resolve_revision(repo)


def latest_commit(repo: str) -> str:
    from huggingface_hub import HfApi

    with _explained(repo, repo):
        return str(HfApi().model_info(repo, timeout=_TIMEOUT_S).sha)


def list_files(repo: str, commit: str) -> dict[str, HubFile]:
    from huggingface_hub import HfApi

    with _explained(repo, f"the file list of {repo}"):
        return _by_name(HfApi().list_repo_tree(repo, revision=commit, recursive=True))


def cached_listing(repo: str, commit: str) -> dict[str, HubFile] | None:
    """The list of files that the library keeps beside a whole download, if there is one."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return _by_name(get_cached_repo_tree(repo, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return None


def download(repo: str, commit: str, filename: str) -> Path:
    """Download one file into the shared cache, with a progress bar on standard error."""
    from huggingface_hub import hf_hub_download

    with _explained(repo, f"{filename} of {repo}"):
        return Path(hf_hub_download(repo, filename, revision=commit))


def read_remote(repo: str, commit: str, filename: str, start: int, stop: int) -> bytes:
    """Bytes [start, stop) of a file on the hub.

    HfFileSystem would take a mirror's whole file for the range, and retry a failure at length.
    """
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

    with _explained(repo, f"the header of {filename} in {repo}"):
        url = hf_hub_url(repo, filename, revision=commit)
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{stop - 1}",
            "Accept-Encoding": "identity",
        }
        with get_session().stream(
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


def _by_name(entries: Any) -> dict[str, HubFile]:
    return {
        entry.path: HubFile(entry.size, entry.lfs.sha256 if entry.lfs else None)
        for entry in entries
        if hasattr(entry, "blob_id")  # not a folder
    }


@contextmanager
def _explained(repo: str, wanted: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is a gated repository. Accept its terms on its hub page, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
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
