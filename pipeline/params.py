"""Every option, once. Flags, their help and their defaults all come from these fields."""

import os
import re
from dataclasses import MISSING, dataclass, field
from typing import Any, Self

from .address import listed, parse_address, parse_origin
from .datatypes import BUILT_IN, load_plugins, normal_form, per_link
from .errors import InputError
from .options import Params, flag, integer, number, one_of, option, switch
from .placement import parse_split

DATATYPES = BUILT_IN
MAX_RANKS = 256
MAX_CONTEXT = 1 << 24
MAX_CHUNK = 2048
_TRACE_FILE = "pipeline-trace.json"


def _model(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{value!r} is not a path or a hub id")
    return str(os.fspath(value))


def _path(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not isinstance(path, str) or not path or "\0" in path:
        raise InputError(f"{value!r} is not a path")
    return path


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


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]{1,3})?", name):
        raise InputError(f"{value!r} is not cpu, cuda:N or mps")
    return name


def _plugins(value: Any) -> tuple[str, ...]:
    files = (value,) if isinstance(value, str | os.PathLike) else tuple(value)
    load_plugins(files)
    return tuple(map(os.path.realpath, files))


def _stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError("each stop string must be text, and not empty")
    return stops


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CommParams(Params):
    """How a rank codes the activations that it sends."""

    datatype: str = option(
        "f32", normal_form, "TYPE",
        "what the ranks send: a datatype from the list below, or one for each link, as in "
        "rot4/f16/f32", "wire")
    sparse_percentage: float = option(
        50, number(1, 100), "P",
        "the share of each token's values that the sparse types KEEP, 1 to 100", "wire")
    compress: str = option(
        "none", one_of("none", "lz4"), "none|lz4", "compress each tensor that shrinks", "wire")

    @classmethod
    def _prefix(cls) -> str:
        return "comm_"


