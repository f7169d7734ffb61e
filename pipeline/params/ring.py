"""The options that say who is in the ring, what a lost rank does to it, and who runs experts."""

import re
import socket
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
from pipeline.placement import MAX_GROUP, parse_split

MAX_RANKS = 256
MAX_ENGINES = 64
MAX_NAME = 64
EXCHANGE_PORT_OFFSET = 1000
SOLO, COMBINED = "solo", "combined"
COMBINED_STATIC = "combined_static"  # the error of asking a ring split by layers for solo
_mode = one_of(SOLO, COMBINED)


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


def _engines(value: Any) -> tuple[str, ...]:
    engines = tuple(str(parse_address(entry)) for item in listed(value) for entry in listed(item))
    if len(engines) > MAX_ENGINES:
        raise InputError(f"a rank has at most {MAX_ENGINES} peers")
    for engine in engines:
        if engines.count(engine) > 1:
            raise InputError(f"{engine} is listed twice")
        if parse_address(engine).host in ("0.0.0.0", "::"):
            raise InputError(f"{engine} is an address to listen on; give one that reaches the peer")
    return engines


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else tuple(value)
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise InputError(f"{pattern!r} is not a regular expression, such as 'ffn_.*_exps'")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"'{pattern:.200}' is not a regular expression: {error}") from None
    return patterns


def _bind(value: Any) -> str:
    parse_address(str(value), default_port=1)
    return str(value).strip()


def _origins(value: Any) -> tuple[str, ...]:
    return tuple(str(parse_origin(entry)) for item in listed(value) for entry in listed(item))


def _listen(value: Any) -> str:
    text = str(value).strip()
    return str(parse_address(f"127.0.0.1:{text}" if text.isdigit() else text))


def _name(value: Any) -> str:
    if not (isinstance(value, str) and 0 < len(value.strip()) <= MAX_NAME and value.isprintable()):
        raise InputError(f"{value!r:.80} is not 1 to {MAX_NAME} printable characters")
    return value.strip()


def _group_size(value: Any) -> int | str:
    is_auto = isinstance(value, str) and value.strip().lower() == "auto"
    return "auto" if is_auto else int(integer(1, MAX_GROUP)(value))


