"""Page-aligned memory, this process's resident size, and what is free in its host and cgroups."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import socket
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from .topology import cgroups, interleave

_HUGE_PAGE = 2 << 20
# For each cgroup version: the files with the limits, the file with the usage, and the keys in
# memory.stat that count page cache, which the system can drop.
_CGROUP_FILES = {
    2: (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    1: (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}
_NO_LIMIT = 1 << 60  # version 1 writes a huge number


def pages(size: int, huge: bool = False) -> mmap.mmap:
    """Zeroed memory. Untouched pages take no RAM.

    `huge` is for what every thread reads: it goes on huge pages, spread over the NUMA nodes.
    """
    # ACCESS_COPY makes a mapping private. On Windows it already is, and would be charged twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    slab = mmap.mmap(-1, size, access=access)
    if huge:
        _advise(slab, "MADV_HUGEPAGE")
        interleave(slab)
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


@cache
def host_id() -> str:
    """A name that all processes and containers on one running system share."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        name = ascii((socket.gethostname(), uuid.getnode())).encode()
    return hashlib.sha256(name).hexdigest()[:16]


def free_memory(root: Path = Path("/")) -> dict[str, int]:
    """Free bytes in the host, and in each control group that limits this process, by name.

    Processes that give the same name draw on the same memory.
    """
    pools = {host_id(): int(psutil.virtual_memory().available)}
    for version, folder in cgroups(root, "memory"):
        limits, usage, droppable = _CGROUP_FILES[version]
        with suppress(OSError, ValueError):
            limit = min(_limit(folder / name) for name in limits)
            if limit < _NO_LIMIT:
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat.get(name, 0)) for name in droppable)
                used = max(int((folder / usage).read_text()) - cached, 0)
                pools[f"{host_id()}/{os.stat(folder).st_ino}"] = max(limit - used, 0)
    return pools


def _limit(file: Path) -> int:
    try:
        return int(file.read_text())
    except (OSError, ValueError):  # no such file, or "max"
        return _NO_LIMIT
