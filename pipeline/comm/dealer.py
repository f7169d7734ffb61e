"""The calling end of a connection to a rank's port, and the choice of how it is encrypted."""

import contextlib
from collections.abc import Sequence
from typing import Any

import zmq

from pipeline.address import Address

from .handshake import FAILED, Refusal, greet, hangs_up, new_monitor, new_socket
from .keys import ClusterKey, published_key
from .network import is_loopback
from .wire import Frame, put_frames

_EVENTS = (
    FAILED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
)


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
        theirs = greet(address, ours)
        if {ours, theirs} == {b"CURVE", b"NULL"}:
            return self.adaptable or (Refusal.NO_KEY_THERE if self._key else Refusal.IN_CLEAR)
        if not ours == theirs == b"CURVE" or not hangs_up(address, self._key or published_key()):
            return False
        is_keyed = not self._key or hangs_up(address, published_key())
        # A port that greets both before and after it hangs up on a handshake has not merely died.
        if greet(address, ours) != ours:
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
