"""From the addresses in a rank's flags to IP addresses: where it listens, dials and admits."""

import ipaddress
import socket
from ipaddress import IPv4Address, IPv6Address

from ..address import Address, Network, parse_address, parse_origin
from ..errors import InputError
from ..params import ContextParams

IP = IPv4Address | IPv6Address


def _resolve(host: str) -> list[IP]:
    """A host's addresses, IPv4 first, so that every rank settles on the same one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"the host name {host!r} cannot be resolved: {error}") from None
    addresses = dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found)
    return sorted(addresses, key=lambda address: address.version)


class Neighbourhood:
    """The ring as one rank's machine sees it. Names are resolved once, here."""

    def __init__(self, params: ContextParams) -> None:
        peers = [parse_address(peer) for peer in params.peers]
        resolved = [_resolve(peer.host) for peer in peers]
        self.dial = [Address(str(ips[0]), p.port) for ips, p in zip(resolved, peers, strict=True)]

        own, ip = peers[params.rank], resolved[params.rank][0]
        others = [ips[0] for ips in resolved if not ips[0].is_loopback]
        if params.bind:
            own = parse_address(params.bind, default_port=own.port)
            ip = _resolve(own.host)[0]
        elif ip.is_loopback and others and own.host not in (str(ip), "localhost"):
            # Debian points a machine's own name at 127.0.1.1, where no peer could reach it.
            ip = ipaddress.ip_address("0.0.0.0" if others[0].version == 4 else "::")
        self.listen = Address(str(ip), own.port)
        self.is_private = ip.is_loopback and not others

        hosts = [address for ips in resolved for address in ips]
        self._admitted: list[Network] = []
        for origin in map(parse_origin, params.allow_from):
            if isinstance(origin, str):
                hosts += _resolve(origin)
            else:
                self._admitted.append(origin)
        if any(host.is_loopback and host.version == 4 for host in hosts):
            hosts.append(IPv4Address("127.0.0.1"))  # the source of every connection within 127/8
        self._admitted += [ipaddress.ip_network(host) for host in hosts]

    def admits(self, ip: IP) -> bool:
        return any(ip in network for network in self._admitted)


def caller_ip(text: str) -> IP:
    """A connection's source as ZeroMQ gives it, with IPv4 taken out of its IPv6 wrapping."""
    ip = ipaddress.ip_address(text.partition("%")[0])
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip
