"""A tensor-parallel group's connections, over which the computing thread itself sends and gathers.

csrc/group.c moves the bytes. cluster/transport/group_link.py makes the connections.
"""

import socket
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import GroupError
from pipeline.system import watchdog

with suppress(ImportError):  # without the C there are no groups, which the options check
    from . import _native

EVERYONE = -1
MAX_MESSAGE_BYTES = 1 << 30
_TROUBLES = "", "its connection closed", "it sent a damaged message"  # as Trouble in group.h


class Peer(NamedTuple):
    """The connection to one other member."""

    name: str  # for messages
    socket: socket.socket
    cipher: tuple[int, int]  # the addresses of its two functions, or zeros for a plain link
    keys: tuple[bytes, bytes]  # to send, and to receive


class Columns(NamedTuple):
    """An array on the host, of which each member has the columns between two of `edges`."""

    own: NDArray[Any]  # `rows` rows of them, with four bytes a value. Unused if there are none
    whole: NDArray[Any] | None  # where all go, unless only another member gets them
    rows: int
    edges: tuple[int, ...]
    accumulate: bool = False


class Codec(Protocol):
    """A lossy datatype for what a group gathers."""

    def encode(self, x: NDArray[np.float32]) -> bytes: ...

    def decode(self, payload: bytes, rows: int, width: int) -> NDArray[np.float32]: ...


class Totals(NamedTuple):
    """A member's traffic so far."""

    exchanges: int = 0
    exchange_bytes_sent: int = 0
    exchange_wait_s: float = 0.0


class _Watch:
    """Is told by the C of failures and long waits. The sockets close once the C has let it go."""

    def __init__(self, peers: Mapping[int, Peer]) -> None:
        self.peers, self.is_closed = peers, False
        for peer in peers.values():
            weakref.finalize(self, peer.socket.close)

    def __call__(self, member: int, trouble: int, waited_s: float) -> None:
        if trouble == len(_TROUBLES):
            raise MemoryError
        # Long enough for a member whose own thread has hung to say so first.
        patience_s = 2 * watchdog.allowance()
        if trouble or self.is_closed or waited_s > patience_s:
            cause = _TROUBLES[trouble] or f"it has sent nothing for {waited_s:.0f} s"
            raise GroupError(f"{self.peers[member].name} is lost to its group: {cause}", member)
        watchdog.advance()


class Group:
    """The ranks that share some layers, as member `own` sees them. Member 0 leads.

    With `packs`, every member's products take rows that are already rounded to 8 bits.
    It is for one thread, but any may call `close` and read `totals`.
    """

    def __init__(self, own: int, peers: Mapping[int, Peer], packs: bool) -> None:
        self.own, self.size, self.packs = own, len(peers) + 1, packs
        self.others = sorted(peers)
        self.codec: Codec | None = None  # all members must have the same one for a batch
        self._watch = _Watch(peers)
        links: list[Any] = [None] * self.size
        for member, peer in peers.items():
            peer.socket.setblocking(False)
            peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            links[member] = peer.socket.fileno(), *peer.cipher, *peer.keys
        self.handle = _native.group(links, own, self._watch)

    @property
    def totals(self) -> Totals:
        return Totals(*_native.group_totals(self.handle))

    @property
    def is_closed(self) -> bool:
        return self._watch.is_closed

    @property
    def is_encrypted(self) -> bool:
        return all(any(peer.cipher) for peer in self._watch.peers.values())

    def socket_to(self, member: int) -> socket.socket:
        return self._watch.peers[member].socket

    def send(self, members: Sequence[int], message: bytes | memoryview) -> None:
        for member in members:
            _native.send_message(self.handle, member, message)
        _native.flush_messages(self.handle)

    def receive(self, member: int, limit: int = MAX_MESSAGE_BYTES) -> bytearray:
        return _native.receive_message(self.handle, member, limit)

    def has_message(self, member: int, seconds: float) -> bool:
        """Whether one begins to come within that time, or else `receive` would raise."""
        return _native.has_message(self.handle, member, seconds)

    def begin(
        self,
        exact: Sequence[Columns],
        coded: Sequence[Columns] = (),
        to: int = EVERYONE,
        context: object = None,
    ) -> None:
        """Begin a gather. Several may be open, and finish in order. `context` may record it."""
        for array in coded:
            start, stop = array.edges[self.own : self.own + 2]
            if self.codec and array.rows and start < stop:
                own = array.own.reshape(array.rows, -1)
                payload = self.codec.encode(own)
                for member in self.others:
                    _native.send_message(self.handle, member, payload)
                # What the others will make of it, so that all members go on with the same values.
                own[:] = self.codec.decode(payload, *own.shape)
        _native.gather(context, self.handle, tuple(exact), to, False)

    def finish(
        self,
        exact: Sequence[Columns],
        coded: Sequence[Columns] = (),
        to: int = EVERYONE,
        context: object = None,
    ) -> None:
        for own, whole, rows, edges, accumulate in coded:
            for member, (start, stop) in enumerate(pairwise(edges)):
                if self.codec and whole is not None and rows and start < stop:
                    values = own.reshape(rows, -1)
                    if member != self.own:
                        values = self.codec.decode(bytes(self.receive(member)), rows, stop - start)
                    place = whole.reshape(rows, -1)[:, start:stop]
                    place[:] = place + values if accumulate else values
        _native.gather(context, self.handle, tuple(exact), to, True)

    def close(self) -> None:
        """End any wait, here and at the other members."""
        self._watch.is_closed = True
        for peer in self._watch.peers.values():
            with suppress(OSError):
                peer.socket.shutdown(socket.SHUT_RDWR)
