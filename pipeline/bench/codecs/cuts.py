"""The value of `--cuts`, and its placements. A cut is the number of layers before a link."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

from pipeline.address import listed
from pipeline.errors import InputError

MAX_PLACEMENTS = 1000
_CUT = re.compile(r"all|([0-9]{1,6})(?:-([0-9]{1,6})(?::([1-9][0-9]{0,5}))?)?")


def check_cuts(value: Any) -> tuple[str, ...]:
    entries = tuple(entry.replace(" ", "").lower() for entry in listed(value))
    for entry in entries:
        if not all(_CUT.fullmatch(part) for part in entry.split("/")):
            raise InputError(f"{entry!r} is not a cut such as 8, 4-28:4 or all, for each link")
    return entries


def placements(entries: Sequence[str], layers: int, ranks: int) -> list[tuple[int, ...]]:
    """The cuts of each placement. A range yields only those that leave every rank a layer."""
    found: dict[tuple[int, ...], None] = {}
    for entry in entries:
        choices = [_choices(part, layers) for part in entry.split("/")]
        if len(choices) != ranks - 1:
            example = "/".join(str(layers * rank // ranks) for rank in range(1, ranks))
            raise InputError(
                f"--cuts: a ring of {ranks} ranks has {ranks - 1} cut{'s' * (ranks > 2)}, "
                f"as in {example}, and {entry} gives {len(choices)}"
            )
        if len(found) + math.prod(map(len, choices)) > MAX_PLACEMENTS:
            raise InputError(f"--cuts: that is more than {MAX_PLACEMENTS} combinations")
        rising = [cuts for cuts in product(*choices) if all(a < b for a, b in pairwise(cuts))]
        if not rising:
            raise InputError(f"--cuts: in {entry}, the numbers must rise")
        found |= dict.fromkeys(rising)
    return list(found)


def _choices(part: str, layers: int) -> range:
    if part == "all":
        return range(1, layers)
    span, _, step = part.partition(":")
    first, _, last = span.partition("-")
    if not 0 < int(first) < layers or not 0 < int(last or first) < layers:
        raise InputError(
            f"--cuts: the model has {layers} layers, so a cut is from 1 to {layers - 1}, not {part}"
        )
    return range(int(first), int(last or first) + 1, int(step or 1))
