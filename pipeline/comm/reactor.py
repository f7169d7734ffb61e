"""One rank's sockets: its port, and the connections that it dials to other ranks' ports.

One thread polls the reactor and handles its events. Any thread may send on a Connection or use
`call_soon` and `call_later`; everything else belongs to the polling thread.
"""

import contextlib
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import zmq

from pipeline.address import Address
from pipeline.errors import WireError

from .handshake import Dealer, Gate, Refusal, new_socket, read_monitor
from .keys import ClusterKey
from .network import IP
from .wire import AnyMeta, Frame, Message, pack, put_frames, take_frames, unpack

_RETRY_S = 0.5


class Connection:
    """A connection to another rank's port. Sending only queues, and never waits.

    It dials for as long as it is open, also after a refusal.
    """

    def __init__(self, address: Address, dealer: Dealer, one_way: bool) -> None:
        self.address = address
        self._dealer, self._one_way = dealer, one_way
        self._lock = threading.Lock()
        self._closed = False
        self._diagnosing = False
        self._next_diagnosis = 0.0

    def send(self, tag: str, meta: AnyMeta = None) -> None:
        self.send_multipart(pack(tag, {}, None, meta))

    def send_multipart(self, frames: Sequence[Frame]) -> None:
        """As send_tensors needs. A connection that is closed or refused drops the message."""
        with self._lock:
            if self._closed:
                return
            try:
                self._dealer.send(frames)
            except zmq.Again:
                self._dealer.keep(frames)


PeerId = bytes  # names a connection to this rank's port


class Received(NamedTuple):
    """A message has come."""

    source: Connection | PeerId
    message: Message


class Unparsed(NamedTuple):
    """A message that `divert` has left unread, so that another thread can decode it."""

    source: PeerId
    frames: list[bytes]


class Garbled(NamedTuple):
    """A message has come that cannot be read."""

    source: Connection | PeerId
    error: WireError


class Changed(NamedTuple):
    """A dialled connection has opened, been refused, or closed."""

    source: Connection
    state: str  # "connected", "refused" or "disconnected"
    refusal: Refusal | None = None


Event = Received | Unparsed | Garbled | Changed


