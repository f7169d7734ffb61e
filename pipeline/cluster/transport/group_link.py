"""Connecting the members of a tensor-parallel group, and timing such a connection.

Each member dials those after it, so the head never listens. The head makes a secret for the group
and passes it over the ring's links. A greeting proves knowledge of it, and each direction's key is
derived from it.
"""

import errno
import hmac
import ipaddress
import selectors
import socket
import statistics
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from pipeline.address import Address
from pipeline.cluster.protocol import Link, RankInfo
from pipeline.comm.network import AddressBook, caller_ip, is_loopback
from pipeline.comm.probe import LinkSpeed
from pipeline.errors import GroupError, InputError, RingError, WireError
from pipeline.kernels.gpus import NOT_BUILT, has_native_ops
from pipeline.kernels.group import Columns, Group, Peer
from pipeline.params.ring import EXCHANGE_PORT_OFFSET

from .endpoint import Endpoint

SECRET_BYTES = 32
LEAST_PATIENCE_S = 2.0
_GREETING = struct.Struct("<BBB32s")  # from, to, traits, and their HMAC
_LOOK_EVERY_S = 0.02
_MOST_CALLERS = 256  # that have not greeted yet; the oldest gives way
_TIMING = struct.Struct("<II")  # values in each exchange, and how many exchanges
_SMALL, _LARGE, _MOST_ROUNDS, _TIMING_S = 256, 16384, 100, 0.05


class _Traits(IntFlag):
    PACKS = 1
    REMOTE = 2  # the connection leaves the machine, as this end sees it
    HAS_AES = 4


class Member(NamedTuple):
    """One rank of a group, as the others reach it."""

    name: str
    address: Address


def exchange_port(port: int) -> int:
    """The one that goes with a rank's port, unless --exchange-port names another."""
    return port + EXCHANGE_PORT_OFFSET * (1 if port + EXCHANGE_PORT_OFFSET < 1 << 16 else -1)


def member_at(name: str, address: Address, port: int) -> Member:
    """`address` is the rank's own, and `port` that of its Listener."""
    return Member(name, Address(address.host, port or exchange_port(address.port)))


class Listener:
    """A worker's exchange port, which is open only while a group forms.

    `port` is the one to dial, or 0 for that which goes with the rank's address.
    """

    def __init__(self, address_book: AddressBook, given: tuple[int, int] | None) -> None:
        if not has_native_ops():
            raise InputError(f"this rank cannot be in a tensor-parallel group: {NOT_BUILT}")
        host, own = address_book.listen
        self.port, port = given or (0, exchange_port(own))
        self._admits = address_book.admits
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            if given or error.errno != errno.EADDRINUSE or not address_book.is_private:
                raise RingError(
                    f"cannot listen for its group on {Address(host, port)}: {error.strerror}. "
                    "Give it another --exchange-port."
                ) from None
            self._socket = socket.create_server((host, 0), family=family)  # no firewall is between
            self.port = self._socket.getsockname()[1]
        self._socket.setblocking(False)

    def accept(
        self, take: Callable[[socket.socket, bytes], bool], count: int, check: Callable[[], None]
    ) -> None:
        """Offer each caller's greeting to `take`, until that has kept `count` of them."""
        callers: dict[socket.socket, bytes] = {}  # what each has said so far

        def admit() -> None:
            with suppress(OSError):
                caller, source = self._socket.accept()
                callers[caller] = b""
                selector.register(caller, selectors.EVENT_READ, caller)
                if not self._admits(caller_ip(source[0])):
                    drop(caller).close()

        def drop(caller: socket.socket) -> socket.socket:
            selector.unregister(caller)
            del callers[caller]
            return caller

        def is_kept(caller: socket.socket) -> bool:
            more = b""
            with suppress(OSError):
                more = caller.recv(_GREETING.size - len(callers[caller]))
            heard = callers[caller] = callers[caller] + more
            if more and len(heard) < _GREETING.size:
                return False
            if not (kept := take(drop(caller), heard)):
                caller.close()
            return kept

        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            try:
                while count:
                    check()
                    for key, _ in selector.select(_LOOK_EVERY_S):
                        if key.data:
                            count -= is_kept(key.data)
                        else:
                            admit()
                    if len(callers) > _MOST_CALLERS:
                        drop(next(iter(callers))).close()
            finally:
                for caller in callers:
                    caller.close()

    def close(self) -> None:
        self._socket.close()


