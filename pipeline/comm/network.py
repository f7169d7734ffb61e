"""From the addresses in a rank's flags to IP addresses: where it listens, dials and admits."""

import ipaddress
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address

from pipeline.address import Address, Network, parse_address, parse_origin
from pipeline.errors import InputError, RingError
from pipeline.params import ContextParams

IP = IPv4Address | IPv6Address

_ANYWHERE: dict[int, IP] = {4: IPv4Address("0.0.0.0"), 6: IPv6Address("::")}


def resolve(host: str) -> list[IP]:
    """A host's addresses, IPv4 first, so that every rank settles on the same one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"the host name {host!r} cannot be resolved: {error}") from None
    addresses = dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found)
    return sorted(addresses, key=lambda address: address.version)


class AddressBook:
    """The other machines as one rank's machine sees them. A name is resolved only once."""

    def __init__(self, params: ContextParams, keyed: bool = False) -> None:
        self._params = params
        self._known: dict[str, list[IP]] = {}
        named = params.peers or params.named_workers
        others = [ip for ip in (self._ips(one)[0] for one in named) if not ip.is_loopback]
        hosts = [ip for one in named for ip in self._ips(one)]
        networks: list[Network] = []
        for origin in map(parse_origin, params.allow_from):
            if isinstance(origin, str):
                hosts += resolve(origin)
            else:
                networks.append(origin)

        self.listen = self._ring_address(others)
        # Where the ring needs another address, --listen is a second door to the same port.
        asked = self.dial(params.listen) if params.listen else None
        self.also = asked if asked != self.listen else None
        bound = [ipaddress.ip_address(one.host) for one in (self.listen, asked) if one]
        self.is_private = all(ip.is_loopback for ip in bound) and not others
        if asked and bound[-1].is_loopback:
            hosts.append(bound[-1])
        self._refuse_if_unsound(keyed, bool(asked and not bound[-1].is_loopback), others)
        self._open_to_all = keyed and not params.allow_from  # the key decides instead
        self._admitted = {"flags": networks + _networks(hosts)}

    def dial(self, address: str) -> Address:
        return Address(str(self._ips(address)[0]), parse_address(address).port)

    def own_address(self, towards: Address | None = None) -> str:
        """Where a rank at `towards` can reach this one."""
        if self._params.peers:
            return self._params.peers[self._params.rank]
        if towards and ipaddress.ip_address(self.listen.host).is_unspecified:
            try:
                return str(Address(str(source_towards(towards)), self.listen.port))
            except OSError as error:
                raise RingError(f"there is no route to {towards}: {error.strerror}") from None
        return str(self.listen)

    def admit(self, purpose: str, addresses: Iterable[str]) -> None:
        """Admit these ranks' machines as well, in place of the last ones for this purpose."""
        hosts = [ip for address in addresses for ip in self._ips(address)]
        self._admitted = self._admitted | {purpose: _networks(hosts)}

    def admits(self, ip: IP) -> bool:
        admitted = (network for group in self._admitted.values() for network in group)
        return self._open_to_all or any(ip in network for network in admitted)

    def _ips(self, address: str) -> list[IP]:
        host = parse_address(address).host
        if host not in self._known:
            self._known[host] = resolve(host)
        return self._known[host]

    def _ring_address(self, others: list[IP]) -> Address:
        params = self._params
        if params.peers:
            own, ip = parse_address(params.peers[params.rank]), self._ips(self.own_address())[0]
            if params.bind:
                own = parse_address(params.bind, default_port=own.port)
                ip = resolve(own.host)[0]
            elif ip.is_loopback and others and own.host not in (str(ip), "localhost"):
                # Debian points a machine's own name at 127.0.1.1, where no peer could reach it.
                ip = _ANYWHERE[others[0].version]
            return Address(str(ip), own.port)
        afar = params.discover or others  # workers that could not reach a head on loopback
        if params.listen and not (afar and self._ips(params.listen)[0].is_loopback):
            return self.dial(params.listen)
        if others or not params.named_workers:
            ip = _ANYWHERE[max((other.version for other in others), default=4)]
        else:
            ip = source_towards(self.dial(params.named_workers[0]))
        with socket.socket(socket.AF_INET if ip.version == 4 else socket.AF_INET6) as held:
            held.bind((str(ip), 0))
            return Address(str(ip), held.getsockname()[1])

    def _refuse_if_unsound(self, keyed: bool, exposed: bool, others: list[IP]) -> None:
        params = self._params
        if (params.join or params.discover) and not keyed:
            raise InputError(
                f"--{'join' if params.join else 'discover'} needs --cluster-key FILE, so that "
                "strangers stay out. `pipeline-ctl keygen FILE` makes one."
            )
        if exposed and not (keyed or params.allow_from or others):
            raise InputError(
                f"--listen {params.listen} is open to other machines, so it needs --allow-from "
                "with their addresses, or --cluster-key"
            )


def _networks(hosts: list[IP]) -> list[Network]:
    if any(host.is_loopback and host.version == 4 for host in hosts):
        hosts = [*hosts, IPv4Address("127.0.0.1")]  # the source of every connection within 127/8
    return [ipaddress.ip_network(host) for host in hosts]


def source_towards(address: Address) -> IP:
    """This machine's address on its route there. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as asker:
        asker.connect(address)
        return caller_ip(asker.getsockname()[0])


def is_loopback(host: str) -> bool:
    """Whether a connection to this IP address stays within the machine."""
    ip = caller_ip(host)
    return ip.is_loopback or ip.is_unspecified


def caller_ip(text: str) -> IP:
    """A connection's source as ZeroMQ gives it, with IPv4 taken out of its IPv6 wrapping."""
    ip = ipaddress.ip_address(text.partition("%")[0])
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip
