"""What workers and heads announce, and the networks on which they do."""

import hmac
import secrets
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Interface
from typing import Self

import psutil
from zeroconf import IPVersion, ServiceInfo, Zeroconf

from pipeline.comm.keys import ClusterKey, key_of
from pipeline.errors import InputError, RingError
from pipeline.params import ContextParams

SERVICE = "_pipeline-run._tcp.local."
HEAD_SERVICE = "_pipeline-head._tcp.local."
MAX_ADDRESSES = 12  # which fit the 255 bytes of one TXT entry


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
