"""The system's limits on a process's open files and memory, and the options of its sockets."""

import contextlib
import socket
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


def allow_quick_restart(port: socket.socket) -> None:
    if sys.platform != "win32":  # which needs no option, and would share the port under this one
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def drop_dead_clients(port: socket.socket, after_s: int) -> list[str]:
    """Drop clients that vanish or never read. Returns the options that this system lacks."""
    port.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": 1000 * after_s}
    lacking = []
    for name, value in options.items():
        try:
            port.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        except (AttributeError, OSError):
            lacking.append(name)
    return lacking
