"""Windows' reads and writes by position, which Python's `os` lacks."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import wintypes

assert sys.platform == "win32"

import msvcrt  # noqa: E402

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


def _transfer(call: Callable[..., int], descriptor: int, memory: memoryview, offset: int) -> int:
    size, done = min(memory.nbytes, _MOST_BYTES), wintypes.DWORD()
    file = wintypes.HANDLE(handle_of(descriptor))
    buffer = (ctypes.c_char * size).from_buffer(memory)
    worked = call(file, buffer, size, ctypes.byref(done), ctypes.byref(_Position(offset=offset)))
    if not worked and (error := ctypes.get_last_error()) != _END_OF_FILE:
        raise ctypes.WinError(error)
    return done.value
