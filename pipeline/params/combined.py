"""The options of combined mode: experts, or layers, on a peer."""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.address import listed, parse_address
from pipeline.errors import InputError
from pipeline.options import Kind, OptionError, flag, one_of, option
from pipeline.placement import parse_split

from .ring import RingOptions

MAX_ENGINES = 64
SOLO, COMBINED = "solo", "combined"
COMBINED_STATIC = "combined_static"  # the error of asking a ring split by layers for solo

_mode = one_of(SOLO, COMBINED)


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


# fmt: off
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
        return self.combined_tensor_split or super().split
