"""The options that say who is in the ring, and what a lost rank does to it."""

from dataclasses import dataclass
from typing import Any

from pipeline.address import listed, parse_address, parse_origin
from pipeline.errors import InputError
from pipeline.options import (
    Kind,
    OptionError,
    Params,
    flag,
    integer,
    number,
    one_of,
    option,
    path,
    switch,
)
from pipeline.placement import parse_split

MAX_RANKS = 256


def _peers(value: Any) -> tuple[str, ...]:
    peers = tuple(str(parse_address(entry)) for entry in listed(value))
    if len(peers) > MAX_RANKS:
        raise InputError(f"a ring has at most {MAX_RANKS} ranks")
    for peer in peers:
        if peers.count(peer) > 1:
            raise InputError(f"{peer} is listed twice, but each rank needs its own address")
        if parse_address(peer).host in ("0.0.0.0", "::"):
            raise InputError(f"other ranks cannot reach {peer}; give that address to --bind")
    return peers


def _bind(value: Any) -> str:
    parse_address(str(value), default_port=1)
    return str(value).strip()


def _origins(value: Any) -> tuple[str, ...]:
    entries = [entry for item in listed(value) for entry in listed(item)]
    return tuple(str(parse_origin(entry)) for entry in entries)


def _listen(value: Any) -> str:
    text = str(value).strip()
    return str(parse_address(f"127.0.0.1:{text}" if text.isdigit() else text))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class RingOptions(Params):
    """This process's role, the other ranks' addresses, and the time-outs between them."""

    role: str | None = option(
        None, one_of("standalone", "head", "worker"), "standalone|head|worker",
        "what this process is (default: as the other flags imply)", "ring")
    local: int | None = option(
        None, integer(1, MAX_RANKS), "N", "start N ranks on this machine", "ring")
    peers: tuple[str, ...] = option(
        (), _peers, "H:P,H:P", "every rank's address, in ring order", "ring", kind=Kind.LIST)
    rank: int = option(
        0, integer(0, MAX_RANKS - 1), "N", "this process's place in --peers; 0 is the head", "ring")
    layer_split: tuple[float, ...] | None = option(
        None, parse_split, "A/B", "each rank's share of the layers, as in 10/22", "ring",
        kind=Kind.LIST)
    bind: str | None = option(
        None, _bind, "HOST[:PORT]", "listen here instead of at this rank's entry in --peers",
        "ring")
    listen: str | None = option(
        None, _listen, "[HOST:]PORT",
        "where a worker waits for a head, or a head answers pipeline-ctl; on loopback unless HOST "
        "is given", "ring", "--ggml-rpc-port")
    join: bool = option(
        False, switch, "", "be a worker that heads with the same key can discover", "ring")
    discover: bool = option(
        False, switch, "", "gather the workers that were started with --join", "ring")
    discover_wait: float = option(
        3, number(0, 1e6), "S", "seconds for which --discover gathers before the ring starts",
        "ring")
    cluster_key: str | None = option(
        None, path, "FILE", "admit only holders of this key, and talk only to them", "ring")
    allow_from: tuple[str, ...] = option(
        (), _origins, "HOST,NET/BITS", "admit connections from these as well as from --peers",
        "ring", repeats=True)
    connect_timeout: float = option(
        120, number(0.1, 1e6), "S", "seconds to wait for the other ranks at the start", "ring")
    peer_timeout: float = option(
        10, number(0.1, 1e6), "S", "seconds of silence after which a rank counts as lost", "ring")
    on_failure: str = option(
        "recover", one_of("recover", "fail"), "recover|fail",
        "when a rank is lost, go on with the others, or end the run", "ring")
    once: bool = option(
        False, switch, "", "a worker exits with its head, and does not wait for the next", "ring")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.local and self.peers:
            message = "--local and --peers conflict: --local chooses its own addresses"
            raise OptionError(message, "local", "peers")
        for name in ("rank", "bind"):
            if getattr(self, name) and not self.peers:
                other = "conflicts with --local" if self.local else "needs --peers"
                raise OptionError(f"{flag(name)} {other}", name, "local")
        if self.allow_from and not (self.peers or self.listen or self.join or self.discover
                                    or self.named_workers):
            other = "conflicts with --local" if self.local else "needs --peers or --listen"
            raise OptionError(f"--allow-from {other}", "allow_from", "local")
        self._check_role()
        if self.rank >= self.ranks:
            message = f"--rank {self.rank} is not in --peers, whose last rank is {self.ranks - 1}"
            raise OptionError(message, "rank", "peers")
        if self.layer_split and len(self.layer_split) != self.ranks:
            raise OptionError(
                f"--layer-split has {len(self.layer_split)} shares, but the ring has "
                f"{self.ranks} rank{'s' * (self.ranks > 1)}", "layer_split"
            )

    def _check_role(self) -> None:
        conflicts = {
            "join": ("local", "peers", "discover", "layer_split"),
            "discover": ("local", "layer_split"),
            "role standalone": ("local", "peers", "join", "discover"),
            "role head": ("rank", "join"),
            "role worker": ("local", "discover"),
            "rank": ("discover",),
        }
        for name, others in conflicts.items():
            if name == f"role {self.role}" or getattr(self, name, False):
                for other in filter(lambda other: getattr(self, other), others):
                    raise OptionError(
                        f"--{name} conflicts with {flag(other)}", name.split()[0], other)
        if self.role == "worker" and self.peers and not self.rank:
            raise InputError("--role worker with --peers needs its --rank, from 1 on")
        if self.role == "worker" and not (self.peers or self.listen or self.join):
            raise InputError("--role worker needs --listen PORT, --join, or --rank and --peers")

    @property
    def has_port(self) -> bool:
        return self.ranks > 1 or self.is_worker or self.discover or bool(self.listen)

    @property
    def is_worker(self) -> bool:
        return self.rank > 0 or self.role == "worker" or self.join

    @property
    def named_workers(self) -> tuple[str, ...]:
        """The addresses of the ranks after the head, as far as the flags give them."""
        return self.peers[1:]

    @property
    def split(self) -> tuple[float, ...] | None:
        """Each rank's share of the layers, under whichever flag it was given."""
        return self.layer_split

    @property
    def ranks(self) -> int:
        return self.local or 1 + len(self.named_workers)
# fmt: on