def connect(
    own: int,
    members: Sequence[Member],
    secret: bytes,
    listener: Listener | None,
    packs: bool,
    patience_s: float,
    check: Callable[[], None],
) -> Group:
    """Join the group as member `own`. Only `check` ends the wait for earlier members' calls."""
    peers: dict[int, Peer] = {}
    theirs: list[int] = []

    def traits_on(connection: socket.socket) -> int:
        remote = not is_loopback(connection.getpeername()[0])
        return _Traits.PACKS * packs | _Traits.REMOTE * remote | _Traits.HAS_AES * _has_aes()

    def greeting(sender: int, receiver: int, traits: int) -> bytes:
        proof = hmac.digest(secret, b"greeting" + bytes([sender, receiver, traits]), "sha256")
        return _GREETING.pack(sender, receiver, traits, proof)

    def keep(connection: socket.socket, heard: bytes, expected: Sequence[int]) -> bool:
        if len(heard) != _GREETING.size:
            return False
        sender, _, traits, _ = _GREETING.unpack(heard)
        is_due = sender in expected and sender not in peers
        if not (is_due and hmac.compare_digest(heard, greeting(sender, own, traits))):
            return False
        ours = traits_on(connection)
        if sender < own:
            connection.sendall(greeting(own, sender, ours))
        sending, receiving = (
            hmac.digest(secret, b"key" + bytes(ends), "sha256")
            for ends in ((own, sender), (sender, own))
        )
        is_plain = not (ours | traits) & _Traits.REMOTE
        cipher = (0, 0) if is_plain else _cipher(bool(ours & traits & _Traits.HAS_AES))
        peers[sender] = Peer(members[sender].name, connection, cipher, (sending, receiving))
        theirs.append(traits)
        return True

    def take(caller: socket.socket, heard: bytes) -> bool:
        with suppress(OSError):
            return keep(caller, heard, range(own))
        return False

    def dial(to: int) -> None:
        name, address = members[to]
        deadline = time.monotonic() + patience_s
        while True:
            with ExitStack() as stack:
                try:
                    connection = stack.enter_context(socket.create_connection(address, 1))
                    connection.sendall(greeting(own, to, traits_on(connection)))
                    if keep(connection, _answer(connection, deadline, check), [to]):
                        stack.pop_all()
                        return
                    problem = "what answers there is not that rank"
                except OSError as error:
                    problem = error.strerror or "no answer"
            check()
            if time.monotonic() > deadline:
                raise GroupError(
                    f"{name} cannot be reached on its exchange port, {address}: {problem}. Open "
                    "that port, give it another --exchange-port, or use --tensor-parallel 1.",
                    to,
                )
            time.sleep(_LOOK_EVERY_S)

    try:
        for later in reversed(range(own + 1, len(members))):  # the last is first to listen
            dial(later)
        if listener:
            listener.accept(take, own, check)
    except BaseException:
        for peer in peers.values():
            peer.socket.close()
        raise
    return Group(own, peers, packs and all(traits & _Traits.PACKS for traits in theirs))


def join(
    endpoint: Endpoint,
    info: RankInfo,
    link: Link,
    listener: Listener | None,
    packs: bool,
    check: Callable[[], None],
) -> Group:
    """Connect a rank to its group in an epoch."""
    ranks, book = info.group, endpoint.address_book
    if (len(link.ports), len(link.secret)) != (len(ranks), SECRET_BYTES):
        raise WireError("the ports or the secret do not fit the rank's group")
    members = [
        member_at(info.name(rank), book.dial(info.ring[rank]), port)
        for rank, port in zip(ranks, link.ports, strict=True)
    ]
    own, patience_s = info.rank - ranks.start, max(endpoint.params.peer_timeout, LEAST_PATIENCE_S)
    return connect(own, members, link.secret, listener, packs, patience_s, check)


def _answer(connection: socket.socket, deadline: float, check: Callable[[], None]) -> bytes:
    heard = b""
    connection.settimeout(_LOOK_EVERY_S)
    while len(heard) < _GREETING.size:
        try:
            if not (more := connection.recv(_GREETING.size - len(heard))):
                break
            heard += more
        except TimeoutError:
            check()
            if time.monotonic() > deadline:
                raise
    return heard


def _has_aes() -> bool:
    from nacl._sodium import lib

    return bool(lib.sodium_init() >= 0 and lib.crypto_aead_aes256gcm_is_available())


def _cipher(has_aes: bool) -> tuple[int, int]:
    """libsodium's functions, for the C to call: AES-256-GCM, or else ChaCha20-Poly1305."""
    from nacl._sodium import ffi, lib

    name = "aes256gcm" if has_aes else "chacha20poly1305_ietf"
    seal, unseal = (ffi.addressof(lib, f"crypto_aead_{name}_{way}crypt") for way in ("en", "de"))
    return int(ffi.cast("uintptr_t", seal)), int(ffi.cast("uintptr_t", unseal))


def time_exchange(pair: Group) -> LinkSpeed:
    """The delay of one exchange and the rate of a large one, with a member in `answer_timing`."""

    def seconds(values: int) -> float:
        first = min(_exchanges(pair, values, 2, asks=True))
        rounds = min(int(_TIMING_S / first), _MOST_ROUNDS)
        # Two members can fall into a rhythm of one long exchange and one short.
        times = _exchanges(pair, values, rounds + rounds % 2, asks=True) if rounds > 3 else []
        pairs = [(a + b) / 2 for a, b in zip(times[::2], times[1::2], strict=True)]
        return statistics.median(pairs or _exchanges(pair, values, 2, asks=True))

    small, large = seconds(_SMALL), seconds(_LARGE)
    pair.send(pair.others, _TIMING.pack(0, 0))
    rate = 4 * (_LARGE - _SMALL) / max(large - small, 1e-6)
    return LinkSpeed(rate, max(small - 4 * _SMALL / rate, 1e-6))


def answer_timing(pair: Group) -> None:
    while len(asked := pair.receive(0, _TIMING.size)) == _TIMING.size and any(asked):
        values, rounds = _TIMING.unpack(asked)
        _exchanges(pair, min(values, _LARGE), min(rounds, _MOST_ROUNDS), asks=False)


def _exchanges(pair: Group, values: int, rounds: int, asks: bool) -> list[float]:
    if asks:
        pair.send(pair.others, _TIMING.pack(values, rounds))
    own = np.random.default_rng().random(values, np.float32)  # which no tunnel can compress
    arrays, times = [Columns(own, np.empty(2 * values, "f4"), 1, (0, values, 2 * values))], []
    for _ in range(rounds):
        began = time.perf_counter()
        pair.begin(arrays)
        pair.finish(arrays)
        times.append(time.perf_counter() - began)
    return times
