"""The server's listening socket. It is opened first, so that a bad address costs no loading."""

import errno
import ipaddress
import logging
import socket

from pipeline.address import Address
from pipeline.errors import InputError
from pipeline.params.serve import KEY_VARIABLE, ServeParams
from pipeline.system.sockets import allow_quick_restart, drop_dead_clients

log = logging.getLogger(__name__)

_DEAD_S = 120  # that a client may take none of what is sent to it, or answer no probe
_BACKLOG = 2048


def open_port(settings: ServeParams) -> socket.socket:
    address = settings.serve
    assert address
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise InputError(f"--serve: {address.host} does not resolve: {error.strerror}") from None
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not ipaddress.ip_address(place[0]).is_loopback:
        _require_key_or_waiver(settings, address)
    try:
        return _listen(family, place)
    except OSError as error:
        hints = {
            errno.EADDRINUSE: "; stop what uses that port, or choose another",
            errno.EADDRNOTAVAIL: "; it is not an address of this machine",
        }
        hint = hints.get(error.errno or 0, "")
        raise InputError(f"--serve: cannot listen on {address}: {error.strerror}{hint}") from None


def _require_key_or_waiver(settings: ServeParams, address: Address) -> None:
    if settings.no_api_key:
        log.warning("anyone who can reach %s may use the model", address)
    elif not settings.api_key:
        raise InputError(
            f"--serve {address} is open to other machines: give --api-key (or ${KEY_VARIABLE}), "
            "or --no-api-key to serve anyone"
        )


def _listen(family: int, place: tuple[object, ...]) -> socket.socket:
    # asyncio turns off Nagle's delay only on a socket that names its protocol.
    port = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        allow_quick_restart(port)
        if family == socket.AF_INET6:
            port.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        for name in drop_dead_clients(port, _DEAD_S):  # connections inherit these options
            log.debug("this system has no %s, so a dead client is noticed late", name)
        port.bind(place)
        port.listen(_BACKLOG)
    except OSError:
        port.close()
        raise
    return port
