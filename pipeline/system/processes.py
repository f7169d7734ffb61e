"""This process's disk reads, limits and socket options, and its child processes."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any

log = logging.getLogger(__name__)

# Popen's arguments for a child that Ctrl-C does not reach, so that its parent can end it in order.
SHIELDED: dict[str, Any]
if sys.platform == "win32":
    SHIELDED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    SHIELDED = {"start_new_session": True}
_PLENTY = 10_240  # the most that macOS grants, whatever its hard limit says


def bytes_read() -> int:
    """The bytes that this process has read from disks, paging included, or 0 if unknown."""
    import psutil

    if sys.platform != "darwin":  # which has no such counters
        with contextlib.suppress(AttributeError, OSError, ValueError, psutil.Error):
            return int(psutil.Process().io_counters().read_bytes)
    return 0


def interrupt_self() -> None:
    """Interrupt this process as Ctrl-C does. On Windows, a wait for a typed line still goes on."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)  # os.kill would end the process at once
    else:
        os.kill(os.getpid(), signal.SIGINT)


def await_end_of_input() -> None:
    """Block until standard input ends, as it does when the parent that holds the pipe dies."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        # A read that waits would hold up every DLL that touches the handle as it loads.
        try:
            while _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[0] == 0:
                time.sleep(0.1)
        except OSError:
            return
    else:
        os.read(0, 1)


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


def drop_dead_clients(port: socket.socket, after_s: int) -> None:
    """Drop clients that vanish or never read."""
    port.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": 1000 * after_s}
    for name, value in options.items():
        try:
            port.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        except (AttributeError, OSError):
            log.debug("this system has no %s, so a dead client is noticed late", name)