def _exchange_port(value: Any) -> str:
    return ":".join(str(integer(1, 65535)(port)) for port in str(value).split(":", 1))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class RingOptions(Params):
    """This process's role, the other ranks' addresses, and the time-outs between them."""

    role: str | None = option(
        None, one_of("standalone", "head", "worker"), "standalone|head|worker",
        "what this process is (default: as the other flags imply)", "ring")
    name: str | None = option(
        None, _name, "NAME", "what this machine is called (default: its host name)", "ring")
    local: int | None = option(
        None, integer(1, MAX_RANKS), "N", "start N ranks on this machine", "ring")
    peers: tuple[str, ...] = option(
        (), _peers, "H:P,H:P", "every rank's address, in ring order", "ring", kind=Kind.LIST)
    rank: int = option(
        0, integer(0, MAX_RANKS - 1), "N", "this process's place in --peers; 0 is the head", "ring")
    layer_split: tuple[float, ...] | None = option(
        None, parse_split, "A/B", "each rank's share of the layers, as in 10/22", "ring",
        kind=Kind.LIST)
    tensor_parallel: int | str = option(
        "auto", _group_size, "N|auto",
        "have each N ranks in turn share their layers, so that one reply is faster; auto does so "
        "where the plan predicts a gain", "ring", "-tp")
    exchange_port: str | None = option(
        None, _exchange_port, "PORT[:LISTEN]",
        "the port at which a worker's group reaches it, and the one to listen on if that is "
        f"another (default: its own port + {EXCHANGE_PORT_OFFSET})", "ring")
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
    use_all: bool = option(
        False, switch, "", "give layers to every worker, even if the ring is faster without some",
        "ring")
    standby: bool = option(
        False, switch, "", "a worker with -m takes over when its head is lost, and serves", "ring")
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
        if self.group_size > self.ranks and not (self.discover or self.is_worker):
            raise OptionError(
                f"--tensor-parallel {self.group_size} needs as many ranks, but the ring has "
                f"{self.ranks}", "tensor_parallel"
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
        if self.standby and not self.is_worker:
            message = "--standby is for a worker: add --join, or --rank and --peers"
            raise OptionError(message, "standby")
        if self.standby and self.once:
            raise OptionError("--standby conflicts with --once", "standby", "once")

    @property
    def machine_name(self) -> str:
        return self.name or socket.gethostname().partition(".")[0][:MAX_NAME] or "unnamed"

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
    def ranks(self) -> int:
        return self.local or 1 + len(self.named_workers)

    @property
    def group_size(self) -> int:
        """1 unless the flags ask for groups."""
        return self.tensor_parallel if isinstance(self.tensor_parallel, int) else 1

    @property
    def stages(self) -> int:
        """The groups and lone ranks that a batch goes round, as far as the flags say."""
        return -(-self.ranks // self.group_size)

    @property
    def exchange_ports(self) -> tuple[int, int] | None:
        """The one that is dialled, and the one that is listened on."""
        ports = list(map(int, self.exchange_port.split(":"))) if self.exchange_port else []
        return (ports[0], ports[-1]) if ports else None


@dataclass(frozen=True, kw_only=True)
class CombinedOptions(RingOptions):
    """Which peers run experts or layers for this rank, and which ones they run."""

    rpc_engine: tuple[str, ...] = option(
        (), _engines, "HOST:PORT", "a peer started with --role worker; may be repeated",
        "combined mode", repeats=True)
    combined_ot_pattern: tuple[str, ...] = option(
        (), _patterns, "REGEX",
        "the routed experts that the peers run, by GGUF tensor name (default: all); give one, or "
        "one for each peer", "combined mode", repeats=True)
    combined_split_mode: str = option(
        "expert", one_of("expert", "layer"), "expert|layer", "what the peers hold",
        "combined mode")
    combined_tensor_split: tuple[float, ...] | None = option(
        None, parse_split, "A/B", "in layer mode, the shares of the head and each peer",
        "combined mode", kind=Kind.LIST)
    expert_residency: str = option(
        "both", one_of("both", "peer"), "both|peer",
        "who keeps the matched experts in memory", "combined mode")
    expert_mode: str = option(
        COMBINED, _mode, "solo|combined", "how requests run unless they say otherwise",
        "combined mode")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.combined_ot_pattern:
            self._require_expert_peers("combined_ot_pattern", "--combined-ot-pattern")
        if self.expert_residency == "peer":
            self._require_expert_peers("expert_residency", "--expert-residency peer")
        if self.rpc_engine and self.role == "standalone":
            message = "--rpc-engine conflicts with --role standalone; use --role head"
            raise OptionError(message, "rpc_engine", "role")
        for own in {self.listen, *self.peers[self.rank : self.rank + 1]} & set(self.rpc_engine):
            message = f"--rpc-engine names {own}, which is this process's own address"
            raise OptionError(message, "rpc_engine")
        if self.is_layer_mode:
            self._check_layer_mode()
        elif self.combined_tensor_split:
            message = "--combined-tensor-split needs --combined-split-mode layer"
            raise OptionError(message, "combined_tensor_split")
        if (patterns := len(self.combined_ot_pattern)) not in (0, 1, len(self.rpc_engine)):
            raise OptionError(
                f"--combined-ot-pattern is given {patterns} times, and --rpc-engine names "
                f"{len(self.rpc_engine)}: give one pattern, or one for each peer",
                "combined_ot_pattern",
            )

    def _require_expert_peers(self, name: str, spelt: str) -> None:
        if self.is_layer_mode:
            mode = "--combined-split-mode layer, in which a peer holds whole layers"
            raise OptionError(f"{spelt} conflicts with {mode}", name, "combined_split_mode")
        if not self.rpc_engine:
            raise OptionError(f"{spelt} needs --rpc-engine HOST:PORT", name)

    def _check_layer_mode(self) -> None:
        def refusal(problem: str, *others: str) -> OptionError:
            message = f"--combined-split-mode layer {problem}"
            return OptionError(message, "combined_split_mode", *others)

        if self.is_worker:
            raise refusal("is for the head; this is a worker")
        for name in ("local", "peers", "discover"):
            if getattr(self, name):
                why = "its ring is the head and each --rpc-engine"
                raise refusal(f"conflicts with {flag(name)}: {why}", name)
        if not self.rpc_engine:
            raise refusal("needs --rpc-engine HOST:PORT")
        if shares := self.combined_tensor_split:
            if self.layer_split:
                message = "--combined-tensor-split and --layer-split conflict: give one"
                raise OptionError(message, "combined_tensor_split", "layer_split")
            if len(shares) != self.ranks:
                raise OptionError(
                    f"--combined-tensor-split needs {self.ranks} shares, for the head and each "
                    f"--rpc-engine, but has {len(shares)}",
                    "combined_tensor_split",
                )
        self.checked_mode(self.expert_mode)

    def checked_mode(self, mode: object) -> str:
        """An expert mode that a request may ask of this ring."""
        try:
            name: str = _mode(mode)
        except InputError as error:
            raise InputError(f"expert_mode: {error}") from None
        if name == SOLO and self.is_layer_mode:
            raise InputError(
                f"{COMBINED_STATIC}: with --combined-split-mode layer the peers hold layers that "
                "the head lacks, so nothing can run solo"
            )
        return name

    @property
    def is_layer_mode(self) -> bool:
        return self.combined_split_mode == "layer"

    @property
    def expert_peers(self) -> tuple[str, ...]:
        return () if self.is_layer_mode else self.rpc_engine

    @property
    def named_workers(self) -> tuple[str, ...]:
        return self.rpc_engine if self.is_layer_mode else super().named_workers

    @property
    def split(self) -> tuple[float, ...] | None:
        """Each rank's share of the layers, under whichever flag it was given."""
        return self.combined_tensor_split or self.layer_split
