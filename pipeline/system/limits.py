"""The system's limits on a process: its open files and sockets, and its memory."""

import contextlib
import sys

_PLENTY = 10_240  # the most that macOS grants, whatever its hard limit says


def raise_file_limit(wanted: int) -> int:
    """Allow `wanted` open files or more, within the hard limit. Returns the limit in force."""
    wanted = max(wanted, _PLENTY)
    if sys.platform == "win32":  # which has no limit on sockets
        return wanted
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted if one == resource.RLIM_INFINITY else one for one in limits)
    if soft < (raised := min(wanted, hard)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, limits[1]))
            return raised
    return soft


def limit_memory(pid: int, size: int) -> None:
    """Make a process's allocations fail beyond `size` bytes. Only Linux enforces that."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError, PermissionError):  # the limit is lower already
            resource.prlimit(pid, resource.RLIMIT_DATA, (size, size))
