"""The options of a listening socket."""

import socket
import sys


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
