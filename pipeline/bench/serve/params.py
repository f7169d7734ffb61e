"""The options of pipeline-bench serve."""

from dataclasses import dataclass
from typing import Any

from pipeline.address import listed
from pipeline.options import Params, integer, number, one_of, option, size

PARTS = ("overhead", "turns", "soak")


def _parts(value: Any) -> tuple[str, ...]:
    return tuple(map(one_of(*PARTS), listed(value)))


def _counts(value: Any) -> tuple[int, ...]:
    return tuple(map(integer(1, 256), listed(value)))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ServeBenchParams(Params):
    parts: tuple[str, ...] = option(
        ",".join(PARTS), _parts, "LIST", "what to measure", "measure")
    runs: int = option(
        10, integer(1, 1000), "N", "overhead: pairs of runs, through HTTP and Python", "measure")
    streams: tuple[int, ...] = option(
        "1,8", _counts, "LIST", "overhead: requests at once", "measure")
    decode_tokens: int = option(
        128, integer(2, 1 << 16), "N", "overhead: tokens in each reply", "measure", "-n")
    chats: int = option(
        3, integer(1, 1000), "N", "turns: chats to time", "measure")
    chat_tokens: int = option(
        2000, integer(100, 1 << 20), "N", "turns: tokens in a chat's first prompt", "measure")
    clients: int = option(
        64, integer(1, 1024), "N", "soak: clients at once", "measure")
    seconds: float = option(
        60, number(1, 1e7), "S", "soak: how long", "measure")
    cancels: float = option(
        0.25, number(0, 0.9), "P", "soak: the share of requests that are cancelled", "measure")
    max_growth: int = option(
        "4MiB", size, "SIZE", "soak: the growth of a rank's memory that still counts as flat",
        "measure")
    seed: int = option(0, integer(0, 1 << 62), "N", "of the prompts and the cancels", "measure")
# fmt: on
