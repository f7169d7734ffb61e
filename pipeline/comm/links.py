"""One rank's sockets: its port, and the lines that it dials to other ranks' ports.

One thread polls the switchboard and handles its events. Any thread may send on a Line or use
`call_soon`; everything else belongs to the polling thread.
"""

import contextlib
import logging
import math
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from ..address import Address
from ..errors import WireError
from .network import IP, caller_ip
from .payloads import MAX_FRAME_BYTES
from .wire import Message, pack, unpack

log = logging.getLogger(__name__)

_GOODBYE_MS = 300  # how long a closing socket may take to send its last words
# Plain integers, and the socket's own calls: pyzmq's enums and multipart helpers cost more than the
# sending does.
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_LINE_EVENTS: dict[int, str] = {
    zmq.EVENT_HANDSHAKE_SUCCEEDED: "connected",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "refused",
    zmq.EVENT_DISCONNECTED: "disconnected",
}


def new_socket(context: "zmq.Context[Any]", kind: int, address: Address) -> "zmq.Socket[bytes]":
    made: zmq.Socket[bytes] = context.socket(kind)
    made.linger = _GOODBYE_MS
    made.ipv6 = ":" in address.host
    made.maxmsgsize = MAX_FRAME_BYTES
    return made


class Line:
    """A connection to another rank's port. Sending only queues, and never waits."""

    def __init__(self, context: "zmq.Context[Any]", address: Address) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._socket = new_socket(context, zmq.DEALER, address)
        self._socket.sndhwm = 0  # it counts messages; the head bounds the bytes in flight instead
        self._monitor = self._socket.get_monitor_socket(sum(_LINE_EVENTS))
        self._socket.connect(f"tcp://{address}")

    def send(self, tag: str, meta: Mapping[str, Any] | None = None) -> None:
        self.send_frames(pack(tag, {}, None, meta))

    def send_frames(self, frames: list[bytes]) -> None:
        """A line that has been closed or refused drops the message."""
        with self._lock:
            if self._closed:
                return
            send = self._socket.send
            try:
                for frame in frames[:-1]:
                    send(frame, _MORE)
                send(frames[-1], _LAST)
            except zmq.Again:
                pass


Caller = bytes  # names a connection to this rank's port


@dataclass(frozen=True)
class Received:
    source: Line | Caller
    message: Message


@dataclass(frozen=True)
class Garbled:
    source: Line | Caller
    error: WireError


@dataclass(frozen=True)
class Changed:
    source: Line
    state: str  # "connected", "refused" or "disconnected"


Event = Received | Garbled | Changed


class Switchboard:
    def __init__(self) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = zmq.Poller()
        self._readers: dict[Any, Callable[[], Event | None]] = {}
        self._lines: set[Line] = set()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._bell, self._button = socket.socketpair()
        self._watch(self._bell.fileno(), self._run_call)
        self._refused: set[IP] = set()
        self._diverted: dict[bytes, Callable[[Caller, list[bytes]], None]] = {}

    def listen(self, address: Address, admits: Callable[[IP], bool]) -> None:
        """Open this rank's port. Raises OSError if the address is taken, or is another host's."""
        # ZeroMQ asks this socket about each connection, before it accepts any message from it.
        gate = self._context.socket(zmq.REP)
        gate.linger = 0
        gate.bind("inproc://zeromq.zap.01")
        self._watch(gate, lambda: self._judge(gate, admits))
        self._port = new_socket(self._context, zmq.ROUTER, address)
        self._port.zap_domain = b"ring"
        self._port.router_mandatory = True
        try:
            self._port.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        self._watch(self._port, self._read_port)

    def divert(self, tag: str, take: Callable[[Caller, list[bytes]], None]) -> None:
        """Hand the port's messages with this tag to `take` unread, instead of making events."""
        self._diverted[tag.encode()] = take

    def dial(self, address: Address, one_way: bool = False) -> Line:
        """Only a one-way line, which is never read, may be sent on by another thread."""
        line = Line(self._context, address)
        self._lines.add(line)
        self._watch(line._monitor, lambda: self._read_monitor(line))
        if not one_way:
            self._watch(line._socket, lambda: _event(line, line._socket.recv_multipart()))
        return line

    def hang_up(self, line: Line, linger: bool = False) -> None:
        self._lines.remove(line)
        with line._lock:
            line._closed = True
            line._socket.disable_monitor()
            for part in (line._monitor, line._socket):
                if self._readers.pop(part, None):
                    self._poller.unregister(part)
                part.close(None if linger else 0)

    def reply(self, caller: Caller, tag: str, meta: Mapping[str, Any] | None = None) -> bool:
        """False if the caller has gone, or has long stopped reading."""
        try:
            self._port.send_multipart([caller, *pack(tag, {}, None, meta)], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def call_soon(self, function: Callable[[], None]) -> None:
        """Have the polling thread run `function`, unless the switchboard closes first."""
        self._calls.put(function)
        with contextlib.suppress(OSError):
            self._button.send(b"!")

    def poll(self, timeout: float | None) -> Iterator[Event]:
        """Sleep until something happens or `timeout` seconds pass, and yield what did."""
        wait = None if timeout is None else math.ceil(max(timeout, 0) * 1000)
        ready = [source for source, _ in self._poller.poll(wait)]
        if len(ready) > 1:
            # What a rank said before it hung up is read first, since it gives the reason.
            monitors = {line._monitor: line._socket for line in self._lines}
            ready = [source for source in ready if monitors.get(source) not in ready]
        for source in ready:
            if source in self._readers and (event := self._readers[source]()):
                yield event

    def close(self) -> None:
        for line in list(self._lines):
            self.hang_up(line, linger=True)
        self._context.destroy()
        self._bell.close()
        self._button.close()

    def _watch(self, source: Any, read: Callable[[], Event | None]) -> None:
        self._readers[source] = read
        self._poller.register(source, zmq.POLLIN)

    def _run_call(self) -> None:
        self._bell.recv(1)
        self._calls.get()()

    def _read_port(self) -> Event | None:
        parts = [self._port.recv(0, False)]
        while parts[-1].more:
            parts.append(self._port.recv(0, False))
        caller, *frames = [part.bytes for part in parts]
        if take := self._diverted.get(frames[0]):
            take(caller, frames)
            return None
        return _event(caller, frames)

    def _read_monitor(self, line: Line) -> Event | None:
        state = _LINE_EVENTS.get(recv_monitor_message(line._monitor)["event"])
        return Changed(line, state) if state else None

    def _judge(self, gate: "zmq.Socket[bytes]", admits: Callable[[IP], bool]) -> None:
        version, request, _, address, *_ = gate.recv_multipart()
        try:
            ip = caller_ip(address.decode())
        except ValueError:  # the caller left before its address could be read
            ip = None
        admitted = ip is not None and admits(ip)
        if ip and not admitted and ip not in self._refused:
            if len(self._refused) >= 1024:
                self._refused.clear()
            self._refused.add(ip)
            log.warning("refused a connection from %s, which is not in --peers or --allow-from", ip)
        gate.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])


def _event(source: Line | Caller, frames: list[bytes]) -> Event:
    try:
        return Received(source, unpack(frames))
    except WireError as error:
        return Garbled(source, error)
