"""The options for studying a ring: slow links, traces and dumps."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from pipeline.address import listed
from pipeline.errors import InputError
from pipeline.options import Kind, OptionError, Params, flag, option, path, switch

_TRACE_FILE = "pipeline-trace.json"
_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_LINK = re.compile(rf"{_NUMBER}([kmg])bit(?:,{_NUMBER}(us|ms|s))?")
_BITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_LAYERS = re.compile(r"all|([0-9]{1,5})(?:-([0-9]{1,5})(?::([1-9][0-9]{0,4}))?)?")


@dataclass(frozen=True)
class LinkShape:
    """The rate and the delay of a link."""

    bits_per_s: float  # in each direction
    delay_s: float  # one way

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _LINK.fullmatch(text.lower().replace(" ", ""))
        if not match:
            raise InputError(f"{text!r} is not a rate and a delay such as 50mbit,5ms")
        rate = float(match[1]) * _BITS[match[2]]
        delay = float(match[3]) * _SECONDS[match[4]] if match[3] else 0.0
        if not 1e4 <= rate <= 1e10 or delay > 2:
            raise InputError(f"{text!r} is not a rate of 10kbit to 10gbit with a delay of up to 2s")
        return cls(rate, delay)

    def __str__(self) -> str:
        numbers = self.bits_per_s / 1e6, self.delay_s * 1e3  # with no exponent, which `parse` lacks
        return "{}mbit,{}ms".format(*(f"{x:f}".rstrip("0").rstrip(".") for x in numbers))


def as_link(value: Any) -> str:
    return str(LinkShape.parse(str(value)))


def _layers(value: Any) -> tuple[str, ...]:
    given = listed(value) if isinstance(value, str) else [value] if type(value) is int else value
    entries = tuple(str(entry).replace(" ", "").lower() for entry in given)
    for entry in entries:
        match = _LAYERS.fullmatch(entry)
        if not match or (match[2] and int(match[1]) > int(match[2])):
            raise InputError(f"{entry!r:.80} is not a number of layers such as 8, 4-28:4 or all")
    return entries


# fmt: off
@dataclass(frozen=True, kw_only=True)
class StudyOptions(Params):
    """What a rank records, and how slow a --local ring's links are made."""

    link: str | None = option(
        None, as_link, "RATE,DELAY", "slow each link of a --local ring, as in 50mbit,5ms", "study")
    trace: str | None = option(
        None, path, "FILE", f"write every rank's timeline in FILE, or with none in {_TRACE_FILE}",
        "study", "--enable-comm-compute-log", bare=_TRACE_FILE)
    dump_folder: str | None = option(
        None, path, "DIR", "write each activation that this rank sends or receives in DIR",
        "study")
    dump_layers: tuple[str, ...] = option(
        (), _layers, "N,N", "also dump the activations after N layers: 0,8 or 4-28:4 or all",
        "study", kind=Kind.LIST)
    dump_tokens: bool = option(
        False, switch, "", "put token ids in the dumps; the head then sends them to every rank",
        "study")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "dump_layers", "dump_tokens":
            if getattr(self, name) and not self.dump_folder:
                raise OptionError(f"{flag(name)} needs --dump-folder", name)

    @property
    def link_shape(self) -> LinkShape | None:
        return LinkShape.parse(self.link) if self.link else None

    def dumped_layers(self, layers: int, illegal_cuts: Collection[int]) -> frozenset[int]:
        """--dump-layers for one model. A range leaves out the places where it cannot be cut."""
        found: set[int] = set()
        for entry in self.dump_layers:
            match = _LAYERS.fullmatch(f"0-{layers}" if entry == "all" else entry)
            assert match
            first, last = int(match[1]), int(match[2] or match[1])
            if last > layers:
                raise InputError(f"--dump-layers {entry}: the model has only {layers} layers")
            if not (legal := set(range(first, last + 1, int(match[3] or 1))) - set(illegal_cuts)):
                raise InputError(
                    f"--dump-layers {entry}: the layers on either side share state, so the model "
                    "cannot be stopped there"
                )
            found |= legal
        return frozenset(found)
