"""File reads and writes at an offset, and direct I/O, which bypasses the page cache."""

import errno
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .memory import pages

ALIGNMENT = 4096  # of a direct read's address, offset and length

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
