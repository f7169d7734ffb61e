"""Every request to the Hugging Face hub, with the library's errors turned into advice.

huggingface_hub is imported only here and only on use: a local model never pays for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError

_TIMEOUT_S = 20


class HubUnreachable(InputError):
    """No network, offline mode, or a hub that is down."""


class HubFile(NamedTuple):
    size: int
    sha256: str | None  # the hub publishes it for large files only


def repo_cache(repo: str) -> Path:
    """The repository's folder in the cache that huggingface_hub and transformers share."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / "--".join(["models", *repo.split("/")])


def latest_commit(repo: str) -> str:
    from huggingface_hub import HfApi

    with _explained(repo, repo):
        return str(HfApi().model_info(repo, timeout=_TIMEOUT_S).sha)


def list_files(repo: str, commit: str) -> dict[str, HubFile]:
    from huggingface_hub import HfApi

    with _explained(repo, f"the file list of {repo}"):
        return _by_name(HfApi().list_repo_tree(repo, revision=commit, recursive=True))


def remembered_files(repo: str, commit: str) -> dict[str, HubFile] | None:
    """The listing that recent versions of huggingface_hub keep beside a download. No request."""
    try:
        from huggingface_hub import get_cached_repo_tree

        return _by_name(get_cached_repo_tree(repo, revision=commit))
    except Exception:  # an older library, or no listing
        return None


def download(repo: str, commit: str, filename: str) -> Path:
    """Download one file into the shared cache, with a progress bar on standard error."""
    from huggingface_hub import hf_hub_download

    with _explained(repo, f"{filename} of {repo}"):
        return Path(hf_hub_download(repo, filename, revision=commit))


def read_remote(repo: str, commit: str, filename: str, start: int, stop: int) -> bytes:
    """Bytes [start, stop) of a file on the hub."""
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
    from huggingface_hub import errors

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
                f"Cannot save {wanted} in {repo_cache(repo)}: {error.strerror}. "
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
