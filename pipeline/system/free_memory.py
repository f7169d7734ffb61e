"""The free memory of the host, and of the control groups that limit this process."""

import hashlib
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

# For each cgroup version: the files with the limits, the file with the usage, and the keys in
# memory.stat that count page cache, which the system can drop.
_FILES = {
    2: (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    1: (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}
_NO_LIMIT = 1 << 60  # version 1 writes a huge number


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
    for version, folder in _cgroups(root):
        limits, usage, droppable = _FILES[version]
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


def _cgroups(root: Path) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's groups and of their ancestors.

    A container sees its own group as the root.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        group = PurePosixPath(name.lstrip("/"))
        for folder in group, *group.parents:
            yield (1 if controllers else 2), top / folder
