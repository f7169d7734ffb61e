"""The server's port and its clients' connections. The silent and the surplus ones are dropped.

Connections get at most half of the process's file descriptors, so that the ring can always dial a
worker and open its model. When they have them all, a newcomer takes the place of the one that has
kept the server waiting longest. So idle clients cannot shut out one that has a request.
"""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import math
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.errors import InputError
from pipeline.params.serve import KEY_VARIABLE, ServeParams
from pipeline.system.processes import allow_quick_restart, drop_dead_clients, raise_file_limit

log = logging.getLogger(__name__)


_DEAD_S = 120  # that a client may take none of what is sent to it, or answer no probe
_BACKLOG = 2048
_HINTS = {
    errno.EADDRINUSE: "; stop what uses that port, or choose another",
    errno.EADDRNOTAVAIL: "; it is not an address of this machine",
}
FIRST_REQUEST_S = 10  # from connecting to the end of the headers
NEXT_REQUEST_S = 120  # longer than clients keep theirs, or one might send just as we close
_SPARE = 512  # connections beyond --max-queue
_READ_BYTES = 1 << 15  # at a time, which is what a connection may hold that no request accounts for
_WARN_EVERY_S = 60
_KEY = "connection"  # in a scope's state


@contextlib.contextmanager
def open_port(settings: ServeParams) -> Iterator[socket.socket]:
    """The listening socket. It is opened first, so that a bad address costs no loading."""
    address = settings.serve
    assert address
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise InputError(f"--serve: {address.host} does not resolve: {error.strerror}") from None
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not ipaddress.ip_address(place[0]).is_loopback:
        if settings.no_api_key:
            log.warning("anyone who can reach %s may use the model", address)
        elif not settings.api_key:
            raise InputError(
                f"--serve {address} is open to other machines: give --api-key (or "
                f"${KEY_VARIABLE}), or --no-api-key to serve anyone"
            )
    with contextlib.ExitStack() as stack:
        try:
            # asyncio turns off Nagle's delay only on a socket that names its protocol.
            port = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            allow_quick_restart(stack.enter_context(port))
            if family == socket.AF_INET6:
                port.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            drop_dead_clients(port, _DEAD_S)  # connections inherit these options
            port.bind(place)
            port.listen(_BACKLOG)
        except OSError as error:
            problem = f"{error.strerror}{_HINTS.get(error.errno or 0, '')}"
            raise InputError(f"--serve: cannot listen on {address}: {problem}") from None
        yield port


def limits_for(max_queue: int) -> tuple[int, int]:
    """How many connections there may be, and how many replies, which must leave some over."""
    files = raise_file_limit(2 * (max_queue + _SPARE))
    connections = min(max_queue + _SPARE, files // 2)
    replies = min(max_queue, connections - min(connections // 4, _SPARE))
    if replies < max_queue:
        log.warning("`ulimit -n` is %d, so --max-queue is lowered to %d", files, replies)
    return connections, replies


@dataclass(eq=False)
class _Connection:
    """One client's connection, and since when it has kept the server waiting."""

    socket: socket.socket
    idle_since: float
    deadline: float  # for its next request
    transport: asyncio.Transport | None = None
    requests: int = 0  # under way; a pipelined one begins just before the last has ended
    blocked_since: float = math.inf  # while a request waits for its client to send or to read

    @property
    def waiting_since(self) -> float:
        return self.blocked_since if self.requests else self.idle_since

    @contextlib.contextmanager
    def blocked(self, since: float) -> Iterator[None]:
        self.blocked_since = since
        try:
            yield
        finally:
            self.blocked_since = math.inf

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()


def drop_connection(scope: Scope) -> None:
    """Drop the connection on which this request came."""
    if connection := scope.get("state", {}).get(_KEY):
        connection.drop()


class Tracked:
    """Middleware round the whole app that notes when a connection waits for its client."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope["state"][_KEY]
        began, has_body = time.monotonic(), False

        async def tracked_receive() -> Message:
            nonlocal has_body
            if has_body:  # it only listens for a disconnect
                return await receive()
            with connection.blocked(began):  # so a trickle of bytes gains nothing
                message = await receive()
            has_body = not message.get("more_body")
            return message

        async def tracked_send(message: Message) -> None:
            with connection.blocked(time.monotonic()):
                await send(message)

        connection.requests += 1
        try:
            await self._app(scope, tracked_receive, tracked_send)
        finally:
            connection.requests -= 1
            connection.idle_since = time.monotonic()
            connection.deadline = connection.idle_since + NEXT_REQUEST_S


class Acceptor:
    """Accepts connections up to a limit, and drops those that stay silent.

    `protocol` makes one connection's HTTP protocol, given the state for its scopes.
    """

    def __init__(
        self,
        port: socket.socket,
        limit: int,
        protocol: Callable[[dict[str, Any]], asyncio.Protocol],
    ) -> None:
        self._port, self._limit, self._protocol = port, limit, protocol
        self._open: list[_Connection] = []
        self._next_warning = 0.0

    async def run(self) -> None:
        """Accept connections until cancelled, and then close the port."""
        self._port.setblocking(False)
        sweeping = asyncio.create_task(self._sweep())
        try:
            while True:
                await self._accept()
        finally:
            sweeping.cancel()
            self._port.close()

    async def _accept(self) -> None:
        """Accept just one. asyncio's server takes a whole burst before any can be dropped."""
        loop = asyncio.get_running_loop()
        try:
            client, _ = await loop.sock_accept(self._port)
        except ConnectionError:  # it left while it waited
            return
        except OSError as error:  # such as the descriptors running out in spite of us
            self._make_room(f"cannot accept a connection ({error.strerror})")
            await asyncio.sleep(0.05)
            return
        if len(self._open) >= self._limit:
            self._forget_closed()
        is_full = len(self._open) >= self._limit
        if is_full and not self._make_room(f"{self._limit} connections are open"):
            client.close()
            await asyncio.sleep(0)
            return
        now = time.monotonic()
        connection = _Connection(client, now, now + FIRST_REQUEST_S)
        try:
            connection.transport, _ = await loop.connect_accepted_socket(
                partial(self._protocol, {_KEY: connection}), client
            )
        except OSError:
            client.close()
        else:
            connection.transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
            self._open.append(connection)

    def _make_room(self, why: str) -> bool:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY_S
            log.warning("%s, so those that have been silent longest are dropped", why)
        idlest = min(self._open, key=lambda one: one.waiting_since, default=None)
        if not idlest or idlest.waiting_since == math.inf:
            return False
        idlest.drop()
        self._open.remove(idlest)
        return True

    def _forget_closed(self) -> None:
        self._open = [one for one in self._open if one.socket.fileno() >= 0]

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(FIRST_REQUEST_S / 10)
            self._forget_closed()
            for connection in self._open:
                if not connection.requests and time.monotonic() > connection.deadline:
                    connection.drop()
