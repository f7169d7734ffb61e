"""The signs of a download that has not finished, or that fetched something else."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline.errors import InputError
from pipeline.model.files.blob import Blob, local_blob

log = logging.getLogger(__name__)

_PARTIAL = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".!qB")
_AGAIN = "Let it finish, or download it again."
_SAMPLES, _SAMPLE_BYTES, _LEAST_BYTES = 64, 4096, 16 << 20


def refuse_absent(path: Path) -> None:
    """Say why there is nothing at `path`, if what lies there or beside it shows that."""
    with suppress(OSError):
        if path.is_symlink():
            raise InputError(f"{path} is a link to {path.readlink()}, which is not there.")
        for partial in (Path(f"{path}{suffix}") for suffix in _PARTIAL):
            if partial.exists():
                raise InputError(f"{path} is not there yet, only {partial.name}. {_AGAIN}")


def refuse_unfinished_folder(folder: Path) -> None:
    """For a folder in which no model was found."""
    with suppress(OSError):
        for file in [*folder.iterdir(), *(folder / ".cache/huggingface/download").glob("*")]:
            if file.name.endswith(_PARTIAL):
                raise InputError(f"{folder} holds an unfinished download, {file.name}. {_AGAIN}")


def refuse_stand_in(blob: Blob) -> None:
    """For a file that is no model."""
    blob.refuse_lfs_pointer()
    start = blob.read(0, min(blob.size, 512)).lstrip().lower()
    if not start.strip(b"\0"):
        raise InputError(f"{blob.label} is empty, as a download that failed leaves it. {_AGAIN}")
    if b"is restricted" in start or b"gated" in start:
        raise InputError(
            f"{blob.label} is the hub's refusal of a gated model. Accept its terms on its hub "
            "page, run `hf auth login`, and give its hub id."
        )
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{blob.label} is a web page. Download the file that it offers.")


def check_filled(paths: Iterable[Path]) -> None:
    """Some downloaders make a file of the full size first, so its length proves nothing.

    Zeros are only warned of, since some merged models hold whole matrices of them.
    """
    blobs = []
    for path in paths:
        if Path(f"{path}.aria2").exists():
            raise InputError(f"{path} is still being downloaded, as its .aria2 shows. {_AGAIN}")
        if (blob := local_blob(path)).size >= _LEAST_BYTES:
            blobs.append(blob)
    for blob in blobs:
        count = max(_SAMPLES // len(blobs), 4)
        starts = (blob.size * (n + 1) // count - _SAMPLE_BYTES for n in range(count))
        zeros = sum(not blob.read(start, _SAMPLE_BYTES).strip(b"\0") for start in starts)
        if zeros > 1:  # one may be the unused rows of a vocabulary
            log.warning(
                "about %d%% of %s is zeros. If its download did not finish, the output is wrong",
                *(100 * zeros // count, blob.label),
            )
