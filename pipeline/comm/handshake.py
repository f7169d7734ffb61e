"""The two ends of a connection to a rank's port: how it is encrypted, and who is kept out.

ZeroMQ tells a caller with the wrong key only that the connection closed, as it does when a rank
dies or a proxy has nothing behind it. And when one side does not encrypt, only the quicker may
learn of it. So a caller whose handshake fails looks again, in a way that tells both sides.
"""

import contextlib
import itertools
import logging
import socket
import struct
import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import zmq

from pipeline.address import Address

from .keys import KEY_VARIABLE, ClusterKey, published_key
from .network import IP, caller_ip, is_loopback
from .wire import FRAGMENT_BYTES, Frame, put_frames

log = logging.getLogger(__name__)

_GOODBYE_MS = 300  # how long a closing socket may take to send its last words
_PATIENCE_S = 2.0
_CURVE_BYTES = 33  # what encryption adds to a frame
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"  # ZMTP's signature and major version
_GREETING_BYTES = 64
_MECHANISM = slice(12, 32)
_monitors = itertools.count()

FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_ANSWERED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_EVENTS = FAILED | _ANSWERED | zmq.EVENT_DISCONNECTED
_GIVE_A_KEY = f"--cluster-key FILE or {KEY_VARIABLE}"
_REPEAT_S = 10.0  # a refused caller tries again ten times a second
_MAX_REMEMBERED = 1024
_HANDSHAKE_MS = 10_000  # for which a caller that says nothing may hold a descriptor


class Refusal(Enum):
    """Why a port keeps a caller out."""

    ADDRESS = (
        "{name} does not admit this machine's address. Its log shows the address: "
        "give it the same --peers, or add that to its --allow-from."
    )
    WRONG_KEY = "wrong cluster key: {name} holds another one. Copy one key to both."
    NO_KEY_HERE = "missing cluster key: {name} needs one. Give it here by {flags}."
    NO_KEY_THERE = "missing cluster key: {name} has none. Give it this one by {flags}."
    IN_CLEAR = (
        "{name} does not encrypt. If it is of an earlier release, upgrade it. If it "
        "listens on loopback behind a forwarder, give both sides {flags}."
    )

    def explain(self, name: str) -> str:
        """For the caller's user. `name` is the rank that was called."""
        return self.value.format(name=name, flags=_GIVE_A_KEY)


def new_socket(context: "zmq.Context[Any]", kind: int, address: Address) -> "zmq.Socket[bytes]":
    made: zmq.Socket[bytes] = context.socket(kind)
    made.linger = _GOODBYE_MS
    made.ipv6 = ":" in address.host
    made.maxmsgsize = FRAGMENT_BYTES + _CURVE_BYTES
    return made


def new_monitor(watched: "zmq.Socket[bytes]", events: int) -> "zmq.Socket[bytes]":
    """Call `watched.monitor(None)` before closing this, or ZeroMQ's thread may block on it."""
    endpoint = f"inproc://monitor-{next(_monitors)}"
    watched.monitor(endpoint, events)
    monitor: zmq.Socket[bytes] = watched.context.socket(zmq.PAIR)
    monitor.rcvhwm = 0  # a full queue would block that thread too
    monitor.connect(endpoint)
    return monitor


def read_monitor(monitor: "zmq.Socket[bytes]") -> tuple[int, int, str]:
    """The next event, its detail, and the endpoint that was called."""
    numbers, endpoint = monitor.recv_multipart()
    event, detail = struct.unpack("=HI", numbers)
    return event, detail, endpoint.decode()


def _greet(address: Address, ours: bytes) -> bytes | None:
    """A port's security mechanism. It hears ours only afterwards, so both learn of a mismatch."""
    try:
        with socket.create_connection(address, _PATIENCE_S) as link, link.makefile("rb") as reader:
            link.sendall(_GREETING_START)
            greeting = reader.read(_GREETING_BYTES)
            if len(greeting) < _GREETING_BYTES or greeting[0] != _GREETING_START[0]:
                return None
            theirs = greeting[_MECHANISM].rstrip(b"\0")
            if theirs != ours:
                link.sendall((b"\1" + ours).ljust(_GREETING_BYTES - len(_GREETING_START), b"\0"))
            return theirs
    except OSError:
        return None


