"""A worker's side of discovery."""

import ipaddress
import logging
import secrets
import threading
from ipaddress import IPv4Interface

import zeroconf
from zeroconf import ServiceStateChange

from pipeline.address import Address
from pipeline.errors import InputError, RingError
from pipeline.params import ContextParams

from .notice import (
    HEAD_SERVICE,
    MAX_ADDRESSES,
    SERVICE,
    Notice,
    is_own_head,
    open_zeroconf,
    own_interfaces,
    required_key,
)

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 2.0  # for a cable plugged in, or a lease that came after this process started


class Announcer:
    """Announces the port that listens at `address`, from a thread of its own, until closed."""

    def __init__(self, params: ContextParams, address: Address) -> None:
        self._key = required_key(params)
        self._ip, self._port = ipaddress.ip_address(address.host), address.port
        if self._ip.version == 6 and not self._ip.is_unspecified:
            raise InputError(f"--join announces IPv4 addresses only, which {address} is not")
        self._name = f"worker-{secrets.token_hex(8)}.{SERVICE}"
        self._closing = threading.Event()
        self._has_heard_a_stranger = False
        self._interfaces = self._listening()
        self._zeroconf = open_zeroconf(self._interfaces)
        self._thread = threading.Thread(target=self._run, name="announcer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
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

    def _announce(self) -> zeroconf.ServiceBrowser:
        self._register()
        return zeroconf.ServiceBrowser(self._zeroconf, HEAD_SERVICE, [self._hear_head])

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
        except zeroconf.Error as error:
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
