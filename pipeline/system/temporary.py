"""Temporary files and atomic replacement, which leave no litter when a process is killed."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NEW_S = 60  # an empty file younger than this may be one that its writer has yet to lock

if sys.platform == "win32":

    def _lock(file: BinaryIO) -> None:
        """Windows needs no lock, since an open file cannot be deleted there."""

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def replacing(path: Path, mode: int = 0o666, tidy: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. Failures raise OSError.

    On Linux the file has no name until then. Elsewhere a killed writer leaves it behind, and the
    next call for that folder with `tidy` removes it.
    """
    if tidy:
        _remove_abandoned(path.parent)
    with _removed_afterwards(path.parent) as name, ExitStack() as stack:
        unnamed = _unnamed(path.parent, mode)
        file = stack.enter_context(unnamed or _create(name, mode))
        yield file
        file.flush()
        if unnamed:  # `src_dir_fd` only makes Python call linkat, which follows the link
            os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())
        if sys.platform == "win32":
            file.close()
        name.replace(path)


@contextmanager
def scratch(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A temporary file with a name. If its writer is killed, the next writer removes it."""
    _remove_abandoned(folder)
    with _removed_afterwards(folder) as name, _create(name, 0o600) as file:
        yield name, file


@contextmanager
def _removed_afterwards(folder: Path) -> Iterator[Path]:
    name = folder / f".pipeline-{secrets.token_hex(8)}.tmp"
    try:
        yield name
    finally:
        with suppress(OSError):
            name.unlink()


def _unnamed(folder: Path, mode: int) -> BinaryIO | None:
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # not every file system has unnamed files
            return _locked(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode))
    return None


def _create(name: Path, mode: int) -> BinaryIO:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    return _locked(os.open(name, flags, mode))


def _locked(descriptor: int) -> BinaryIO:
    file = open(descriptor, "wb")  # noqa: SIM115
    with suppress(OSError):  # where there are no locks, no file is ever taken for abandoned
        _lock(file)
    return file


def _remove_abandoned(folder: Path) -> None:
    """Delete the temporary files that nobody has locked. A lock ends with its writer's process."""
    for name in folder.glob(".pipeline-*.tmp"):
        with suppress(OSError):
            status = name.stat()
            if name.is_file() and (status.st_size or time.time() > status.st_mtime + _NEW_S):
                with name.open("r+b") as file:
                    _lock(file)
                name.unlink()
