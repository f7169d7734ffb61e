"""--join and --discover: workers announce themselves by zeroconf, and a head gathers them."""

import hmac
import logging
import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, ip_address
from typing import NamedTuple, Self

import numpy as np
import psutil
from zeroconf import (
    DNSQuestionType,
    IPVersion,
    ServiceBrowser,
    ServiceInfo,
    ServiceStateChange,
    Zeroconf,
)
from zeroconf import Error as ZeroconfError

from pipeline.address import Address
from pipeline.comm.calls import Call, CallRefused
from pipeline.comm.keys import ClusterKey, key_of
from pipeline.comm.wire import pack
from pipeline.errors import InputError, RingError
from pipeline.params import ContextParams

from .protocol import Tag

log = logging.getLogger(__name__)

SERVICE = "_pipeline-run._tcp.local."
HEAD_SERVICE = "_pipeline-head._tcp.local."
_WORKER_NAME = re.compile(rf"worker-[0-9a-f]{{16}}\.{re.escape(SERVICE)}")
MAX_ADDRESSES = 12  # which fit the 255 bytes of one TXT entry
_LOOK_EVERY_S = 2.0  # for a cable plugged in, or a lease that came after this process started
_ASK_EVERY_S = 10.0  # a browser soon stops asking, and an announcement can be lost
_CALL_EVERY_S = 2.0
_MAX_PAUSE_S = 30.0
# The race between one worker's addresses.
_PATIENCE_S = 2.0
_GRACE_S = 0.3  # how long after the first address another may answer
_BYTES = 256 << 10  # between a token's activations and a prompt chunk's: delay and rate both count
_ROUNDS = 5
_BUDGET_S = 0.5  # no round starts after this


@dataclass(frozen=True)
class Notice:
    """A zeroconf announcement of one rank.

    Anyone on the network can read it. Only a holder of the key can make or recognise one.
    """

    name: str  # random, and kept for as long as the process lives
    port: int
    interfaces: tuple[IPv4Interface, ...]

    def service(self, key: ClusterKey) -> ServiceInfo:
        at = ",".join(map(str, self.interfaces)).encode()
        return ServiceInfo(
            SERVICE,
            self.name,
            self.port,
            properties={b"at": at, b"proof": _proof(key, self.name, self.port, at)},
            server=f"{self.name.partition('.')[0]}.local.",
            addresses=[interface.ip.packed for interface in self.interfaces],
        )

    @classmethod
    def read(
        cls, key: ClusterKey, name: str, port: int, text: Mapping[bytes, bytes | None]
    ) -> Self | None:
        """None unless a holder of this key made it, so a stranger cannot have the head dial."""
        at = text.get(b"at") or b""
        if not hmac.compare_digest(text.get(b"proof") or b"", _proof(key, name, port, at)):
            return None
        return cls(name, port, tuple(map(IPv4Interface, at.decode().split(","))))


def _proof(key: ClusterKey, name: str, port: int, at: bytes) -> bytes:
    return key.sign("notice 1", f"{name} {port} ".encode() + at)[:16].hex().encode()


def head_service(key: ClusterKey) -> ServiceInfo:
    """A name and no more. It lets a worker with the wrong key say why no head calls."""
    nonce = secrets.token_hex(8)
    return ServiceInfo(HEAD_SERVICE, _head_name(key, nonce), 0, server=f"head-{nonce}.local.")


def is_own_head(key: ClusterKey, name: str) -> bool:
    return name == _head_name(key, name.partition("-")[0])


def _head_name(key: ClusterKey, nonce: str) -> str:
    return f"{nonce}-{key.sign('head 1', nonce.encode())[:8].hex()}.{HEAD_SERVICE}"


def required_key(params: ContextParams) -> ClusterKey:
    if key := key_of(params):
        return key
    raise InputError("discovery needs --cluster-key FILE. `pipeline-ctl keygen FILE` makes one.")


def own_interfaces() -> tuple[IPv4Interface, ...]:
    """This machine's IPv4 addresses on links that are up."""
    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    found = {
        IPv4Interface((entry.address, entry.netmask or 32))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name not in down
    }
    return tuple(sorted(found))


