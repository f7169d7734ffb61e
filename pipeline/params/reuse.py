"""The options of the state that outlives a request."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import InputError
from pipeline.options import Kind, Params, option, size

_WORDS = {"on": "on", "true": "on", "off": "off", "false": "off", "0": "off"}


def _cache(value: Any) -> str | int:
    try:
        return _WORDS.get(str(value).strip().lower()) or size(value)
    except InputError:
        raise InputError(f"{value!r} is not on, off, or a size such as 4GiB") from None


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ReuseOptions(Params):
    """The limits on the state that is kept, for running requests and for later ones."""

    prefix_cache: str | int | None = option(
        None, _cache, "on|off|SIZE",
        "keep the state of earlier prompts for later ones, in at most SIZE on each rank "
        "(default: on with --serve, and otherwise off)", "memory", kind=Kind.ON_OFF)
    state_memory: int | None = option(
        None, size, "SIZE",
        "the most state that each rank holds, running or kept (default: what its memory leaves)",
        "memory")
    # fmt: on

    @property
    def keeps_prefixes(self) -> bool:
        return self.prefix_cache not in (None, "off")
