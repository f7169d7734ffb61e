"""Making sockets, and finding out why a handshake with a rank's port failed.

ZeroMQ tells a caller with the wrong key only that the connection closed, as it does when a rank
dies or a proxy has nothing behind it. And when one side does not encrypt, only the quicker may
learn of it. So a caller whose handshake fails looks again, in a way that tells both sides.
"""

import itertools
import socket
import struct
from enum import Enum, auto
from typing import Any

import zmq

from pipeline.address import Address

from .keys import KEY_VARIABLE, ClusterKey
from .wire import FRAGMENT_BYTES

_GOODBYE_MS = 300  # how long a closing socket may take to send its last words
_PATIENCE_S = 2.0
_CURVE_BYTES = 33  # what encryption adds to a frame
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"  # ZMTP's signature and major version
_GREETING_BYTES = 64
_MECHANISM = slice(12, 32)
_monitors = itertools.count()

FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
GIVE_A_KEY = f"--cluster-key FILE or {KEY_VARIABLE}"


class Refusal(Enum):
    """Why a port keeps a caller out."""

    ADDRESS = auto()
    WRONG_KEY = auto()
    NO_KEY_HERE = auto()
    NO_KEY_THERE = auto()
    IN_CLEAR = auto()

    def explain(self, name: str) -> str:
        """For the caller's user. `name` is the rank that was called."""
        match self:
            case Refusal.ADDRESS:
                return (
                    f"{name} does not admit this machine's address. Its log shows the address: "
                    "give it the same --peers, or add that to its --allow-from."
                )
            case Refusal.WRONG_KEY:
                return f"wrong cluster key: {name} holds another one. Copy one key to both."
            case Refusal.NO_KEY_HERE:
                return f"missing cluster key: {name} needs one. Give it here by {GIVE_A_KEY}."
            case Refusal.NO_KEY_THERE:
                return f"missing cluster key: {name} has none. Give it this one by {GIVE_A_KEY}."
            case Refusal.IN_CLEAR:
                return (
                    f"{name} does not encrypt. If it is of an earlier release, upgrade it. If it "
                    f"listens on loopback behind a forwarder, give both sides {GIVE_A_KEY}."
                )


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


def greet(address: Address, ours: bytes) -> bytes | None:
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


def hangs_up(address: Address, key: ClusterKey) -> bool:
    """Whether a port ends a handshake with this key before it judges the caller."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    link = new_socket(context, zmq.DEALER, address)
    key.secure_caller(link)
    answered = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    monitor = new_monitor(link, FAILED | answered)
    try:
        link.connect(f"tcp://{address}")
        return bool(monitor.poll(int(_PATIENCE_S * 1000)) and read_monitor(monitor)[0] & FAILED)
    finally:
        link.monitor(None)
        context.destroy(0)
