"""A head's side of discovery."""

import contextlib
import logging
import re
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from zeroconf import DNSQuestionType, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf
from zeroconf import Error as ZeroconfError

from pipeline.address import Address
from pipeline.comm.calls import CallRefused
from pipeline.errors import RingError
from pipeline.params import ContextParams

from .notice import SERVICE, Notice, head_service, open_zeroconf, own_interfaces, required_key
from .race import race

log = logging.getLogger(__name__)

_ASK_EVERY_S = 10.0  # a browser soon stops asking, and an announcement can be lost
_CALL_EVERY_S = 2.0
_MAX_PAUSE_S = 30.0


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
                with contextlib.suppress(ZeroconfError):  # the next round tries again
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
        elif self._closing.is_set() or not _is_worker_name(name):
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
        try:
            while True:
                self._check()
                worker.wake.clear()
                if not (worker.chosen and (seconds := self._race([worker.chosen]))):
                    seconds = self._race(self._candidates(worker.notice))
                with self._lock:
                    worker.seconds = seconds
                    if not seconds and not worker.announced:
                        return self._workers.remove(worker)
                if not seconds and not worker.chosen and pause > _CALL_EVERY_S:  # a second time
                    places = " or ".join(map(str, self._candidates(worker.notice)))
                    self._say_once(
                        f"a worker is announced at {places}, but takes no call there. Behind a "
                        "firewall, give it an open port by --listen 0.0.0.0:PORT."
                    )
                worker.wake.wait(pause)
                pause = _CALL_EVERY_S if seconds else min(pause * 1.5, _MAX_PAUSE_S)
        except _Closed:
            return None

    def _candidates(self, notice: Notice) -> list[Address]:
        """An address that another machine shares with this one, as docker0's, would lead here."""
        ips = [interface.ip for interface in notice.interfaces]
        own = {interface.ip for interface in self._interfaces}
        return [Address(str(ip), notice.port) for ip in [i for i in ips if i not in own] or ips]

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


def _is_worker_name(name: str) -> bool:
    return re.fullmatch(rf"worker-[0-9a-f]{{16}}\.{re.escape(SERVICE)}", name) is not None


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