class Reactor:
    """The event loop over a rank's sockets.

    Every connection off loopback is encrypted. With a key, all are, and both ends must hold it.
    """

    def __init__(self, key: ClusterKey | None = None) -> None:
        self.key = key
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = zmq.Poller()
        self._readers: dict[Any, Callable[[], Event | None]] = {}
        self._connections: set[Connection] = set()
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._bell, self._button = socket.socketpair()
        self._watch(self._bell.fileno(), self._run_call)
        self._gate: Gate | None = None
        self._diverted: dict[bytes, Callable[[PeerId, list[bytes]], Event | None]] = {}

    def listen(
        self, address: Address, admits: Callable[[IP], bool], forwarded: bool = False
    ) -> None:
        """Open this rank's port. Raises OSError if the address is taken, or is another host's.

        A caller needs an address that `admits` likes, and also the key if there is one.
        `forwarded` says that other machines may reach the address even if it is on loopback.
        """
        self._port = new_socket(self._context, zmq.ROUTER, address)
        self._gate = Gate(self._port, self.key, admits)
        self._watch(self._gate.requests, self._gate.judge)
        self._watch(self._gate.failures, self._gate.report_failure)
        self._port.router_mandatory = True
        self.also_listen(address, forwarded)
        self._watch(self._port, self._read_port)

    def also_listen(self, address: Address, forwarded: bool = False) -> None:
        """Give the open port another address. Raises OSError as `listen` does."""
        assert self._gate
        self._gate.prepare(address, forwarded)
        self._port.ipv6 = ":" in address.host
        try:
            self._port.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None

    def divert(self, tag: str, take: Callable[[PeerId, list[bytes]], Event | None]) -> None:
        """Hand the port's messages with this tag to `take` unread, and yield what it returns."""
        self._diverted[tag.encode()] = take

    def dial(self, address: Address, one_way: bool = False) -> Connection:
        """Only a one-way connection, which is never read, may be sent on by another thread."""
        # No limit to its queue, which counts messages: the head bounds the bytes in flight instead.
        connection = Connection(address, Dealer(self._context, address, self.key), one_way)
        self._connections.add(connection)
        self._watch_connection(connection)
        return connection

    def hang_up(self, connection: Connection, linger: bool = False) -> None:
        self._connections.remove(connection)
        self._unwatch_connection(connection)
        with connection._lock:
            connection._closed = True
            connection._dealer.close(linger)

    def reply(self, caller: PeerId, tag: str, meta: AnyMeta = None) -> bool:
        return self.reply_frames(caller, pack(tag, {}, None, meta))

    def reply_frames(self, caller: PeerId, frames: Sequence[Frame]) -> bool:
        """False if the caller has gone, or has long stopped reading."""
        try:
            put_frames(self._port, [caller, *frames])
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def has_left(self, caller: PeerId, probe: str) -> bool:
        """Whether a caller has gone, and all that it said has been read. It is sent `probe`.

        A reply fails as soon as the connection closes, when a goodbye may still be in the queue.
        """
        return not self.reply(caller, probe) and not self._port.poll(0)

    def call_soon(self, function: Callable[[], object]) -> None:
        """Have the polling thread run `function`, unless the reactor closes first."""
        self._calls.put(function)
        with contextlib.suppress(OSError):
            self._button.send(b"!")

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        timer = threading.Timer(seconds, self.call_soon, [function])
        timer.daemon = True
        timer.start()

    def poll(self, timeout: float | None) -> Iterator[Event]:
        """Sleep until something happens or `timeout` seconds pass, and yield what did."""
        wait = None if timeout is None else math.ceil(max(timeout, 0) * 1000)
        ready = [source for source, _ in self._poller.poll(wait)]
        if len(ready) > 1:
            # What a rank said before it hung up is read first, since it gives the reason.
            monitors = {one._dealer.monitor: one._dealer.socket for one in self._connections}
            ready = [source for source in ready if monitors.get(source) not in ready]
        for source in ready:
            if source in self._readers and (event := self._readers[source]()):
                yield event

    def close(self) -> None:
        for connection in list(self._connections):
            self.hang_up(connection, linger=True)
        if self._gate:
            self._gate.close()
            self._gate = None
        self._context.destroy()
        self._bell.close()
        self._button.close()

    def _watch(self, source: Any, read: Callable[[], Event | None]) -> None:
        self._readers[source] = read
        self._poller.register(source, zmq.POLLIN)

    def _watch_connection(self, connection: Connection) -> None:
        dealer = connection._dealer
        self._watch(dealer.monitor, lambda: self._read_monitor(connection))
        if not connection._one_way:
            self._watch(dealer.socket, lambda: _event(connection, take_frames(dealer.socket)))

    def _unwatch_connection(self, connection: Connection) -> None:
        for part in (connection._dealer.monitor, connection._dealer.socket):
            if self._readers.pop(part, None):
                self._poller.unregister(part)

    def _run_call(self) -> Event | None:
        self._bell.recv(1)
        result = self._calls.get()()
        return result if isinstance(result, Changed) else None  # from a diagnosis

    def _read_port(self) -> Event | None:
        caller, *frames = take_frames(self._port)
        if take := self._diverted.get(frames[0]):
            return take(caller, frames)
        return _event(caller, frames)

    def _read_monitor(self, connection: Connection) -> Event | None:
        dealer = connection._dealer
        event, *_ = read_monitor(dealer.monitor)
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            with connection._lock:
                dealer.forget()
            connection._diagnosing = False
            return Changed(connection, "connected")
        if event == zmq.EVENT_DISCONNECTED:
            return None if connection._diagnosing else Changed(connection, "disconnected")
        if event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:  # after these, ZeroMQ dials no more
            self.call_later(_RETRY_S, partial(self._redial, connection, dealer.socket))
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return Changed(connection, "refused", Refusal.ADDRESS)
        if not connection._diagnosing and time.monotonic() >= connection._next_diagnosis:
            connection._diagnosing, connection._next_diagnosis = True, time.monotonic() + _RETRY_S
            threading.Thread(target=self._diagnose, args=(connection,), daemon=True).start()
        return None

    def _redial(self, connection: Connection, refused: "zmq.Socket[bytes]") -> None:
        if refused.closed:
            return
        if connection._diagnosing:  # a redial would drop the messages that adapting sends again
            self.call_later(_RETRY_S, partial(self._redial, connection, refused))
        else:
            with connection._lock:
                connection._dealer.redial()

    def _diagnose(self, connection: Connection) -> None:
        self.call_soon(partial(self._conclude, connection, connection._dealer.diagnose()))

    def _conclude(self, connection: Connection, cause: Refusal | bool) -> Changed | None:
        """Until now a failed handshake is no disconnection, as adapting may mend it."""
        if connection._closed or not connection._diagnosing:
            return None
        connection._diagnosing = False
        if cause is True:
            self._unwatch_connection(connection)
            with connection._lock:
                connection._dealer.adapt()
            self._watch_connection(connection)
            connection._next_diagnosis = 0
            return None
        closed = Changed(connection, "disconnected")
        if isinstance(cause, Refusal):
            self.call_soon(lambda: None if connection._closed else closed)
            return Changed(connection, "refused", cause)
        return closed


def _event(source: Connection | PeerId, frames: list[bytes]) -> Event:
    try:
        return Received(source, unpack(frames))
    except WireError as error:
        return Garbled(source, error)