def _hangs_up(address: Address, key: ClusterKey) -> bool:
    """Whether a port ends a handshake with this key before it judges the caller."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    link = new_socket(context, zmq.DEALER, address)
    key.secure_caller(link)
    monitor = new_monitor(link, FAILED | _ANSWERED)
    try:
        link.connect(f"tcp://{address}")
        return bool(monitor.poll(int(_PATIENCE_S * 1000)) and read_monitor(monitor)[0] & FAILED)
    finally:
        link.monitor(None)
        context.destroy(0)


class Dealer:
    """A DEALER socket with its monitor. The address must be an IP address.

    With no key it uses the published one, except on loopback. There the port decides: one that
    other machines can reach as well encrypts, and any other does not. So such a dealer is
    `adaptable`: it starts in clear, and its owner calls `adapt` if `diagnose` says to.
    """

    def __init__(
        self,
        context: "zmq.Context[Any]",
        address: Address,
        key: ClusterKey | None,
        queue: int = 0,
        more_events: int = 0,
    ) -> None:
        self._context, self._address, self._key = context, address, key
        self._queue, self._events = queue, _EVENTS | more_events
        self.adaptable = not key and is_loopback(address.host)
        self._encrypts = not self.adaptable
        # Messages from before the first handshake, which ZeroMQ drops if that fails.
        self._early: list[list[bytes]] | None = [] if self.adaptable else None
        self._connect()

    def send(self, frames: Sequence[Frame]) -> None:
        """Raises zmq.Again if `queue` messages are waiting, or after a refusal."""
        put_frames(self.socket, frames)
        self.keep(frames)

    def keep(self, frames: Sequence[Frame]) -> None:
        """Have `adapt` send this message."""
        if self._early is not None:
            self._early.append([bytes(frame) for frame in frames])

    def forget(self) -> None:
        """For when a handshake has succeeded."""
        self._early = None

    def diagnose(self) -> Refusal | bool:
        """Why a handshake failed: a refusal, True if `adapt` mends it, or False if not keys.

        It blocks for a few round trips, and may run on any thread.
        """
        address, ours = self._address, b"CURVE" if self._encrypts else b"NULL"
        theirs = _greet(address, ours)
        if {ours, theirs} == {b"CURVE", b"NULL"}:
            return self.adaptable or (Refusal.NO_KEY_THERE if self._key else Refusal.IN_CLEAR)
        if not ours == theirs == b"CURVE" or not _hangs_up(address, self._key or published_key()):
            return False
        is_keyed = not self._key or _hangs_up(address, published_key())
        # A port that greets both before and after it hangs up on a handshake has not merely died.
        if _greet(address, ours) != ours:
            return False
        if not self._key:
            return Refusal.NO_KEY_HERE
        return Refusal.WRONG_KEY if is_keyed else Refusal.NO_KEY_THERE

    def adapt(self) -> None:
        """Connect as the port expects, with a new socket and monitor."""
        self.close(linger=False)
        self._encrypts = not self._encrypts
        self._connect()
        for frames in self._early or ():
            with contextlib.suppress(zmq.Again):  # refused already, which the monitor reports
                put_frames(self.socket, frames)

    def redial(self) -> None:
        """For after a refusal, when ZeroMQ has dropped what was queued and dials no more."""
        self._early = [] if self._early is not None else None
        with contextlib.suppress(zmq.ZMQError):
            self.socket.disconnect(f"tcp://{self._address}")
        self.socket.connect(f"tcp://{self._address}")

    def close(self, linger: bool) -> None:
        self.socket.monitor(None)
        self.monitor.close(0)
        self.socket.close(None if linger else 0)

    def _connect(self) -> None:
        self.socket = new_socket(self._context, zmq.DEALER, self._address)
        if self._encrypts:
            (self._key or published_key()).secure_caller(self.socket)
        self.socket.sndhwm = self._queue
        self.monitor = new_monitor(self.socket, self._events)
        self.socket.connect(f"tcp://{self._address}")


class Gate:
    """Judges each connection to a port, by its key and its address.

    Make it before the port binds. Its owner polls `requests` and `failures`.
    """

    def __init__(
        self, port: "zmq.Socket[Any]", key: ClusterKey | None, admits: Callable[[IP], bool]
    ) -> None:
        self._port, self._key, self._admits = port, key, admits
        self._said: dict[str, float] = {}
        self._in_clear: set[str] = set()  # endpoints
        # ZeroMQ asks this socket about each connection, before it accepts any message from it.
        self.requests: zmq.Socket[bytes] = port.context.socket(zmq.REP)
        self.requests.linger = 0
        self.requests.bind("inproc://zeromq.zap.01")
        port.zap_domain = b"ring"
        port.handshake_ivl = _HANDSHAKE_MS
        self.failures = new_monitor(port, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)

    def prepare(self, address: Address, forwarded: bool) -> None:
        """Before each bind. Only an address that no other machine reaches goes unencrypted."""
        if self._key or forwarded or not caller_ip(address.host).is_loopback:
            (self._key or published_key()).secure_port(self._port)
        else:
            self._port.curve_server = False
            self._in_clear.add(f"tcp://{address}")

    def judge(self) -> None:
        version, request, _, address, _, mechanism, *credentials = self.requests.recv_multipart()
        try:
            ip = caller_ip(address.decode())
        except ValueError:  # the caller left before its address could be read
            ip = None
        status = b"400"
        if self._key and not (mechanism == b"CURVE" and self._key.is_holder(credentials[0])):
            self._warn(f"refused a connection from {ip}, which does not hold the cluster key")
        elif ip and self._admits(ip):
            status = b"200"
        elif ip:
            self._warn(f"refused a connection from {ip}, which is not in --peers or --allow-from")
        self.requests.send_multipart([version, request, status, b"", b"", b""])

    def report_failure(self) -> None:
        """These callers never come as far as `judge`, so ZeroMQ does not give their addresses."""
        _, cause, endpoint = read_monitor(self.failures)
        has_another_key = cause == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
        mismatch = cause == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
        if self._key and has_another_key:
            self._warn(
                "refused a connection: wrong cluster key, or none. The caller does not hold this "
                f"rank's, whose fingerprint is {self._key.fingerprint}."
            )
        elif self._key and mismatch:
            self._warn("refused a connection: missing cluster key. The caller has none.")
        elif has_another_key or (mismatch and endpoint in self._in_clear):
            self._warn(
                "refused a connection: missing cluster key. The caller has one, and this rank has "
                f"none: give it by {_GIVE_A_KEY}."
            )
        elif mismatch and not _is_on_loopback(endpoint):  # where it will try again, encrypted
            self._warn(
                "refused a connection that was not encrypted. If the caller is of an earlier "
                "release, upgrade it."
            )

    def close(self) -> None:
        self._port.monitor(None)

    def _warn(self, text: str) -> None:
        now = time.monotonic()
        if now >= self._said.get(text, now):
            if len(self._said) >= _MAX_REMEMBERED:
                self._said.clear()
            self._said[text] = now + _REPEAT_S
            log.warning("%s", text)


def _is_on_loopback(endpoint: str) -> bool:
    """The endpoint is empty if the caller left before it could be read."""
    host = endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    return not host or is_loopback(host)