def open_zeroconf(interfaces: Iterable[IPv4Interface]) -> Zeroconf:
    try:
        return Zeroconf([str(one.ip) for one in interfaces], ip_version=IPVersion.V4Only)
    except OSError as error:
        raise RingError(
            f"discovery cannot use UDP port 5353: {error.strerror}. --peers works without it."
        ) from None


class Announcer:
    """Announces the port that listens at `address`, from a thread of its own, until closed."""

    def __init__(self, params: ContextParams, address: Address) -> None:
        self._key = required_key(params)
        self._ip, self._port = ip_address(address.host), address.port
        if self._ip.version == 6 and not self._ip.is_unspecified:
            raise InputError(f"--join announces IPv4 addresses only, which {address} is not")
        self._name = f"worker-{secrets.token_hex(8)}.{SERVICE}"
        self._closing = threading.Event()
        self._has_heard_a_stranger = False
        self._interfaces = self._listening()
        self._zeroconf = open_zeroconf(self._interfaces)
        self._thread = threading.Thread(target=self._run, name="announcer", daemon=True)
        self._thread.start()

    def close(self, wait: bool = True) -> None:
        """A process that lives on need not wait until the announcement is withdrawn."""
        self._closing.set()
        if wait:
            self._thread.join()

    def _listening(self) -> tuple[IPv4Interface, ...]:
        if self._ip.is_unspecified:
            return own_interfaces()
        exact = tuple(one for one in own_interfaces() if one.ip == self._ip)
        return exact or ((IPv4Interface(self._ip),) if self._ip.is_loopback else ())

    def _run(self) -> None:
        browser = self._announce()
        while not self._closing.wait(_LOOK_EVERY_S):
            if (interfaces := self._listening()) != self._interfaces:
                try:
                    fresh = open_zeroconf(interfaces)
                except RingError as error:
                    log.warning("%s", error)
                else:
                    browser.cancel()
                    self._zeroconf.close()
                    self._zeroconf, self._interfaces = fresh, interfaces
                    browser = self._announce()
        browser.cancel()
        self._zeroconf.close()

    def _announce(self) -> ServiceBrowser:
        self._register()
        return ServiceBrowser(self._zeroconf, HEAD_SERVICE, [self._hear_head])

    def _register(self) -> None:
        outward = [one for one in self._interfaces if not one.ip.is_loopback] or self._interfaces
        if not outward:
            log.warning("this machine has no IPv4 address to announce; waiting for one")
            return
        if len(outward) > MAX_ADDRESSES:
            log.warning("announcing only %d addresses; --listen chooses one", MAX_ADDRESSES)
        notice = Notice(self._name, self._port, tuple(outward[:MAX_ADDRESSES]))
        log.info(
            "announcing %s to heads with the cluster key whose fingerprint is %s",
            ", ".join(f"{one.ip}:{self._port}" for one in notice.interfaces),
            self._key.fingerprint,
        )
        try:  # The name is random, so there is no need to spend a second asking whether it is free.
            self._zeroconf.register_service(notice.service(self._key), cooperating_responders=True)
        except ZeroconfError as error:
            log.warning("the announcement failed, and will be repeated: %r", error)
            self._interfaces = ()

    def _hear_head(self, name: str, state_change: ServiceStateChange, **_: object) -> None:
        is_stranger = state_change is ServiceStateChange.Added and not is_own_head(self._key, name)
        if is_stranger and not self._has_heard_a_stranger:
            self._has_heard_a_stranger = True
            log.warning(
                "a head with another cluster key is looking for workers. If it is meant to use "
                "this one, one of them has the wrong key."
            )


class Heard(NamedTuple):
    """The workers that were announced in a while. None of them has been called."""

    own: list[list[str]]  # the addresses of each one that holds the key
    others: list[str]  # an address of each other one, which anyone may have made up

    def has_port(self, port: int) -> bool:
        addresses = [*self.others, *(one for places in self.own for one in places)]
        return any(one.endswith(f":{port}") for one in addresses)


