"""A rank's place in one epoch, and how the attach message carries it."""

from itertools import pairwise
from typing import Any, NamedTuple

from pipeline.address import parse_address
from pipeline.comm.wire import field
from pipeline.errors import InputError, WireError
from pipeline.params.ring import MAX_RANKS
from pipeline.placement import Assignment

from .protocol import rank_name, text_field

_MAX_LAYERS, _MAX_HIDDEN = 1 << 16, 1 << 20


class RankInfo(NamedTuple):
    epoch: int
    rank: int
    ring: tuple[str, ...]  # every rank's address
    assignment: Assignment
    model: str  # the head's name for it; a worker may not have the model yet
    layers: int
    hidden: int

    @property
    def ranks(self) -> int:
        return len(self.ring)

    @property
    def next_rank(self) -> int:
        return (self.rank + 1) % self.ranks

    @property
    def previous_rank(self) -> int:
        return (self.rank - 1) % self.ranks

    def name(self, rank: int) -> str:
        return rank_name(rank, self.ring[rank])

    def as_meta(self) -> dict[str, Any]:
        meta = self._asdict() | self.assignment._asdict()
        del meta["assignment"]
        return meta | {"windows": [[one.start, one.stop] for one in self.assignment.windows]}


def parse_rank_info(meta: dict[str, Any]) -> RankInfo:
    ring, rank = field(meta, "ring", list), field(meta, "rank", int)
    if not 0 < rank < len(ring) <= MAX_RANKS or not all(type(one) is str for one in ring):
        raise WireError("the ring has no such rank, or is not a list of addresses")
    try:
        ring = [str(parse_address(address)) for address in ring]
    except InputError as error:
        raise WireError(f"the ring's addresses are malformed: {error!s:.200}") from None
    layers, hidden = field(meta, "layers", int), field(meta, "hidden", int)
    if not 0 < layers <= _MAX_LAYERS or not 0 < hidden <= _MAX_HIDDEN:
        raise WireError("the model's size is out of range")
    amounts = (_amount(meta, key) for key in Assignment._fields[1:])
    assignment = Assignment(_windows(field(meta, "windows", list), layers), *amounts)
    epoch, model = field(meta, "epoch", int), text_field(meta, "model")
    return RankInfo(epoch, rank, tuple(ring), assignment, model, layers, hidden)


def _windows(pairs: list[Any], layers: int) -> tuple[range, ...]:
    if not pairs or not all(type(one) is list and [*map(type, one)] == [int, int] for one in pairs):
        raise WireError("the windows are not pairs of layers")
    edges = [-1, *(edge for pair in pairs for edge in pair), layers + 1]
    if not all(before < after for before, after in pairwise(edges)):
        raise WireError(f"the windows do not rise through the model's {layers} layers")
    return tuple(range(*pair) for pair in pairs)


def _amount(meta: dict[str, Any], key: str) -> int | None:
    if meta.get(key) is None:
        return None
    if (amount := field(meta, key, int)) < 0:
        raise WireError(f"the {key} is below zero")
    return int(amount)
