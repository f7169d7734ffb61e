"""Page-aligned memory, and the resident size of this process."""

import contextlib
import ctypes
import mmap
import sys
from pathlib import Path

import psutil

_HUGE_PAGE = 2 << 20


def pages(size: int, huge: bool = False) -> mmap.mmap:
    """Zeroed memory, on huge pages if asked and possible. Untouched pages take no RAM."""
    # ACCESS_COPY makes a mapping private. On Windows it already is, and would be charged twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    slab = mmap.mmap(-1, size, access=access)
    if huge:
        _advise(slab, "MADV_HUGEPAGE")
    return slab


def give_back(slab: mmap.mmap, start: int, stop: int) -> None:
    """Return the whole pages between these offsets to the system."""
    start += -start % mmap.PAGESIZE
    if (size := stop - stop % mmap.PAGESIZE - start) > 0:
        _advise(slab, "MADV_NOHUGEPAGE", start, size)  # or the kernel would fill the hole again
        _advise(slab, "MADV_DONTNEED", start, size)


def landing(size: int) -> memoryview:
    """A buffer for direct reads from a drive, on whole huge pages where the system has them.

    One request to a drive can name only so many runs of memory, so small pages can halve the rate.
    """
    slab = pages(size + 2 * _HUGE_PAGE, huge=size >= _HUGE_PAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(slab)) % _HUGE_PAGE
    return memoryview(slab)[start : start + size]


def peak_rss() -> int:
    if sys.platform == "linux":  # where getrusage also counts the parent from before the exec
        status = Path("/proc/self/status").read_bytes()
        return 1024 * int(status.partition(b"VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _advise(slab: mmap.mmap, hint: str, *extent: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(AttributeError, OSError):  # only Linux has all the hints
            slab.madvise(getattr(mmap, hint), *extent)


def rss() -> int:
    return int(psutil.Process().memory_info().rss)
