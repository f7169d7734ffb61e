"""The options of combined mode: experts, or layers, on a peer."""

from dataclasses import dataclass
from typing import Any

from ..address import listed, parse_address
from ..options import one_of, option
from ..placement import parse_split
from .ring import RingOptions


def _engines(value: Any) -> tuple[str, ...]:
    return tuple(str(parse_address(entry)) for item in listed(value) for entry in listed(item))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CombinedOptions(RingOptions):
    rpc_engine: tuple[str, ...] = option(
        (), _engines, "HOST:PORT", "a peer started with --role worker; may be repeated",
        "combined mode", repeats=True)
    combined_ot_pattern: str | None = option(
        None, str, "REGEX", "the routed experts that the peers run, by GGUF tensor name",
        "combined mode")
    combined_split_mode: str = option(
        "expert", one_of("expert", "layer"), "expert|layer", "what the peers hold",
        "combined mode")
    combined_tensor_split: tuple[float, ...] | None = option(
        None, parse_split, "A/B", "in layer mode, the shares of the head and each peer",
        "combined mode")
    expert_residency: str = option(
        "both", one_of("both", "peer"), "both|peer",
        "who keeps the matched experts in memory", "combined mode")
    expert_mode: str = option(
        "combined", one_of("solo", "combined"), "solo|combined",
        "how requests run unless they say otherwise", "combined mode")

    @property
    def is_layer_mode(self) -> bool:
        return self.combined_split_mode == "layer"

    @property
    def named_workers(self) -> tuple[str, ...]:
        return self.rpc_engine if self.is_layer_mode else super().named_workers

    @property
    def split(self) -> tuple[float, ...] | None:
        return self.combined_tensor_split or super().split
# fmt: on