def listen(key: ClusterKey | None, seconds: float) -> Heard:
    infos: dict[str, ServiceInfo] = {}

    def hear(zeroconf: Zeroconf, name: str, **_: object) -> None:
        if _WORKER_NAME.fullmatch(name) and (info := ServiceInfo(SERVICE, name)).request(
            zeroconf, 500
        ):
            infos[name] = info

    with closing(open_zeroconf(own_interfaces())) as zeroconf:
        browser = ServiceBrowser(zeroconf, SERVICE, [hear], question_type=DNSQuestionType.QM)
        time.sleep(seconds)
        browser.cancel()
    heard = Heard([], [])
    for name, info in infos.items():
        if key and (notice := Notice.read(key, name, info.port or 0, info.properties)):
            heard.own.append(list(map(str, _candidates(notice, own_interfaces()))))
        else:
            heard.others.extend(f"{host}:{info.port}" for host in info.parsed_addresses()[:1])
    return heard


def _candidates(notice: Notice, own: Iterable[IPv4Interface]) -> list[Address]:
    """An address that another machine shares with this one, as docker0's, would lead here."""
    ips, shared = [one.ip for one in notice.interfaces], {one.ip for one in own}
    return [Address(str(ip), notice.port) for ip in [i for i in ips if i not in shared] or ips]


class _Closed(Exception):
    """Raised on a finder's threads to end them."""


@dataclass(eq=False)
class _Worker:
    """A worker that has been announced, and how quickly each of its addresses answers."""

    notice: Notice
    announced: bool = True
    seconds: dict[Address, float] = field(default_factory=dict)  # at each address that answers
    chosen: Address | None = None  # kept while it answers: the head knows a worker by its address
    wake: threading.Event = field(default_factory=threading.Event)


class Finder:
    """Gathers the workers that hold this key, on threads of its own, until closed."""

    def __init__(self, params: ContextParams) -> None:
        self._key = required_key(params)
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []
        self._said: set[str] = set()
        self._closing = threading.Event()
        self._interfaces = own_interfaces()
        self._zeroconf = open_zeroconf(self._interfaces)
        self._thread = threading.Thread(target=self._browse, name="finder", daemon=True)
        self._thread.start()

    def addresses(self) -> list[str]:
        """One for each worker that answers. It never waits."""
        with self._lock:
            alive = [(worker, seconds) for worker in self._workers if (seconds := worker.seconds)]
            notices = [worker.notice for worker, _ in alive]
            for worker, seconds in alive:
                if worker.chosen not in seconds:
                    worker.chosen = choose(worker.notice, seconds, notices)
                    log.debug("found %s; seconds by address: %s", worker.chosen, seconds)
            return sorted({str(worker.chosen) for worker, _ in alive})

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with self._lock:
            for worker in self._workers:
                worker.wake.set()

    def _browse(self) -> None:
        # Answers by multicast, since one by unicast reaches only one process of this machine.
        introduced = None
        while not self._closing.is_set():
            browser = ServiceBrowser(
                self._zeroconf, SERVICE, [self._hear], question_type=DNSQuestionType.QM
            )
            if introduced is not self._zeroconf:
                with suppress(ZeroconfError):  # the next round tries again
                    name = head_service(self._key)
                    self._zeroconf.register_service(name, cooperating_responders=True)
                    introduced = self._zeroconf
            self._closing.wait(_ASK_EVERY_S)
            browser.cancel()
            if (interfaces := own_interfaces()) != self._interfaces:
                try:
                    stale, self._zeroconf = self._zeroconf, open_zeroconf(interfaces)
                except RingError as error:
                    self._say_once(str(error))
                else:
                    self._interfaces = interfaces
                    stale.close()
        self._zeroconf.close()

    def _hear(
        self, zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        if state_change is ServiceStateChange.Removed:
            with self._lock:
                for worker in self._workers:
                    if worker.notice.name == name:
                        worker.announced = False
                        worker.wake.set()
        elif self._closing.is_set() or not _WORKER_NAME.fullmatch(name):
            return
        elif (info := ServiceInfo(SERVICE, name)).request(zeroconf, 500) and info.port:
            if notice := Notice.read(self._key, name, info.port, info.properties):
                self._take(notice)
            else:
                self._say_once(
                    "ignoring workers that announce another cluster key than this head's, whose "
                    f"fingerprint is {self._key.fingerprint}"
                )

    def _take(self, notice: Notice) -> None:
        with self._lock:
            for worker in self._workers:
                known = worker.notice
                # The same process on other networks, or a new one where a killed one listened.
                same_place = (known.port, known.interfaces) == (notice.port, notice.interfaces)
                if known.name == notice.name or same_place:
                    worker.notice, worker.announced = notice, True
                    if known != notice:
                        worker.wake.set()
                    return
            worker = _Worker(notice)
            self._workers.append(worker)
        threading.Thread(target=self._follow, args=(worker,), daemon=True).start()

    def _follow(self, worker: _Worker) -> None:
        """A killed worker's announcement lingers for an hour, so only its answers count."""
        pause = _CALL_EVERY_S
        with suppress(_Closed):
            while True:
                self._check()
                worker.wake.clear()
                if not (worker.chosen and (seconds := self._race([worker.chosen]))):
                    seconds = self._race(_candidates(worker.notice, self._interfaces))
                with self._lock:
                    worker.seconds = seconds
                    if not seconds and not worker.announced:
                        self._workers.remove(worker)
                        return
                if not seconds and not worker.chosen and pause > _CALL_EVERY_S:  # a second time
                    places = " or ".join(map(str, _candidates(worker.notice, self._interfaces)))
                    self._say_once(
                        f"a worker is announced at {places}, but takes no call there. Behind a "
                        "firewall, give it an open port by --listen 0.0.0.0:PORT."
                    )
                worker.wake.wait(pause)
                pause = _CALL_EVERY_S if seconds else min(pause * 1.5, _MAX_PAUSE_S)

    def _race(self, addresses: list[Address]) -> dict[Address, float]:
        try:
            return race(addresses, self._key, self._check)
        except CallRefused as error:
            self._say_once(f"leaving out a worker: {error}")
            return {}

    def _check(self) -> None:
        if self._closing.is_set():
            raise _Closed

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)


