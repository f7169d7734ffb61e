"""File reads and writes at an offset, and direct I/O, which bypasses the page cache."""

import errno
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from .memory import pages

ALIGNMENT = 4096  # of a direct read's address, offset and length

if sys.platform == "win32":
    from . import windows_files

    handle_of = windows_files.handle_of
    read_at, write_at = windows_files.read_at, windows_files.write_at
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


def bypass_cache(descriptor: int, on: bool) -> bool:
    """Turn direct I/O on or off for a file. Returns whether it is now on."""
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
