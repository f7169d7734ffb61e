"""The options of pipeline-bench plan."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.bench.link import LinkShape
from pipeline.errors import InputError
from pipeline.options import Params, integer, option

_OWN_OPTIONS = ("threads", "max_memory", "disk_rate", "backend", "device", "expert_cache")


class Rig(NamedTuple):
    """What makes one rank unlike the others."""

    options: dict[str, str]
    link: LinkShape | None


def _rig(text: Any) -> Rig:
    if isinstance(text, Rig):
        return text
    options, link = {}, None
    for word in str(text).split():
        name, _, value = word.partition("=")
        if name == "link":
            link = LinkShape.parse(value)
        elif name.replace("-", "_") in _OWN_OPTIONS and value:
            options[name.replace("-", "_")] = value
        else:
            names = ", ".join((*_OWN_OPTIONS, "link")).replace("_", "-")
            raise InputError(f"{word!r} is not NAME=VALUE with one of {names}")
    return Rig(options, link)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class PlanBenchParams(Params):
    machine: tuple[Rig, ...] = option(
        (), lambda texts: tuple(map(_rig, texts)), "SETTINGS",
        "one rank, as in 'threads=1 max-memory=1GiB link=50mbit,5ms'; the first is the head",
        "measure", repeats=True)
    step: int | None = option(
        None, integer(1, 1 << 16), "N", "layers between the cuts tried (default: an eighth of all)",
        "measure")
    decode_tokens: int = option(
        64, integer(2, 1 << 16), "N", "tokens to time in each stream", "measure", "-n")
    runs: int = option(
        3, integer(1, 1000), "N", "further runs of the plan and the two best splits", "measure")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= len(self.machine) <= 8:
            raise InputError("give --machine for each of 2 to 8 ranks, the head first")
# fmt: on
