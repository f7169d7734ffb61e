"""The options of a listening socket."""

import socket
import sys


def allow_quick_restart(port: socket.socket) -> None:
    if sys.platform != "win32":  # there it needs no option, and this one would share the port
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def drop_dead_clients(port: socket.socket, after_s: int) -> list[str]:
    """One that vanishes or never reads then counts as gone. Returns the options it lacks."""
    port.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    patience = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": 1000 * after_s}
    lacking = []
    for name, value in patience.items():
        try:
            port.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        except (AttributeError, OSError):
            lacking.append(name)
    return lacking
