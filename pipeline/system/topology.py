"""The cores and NUMA nodes that this process may use, and spreading memory over the nodes."""

import ctypes
import logging
import math
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

log = logging.getLogger(__name__)

_ROOT = Path("/")
_MBIND = {"x86_64": 237, "aarch64": 235}  # the system call's number; the C library has no wrapper
_MPOL_INTERLEAVE = 3


def allowed_processors() -> list[int]:
    """The logical processors that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@cache
def processor_name() -> str:
    """The maker's name for the processor, or else its architecture."""
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    if sys.platform == "darwin":
        name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
        ask = ctypes.CDLL(None).sysctlbyname
        if not ask(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t()):
            return name.value.decode(errors="replace")
    return os.environ.get("PROCESSOR_IDENTIFIER") or platform.machine()


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    allowed, cpus = allowed_processors(), root / "sys/devices/system/cpu"
    try:
        cores = len({(cpus / f"cpu{n}/topology/thread_siblings_list").read_text() for n in allowed})
    except OSError:
        import psutil  # here, since --help imports this module

        cores = min(psutil.cpu_count(logical=False) or len(allowed), len(allowed))
    for version, folder in cgroups(root, "cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


@cache
def numa_nodes(root: Path = _ROOT) -> list[int]:
    """The nodes that this process may run on. Empty where the system does not say."""
    cpus = root / "sys/devices/system/cpu"
    links = (link for n in allowed_processors() for link in cpus.glob(f"cpu{n}/node[0-9]*"))
    return sorted({int(link.name[4:]) for link in links})


def interleave(memory: mmap.mmap) -> None:
    """Deal untouched pages to our nodes in turn, so that reading them uses every node's channels.

    Otherwise they would all go to the node of the one thread that loads weights.
    """
    if sys.platform == "linux" and len(nodes := numa_nodes()) > 1:
        words = max(nodes) // 64 + 1
        mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
        start, number = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.c_long
        where = number(start), number(len(memory))
        policy = number(_MPOL_INTERLEAVE), mask, number(64 * words + 1), number(0)
        call = _MBIND.get(platform.machine())
        if not call or ctypes.CDLL(None).syscall(number(call), *where, *policy):
            _say_that_placing_is_barred()


@cache
def _say_that_placing_is_barred() -> None:
    log.warning(
        "the system will not spread weights over its NUMA nodes, so decoding may be slow. "
        "In Docker, add --cap-add SYS_NICE."
    )


def cgroups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's groups and of their ancestors.

    A container sees its own group as the root.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(name.lstrip("/"))
        for folder in group, *group.parents:
            yield (1 if controllers else 2), top / folder
