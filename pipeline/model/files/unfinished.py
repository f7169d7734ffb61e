"""The signs of a download that has not finished, or that fetched something else."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline.errors import InputError

from .blob import Blob

PARTIAL = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".!qB")
_AGAIN = "Let it finish, or download it again."


def refuse_absent(path: Path) -> None:
    """Say why there is nothing at `path`, if what lies there or beside it shows that."""
    with suppress(OSError):
        if path.is_symlink():
            raise InputError(f"{path} is a link to {path.readlink()}, which is not there.")
        for partial in (Path(f"{path}{suffix}") for suffix in PARTIAL):
            if partial.exists():
                raise InputError(f"{path} is not there yet, only {partial.name}. {_AGAIN}")


def refuse_unfinished_folder(folder: Path) -> None:
    """Name the unfinished download, if any, in a folder where no model was found."""
    with suppress(OSError):
        for file in [*folder.iterdir(), *(folder / ".cache/huggingface/download").glob("*")]:
            if file.name.endswith(PARTIAL):
                raise InputError(f"{folder} holds an unfinished download, {file.name}. {_AGAIN}")


def refuse_in_progress(paths: Iterable[Path]) -> None:
    for path in paths:
        if Path(f"{path}.aria2").exists():
            raise InputError(f"{path} is still being downloaded, as its .aria2 shows. {_AGAIN}")


def refuse_stand_in(blob: Blob) -> None:
    """Say what a file that is no model holds instead, if it is a known stand-in."""
    blob.refuse_lfs_pointer()
    start = blob.read(0, min(blob.size, 512)).lstrip().lower()
    if not start.strip(b"\0"):
        raise InputError(f"{blob.label} is empty, as a download that failed leaves it. {_AGAIN}")
    if start.startswith(b"\0\5\x16\7"):
        raise InputError(
            f"{blob.label} holds only the attributes that macOS keeps beside a file. "
            "Give the file of the same name without `._`."
        )
    if b"is restricted" in start or b"gated" in start:
        raise InputError(
            f"{blob.label} is the hub's refusal of a gated model. Accept its terms on its hub "
            "page, run `hf auth login`, and give its hub id."
        )
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{blob.label} is a web page. Download the file that it offers.")
