"""The options of `pipeline-bench streaming`, other than those of the ring."""

from dataclasses import dataclass
from typing import Any

from pipeline.address import listed
from pipeline.options import Params, integer, number, option
from pipeline.params import MAX_CONTEXT


def _windows(value: Any) -> tuple[int, ...]:
    return tuple(map(integer(1, 1 << 16), listed(value)))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class StreamingParams(Params):
    memory_share: float = option(
        0.5, number(0.01, 0.99), "X",
        "without --max-memory: the share of the model that all ranks together have memory for",
        "measures")
    windows: tuple[int, ...] = option(
        (2,), _windows, "N,N", "values of --n-layer-window to compare with one lap", "measures")
    decode_tokens: int = option(
        16, integer(1, MAX_CONTEXT), "N", "tokens to decode in each run", "measures", "-n")
    runs: int = option(
        3, integer(1, 1000), "N", "runs of each setting, in turn", "measures")
# fmt: on
