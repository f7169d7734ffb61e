"""The parser for network addresses, hosts and networks as users write them."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from .errors import InputError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<host>[^:\[\]]*))(?::(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"(?!-)[\w-]{1,63}(\.(?!-)[\w-]{1,63})*\.?", re.ASCII)


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str  # a lower-case name, or an IP address in its usual form
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str, default_port: int | None = None) -> Address:
    """Parse `HOST:PORT` or `[IPV6]:PORT`."""
    text = text.strip()
    match = _ADDRESS.fullmatch(text)
    if not match:
        raise InputError(f"{text!r} is not HOST:PORT. Put IPv6 in brackets, as in [::1]:7000")
    host = parse_host(match["host"] if match["v6"] is None else match["v6"], within=text)
    port = match["port"]
    if port is None and default_port:
        return Address(host, default_port)
    if port is None or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InputError(f"{text!r} needs a port from 1 to 65535, as in {Address(host, 7000)}")
    return Address(host, int(port))


def parse_host(text: str, within: str | None = None) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        if len(text) > 253 or not _HOST_NAME.fullmatch(text) or re.fullmatch(r"[0-9.]+", text):
            raise InputError(f"{within or text!r} has no valid host name or IP address") from None
    return text.lower()


def parse_origin(text: str) -> Network | str:
    """Parse an entry of --allow-from: a network such as 10.0.0.0/24, or a host."""
    text = text.strip()
    if "/" not in text:
        return parse_host(text.removeprefix("[").removesuffix("]"))
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise InputError(f"{text!r} is not a network such as 192.168.1.0/24") from None


def listed(items: str | Iterable[object]) -> list[str]:
    """The entries of a comma-separated string, or of a sequence."""
    if isinstance(items, str):
        return items.split(",")
    return [str(item) for item in items]
