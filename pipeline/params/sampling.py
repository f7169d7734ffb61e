"""The options of one request."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import InputError
from pipeline.options import Params, integer, number, option, switch


def _stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError("each stop string must be text, and not empty")
    return stops


# fmt: off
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