def choose(
    notice: Notice, seconds: Mapping[Address, float], everyone: Collection[Notice]
) -> Address:
    """The fastest address, of those on the networks that most workers share.

    Workers send to each other, so a fast cable between the head and one of them does not serve.
    """
    networks = {str(interface.ip): interface.network for interface in notice.interfaces}

    def outsiders(address: Address) -> int:
        network = networks.get(address.host, ())
        return sum(not any(one.ip in network for one in other.interfaces) for other in everyone)

    return min(seconds, key=lambda address: (outsiders(address), seconds[address]))


def race(
    addresses: Sequence[Address], key: ClusterKey, check: Callable[[], None]
) -> dict[Address, float]:
    """The seconds of a transfer at each address that answers, infinite for one far behind.

    Raises CallRefused if none answers and one refuses.
    """
    with ExitStack() as stack:
        calls = [stack.enter_context(Call(one, key, _PATIENCE_S, check)) for one in addresses]
        calls = _answering(calls)
        seconds = {call.address: math.inf for call in calls}
        if len(calls) < 2:
            return seconds
        noise = np.frombuffer(os.urandom(_BYTES), np.float32)  # which no tunnel can compress
        frames = pack(Tag.PING, {"x": noise})
        deadline = time.monotonic() + _BUDGET_S
        for _ in range(_ROUNDS):
            for call in list(calls):
                limit = min(4 * min(seconds.values()) + 0.05, _PATIENCE_S)
                taken = _round_trip(call, frames, limit)
                seconds[call.address] = min(seconds[call.address], taken)  # noise only adds time
                if taken == math.inf:
                    calls.remove(call)
            if time.monotonic() > deadline:
                break
        return seconds


def _answering(calls: list[Call]) -> list[Call]:
    """In the order of their answers. All are asked at once, as a dead one takes long to tell."""
    waiting, answered, refusal = list(calls), [], None
    for call in calls:
        call.send(Tag.PING)
    deadline = time.monotonic() + _PATIENCE_S
    while waiting and time.monotonic() < deadline:
        for call in list(waiting):
            try:
                if not call.poll(10):
                    continue
                call.receive()
                answered.append(call)
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            except CallRefused as error:
                refusal = error
            except RingError:
                pass
            waiting.remove(call)
    if refusal and not answered:
        raise refusal
    return answered


def _round_trip(call: Call, frames: list[bytes], limit: float) -> float:
    began = time.perf_counter()
    with suppress(RingError):
        call.send_frames(frames)
        if call.poll(math.ceil(limit * 1000)):
            call.receive_frames()
            return time.perf_counter() - began
    return math.inf