@dataclass(frozen=True, kw_only=True)
class ContextParams(Params):
    """The model, this rank's place in the ring, and how it computes."""

    model: str = option(
        MISSING, _model, "MODEL", "a GGUF file, a model folder, a hub id, or hub-id:QUANT",
        "model", "-m")
    context: int = option(
        0, integer(0, MAX_CONTEXT), "N", "the most tokens in a sequence; 0 takes the model's limit",
        "model", "-c", "--ctx-size")
    quant: str | None = option(
        None, one_of("q8_0", "q4_0"), "q8_0|q4_0", "quantise float weights as they load", "model")
    cache_type: str = option(
        "f16", one_of("f16", "f32", "q8_0"), "f16|f32|q8_0", "how keys and values are kept",
        "model")

    local: int | None = option(
        None, integer(1, MAX_RANKS), "N", "start N ranks on this machine", "ring")
    peers: tuple[str, ...] = option(
        (), _peers, "H:P,H:P", "every rank's address, in ring order", "ring")
    rank: int = option(
        0, integer(0, MAX_RANKS - 1), "N", "this process's place in --peers; 0 is the head", "ring")
    layer_split: tuple[float, ...] | None = option(
        None, parse_split, "A/B", "each rank's share of the layers, as in 10/22", "ring")
    bind: str | None = option(
        None, _bind, "HOST[:PORT]", "listen here instead of at this rank's entry in --peers",
        "ring")
    allow_from: tuple[str, ...] = option(
        (), _origins, "HOST,NET/BITS", "admit connections from these as well as from --peers",
        "ring", repeats=True)
    connect_timeout: float = option(
        120, number(0.1, 1e6), "S", "seconds to wait for the other ranks at the start", "ring")
    peer_timeout: float = option(
        10, number(0.1, 1e6), "S", "seconds of silence after which a rank counts as lost", "ring")
    on_failure: str = option("fail", one_of("fail"), "fail", "what a lost rank does to the run",
        "ring")
    once: bool = option(
        False, switch, "", "a worker exits with its head, and does not wait for the next", "ring")

    comm: CommParams = field(default_factory=CommParams)
    # Not one of the CommParams, which the head lends to its workers: a peer never names code.
    comm_plugin: tuple[str, ...] = option(
        (), _plugins, "FILE", "a Python file that registers a codec; may be repeated", "wire",
        repeats=True)

    threads: int | None = option(
        None, integer(1, 1024), "N", "threads for each rank (default: the cores, shared out)",
        "compute", "-t")
    backend: str | None = option(
        None, one_of("native", "torch"), "native|torch", "the ops (default: native on a CPU)",
        "compute")
    device: str = option("cpu", _device, "cpu|cuda:N|mps", "where this rank computes", "compute")
    gpu_layers: int | None = option(
        None, integer(0, 1 << 16), "N", "put only the first N of this rank's layers on --device",
        "compute", "-ngl")
    chunk_size: int | None = option(
        None, integer(1, MAX_CHUNK), "N",
        "prompt tokens in a batch (default: by the prompt and the ring)", "compute", "-ub")
    parallel: int = option(
        16, integer(1, 1024), "N", "requests that run together; more wait their turn", "compute")

    trace: str | None = option(
        None, _path, "FILE", f"write every rank's timeline in FILE, or with none in {_TRACE_FILE}",
        "study", "--enable-comm-compute-log", bare=_TRACE_FILE)
    dump_folder: str | None = option(
        None, _path, "DIR", "write each activation that this rank sends or receives in DIR",
        "study")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.local and self.peers:
            raise InputError("--local and --peers conflict: --local chooses its own addresses")
        for name in ("rank", "bind", "allow_from"):
            if getattr(self, name) and not self.peers:
                other = "conflicts with --local" if self.local else "needs --peers"
                raise InputError(f"{flag(name)} {other}")
        if self.rank >= self.ranks:
            last = self.ranks - 1
            raise InputError(f"--rank {self.rank} is not in --peers, whose last rank is {last}")
        if self.layer_split and len(self.layer_split) != self.ranks:
            raise InputError(
                f"--layer-split has {len(self.layer_split)} shares, but the ring has "
                f"{self.ranks} rank{'s' * (self.ranks > 1)}"
            )
        per_link(self.comm.datatype, self.ranks)
        if self.backend == "native" and self.device != "cpu":
            raise InputError(f"--backend native conflicts with --device {self.device}")
        if self.gpu_layers is not None and self.device == "cpu":
            raise InputError("--gpu-layers needs --device cuda:N or --device mps")

    @classmethod
    def of(cls, **options: Any) -> Self:
        if "comm_plugin" in options:  # first, since comm_datatype may name what they register
            options["comm_plugin"] = cls._convert("comm_plugin", options["comm_plugin"])
        return super().of(**options)

    @property
    def ranks(self) -> int:
        return self.local or len(self.peers) or 1


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Params):
    """How one request picks its tokens, and when it ends."""

    max_tokens: int = option(
        -1, integer(-1, 1 << 31), "N", "tokens to generate; -1 runs to an end token or the context",
        "sampling", "-n", "--n-predict")
    temp: float = option(
        0.8, number(0, 1e6), "T", "temperature; 0 is greedy", "sampling", "--temperature")
    top_k: int = option(
        40, integer(0, 1 << 31), "K", "keep the K likeliest tokens; 0 keeps all", "sampling")
    top_p: float = option(
        0.95, number(0, 1), "P", "keep the fewest tokens whose probabilities reach P", "sampling")
    min_p: float = option(
        0.05, number(0, 1), "P", "drop tokens less than P times as likely as the best", "sampling")
    repeat_penalty: float = option(
        1, number(1e-3, 1e3), "X", "shrink the logits of recent tokens by this factor", "sampling")
    presence_penalty: float = option(
        0, number(-1e3, 1e3), "X", "subtract X from the logits of recent tokens", "sampling")
    frequency_penalty: float = option(
        0, number(-1e3, 1e3), "X", "subtract X for each time that a token is recent", "sampling")
    repeat_last_n: int = option(
        64, integer(-1, 1 << 31), "N", "how many tokens are recent; -1 is all", "sampling")
    seed: int = option(
        -1, integer(-1, (1 << 64) - 1), "N", "the random seed; -1 draws one", "sampling", "-s")
    stop: tuple[str, ...] = option(
        (), _stops, "TEXT", "end before this text; may be repeated", "sampling", repeats=True)
    ignore_eos: bool = option(False, switch, "", "never pick an end token", "sampling")
# fmt: on
