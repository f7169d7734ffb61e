"""Files: reads and writes at an offset, direct I/O, and temporary files that leave no litter."""

import errno
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .memory import pages

ALIGNMENT = 4096  # of a direct read's address, offset and length
_NEW_S = 60  # an empty file younger than this may be one that its writer has yet to lock

if sys.platform == "win32":  # where Python's `os` cannot read or write by position
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _END_OF_FILE = 38
    _MOST_BYTES = 1 << 30
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)

    class _Position(ctypes.Structure):
        """Windows' OVERLAPPED structure, which gives a transfer its offset in the file."""

        _fields_ = (
            ("status", ctypes.c_size_t * 2),
            ("offset", ctypes.c_uint64),
            ("event", wintypes.HANDLE),
        )

    def handle_of(descriptor: int) -> int:
        return msvcrt.get_osfhandle(descriptor)

    def read_at(descriptor: int, into: memoryview, offset: int) -> int:
        return _transfer(_kernel.ReadFile, descriptor, into, offset)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        writable = memoryview(bytearray(data)) if data.readonly else data  # as ctypes wants it
        return _transfer(_kernel.WriteFile, descriptor, writable, offset)

    def _transfer(call: Any, descriptor: int, memory: memoryview, offset: int) -> int:
        size, done = min(memory.nbytes, _MOST_BYTES), wintypes.DWORD()
        file = wintypes.HANDLE(handle_of(descriptor))
        buffer = (ctypes.c_char * size).from_buffer(memory)
        position = _Position(offset=offset)
        worked = call(file, buffer, size, ctypes.byref(done), ctypes.byref(position))
        if not worked and (error := ctypes.get_last_error()) != _END_OF_FILE:
            raise ctypes.WinError(error)
        return done.value

    def _lock(file: BinaryIO) -> None:
        """Windows needs no lock, since an open file cannot be deleted there."""

else:
    import fcntl

    def handle_of(descriptor: int) -> int:
        """The system's handle for an open file, which is what the C reader takes."""
        return descriptor

    def read_at(descriptor: int, into: memoryview, offset: int) -> int:
        """Returns the bytes read, which may be fewer than asked for. Thread-safe."""
        return os.preadv(descriptor, (into,), offset)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def bypass_cache(descriptor: int, on: bool) -> bool:
    """Turn direct I/O, which skips the page cache, on or off. Returns whether it is now on."""
    try:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, int(on))
        elif sys.platform == "linux":
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(descriptor, fcntl.F_SETFL, (flags | os.O_DIRECT) if on else flags)
        else:
            on = False
    except OSError:
        on = False
    return on


def open_direct(path: Path) -> tuple[int, bool]:
    """A descriptor for reading, and whether it bypasses the page cache."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    if not bypass_cache(descriptor, True):
        return descriptor, False
    try:  # some file systems take the flag and then refuse the reads
        read_at(descriptor, memoryview(pages(ALIGNMENT)), 0)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            return descriptor, bypass_cache(descriptor, False)
        os.close(descriptor)
        raise
    return descriptor, True


def forget(paths: Iterable[Path]) -> bool:
    """Drops these files from the page cache. False where the system has no way to."""
    if sys.platform == "linux":
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sys.platform == "linux"


def anyone_may_read(mode: int) -> bool:
    """Whether all users may read a file. False on Windows, where the mode does not tell."""
    return sys.platform != "win32" and bool(mode & stat.S_IROTH)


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


def lock(file: Any) -> bool:
    """False if another open file has the lock, which lasts until that one closes."""
    try:
        _lock(file)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some file systems have no locks
    return True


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
