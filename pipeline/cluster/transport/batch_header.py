"""A batch as a peer describes it, checked before anything acts on it."""

from typing import Any

from pipeline.batch import Batch, Commit, Excess, Fork, Span
from pipeline.comm.wire import field
from pipeline.errors import WireError
from pipeline.params import MAX_CONTEXT

_MAX_FLAGS = 0xFF


def parse_batch(meta: dict[str, Any]) -> Batch:
    spans = []
    for span in _records(meta, "spans", 4):
        _, start, tokens, wanted = span
        if not 0 < tokens <= MAX_CONTEXT - start or wanted > tokens:
            raise WireError("a batch's span is out of range")
        spans.append(Span(*span))
    number, lap, peer_use = (field(meta, key, int) for key in ("id", "lap", "peer_use"))
    if min(number, lap) < 0 or not 0 <= peer_use <= _MAX_FLAGS:
        raise WireError("a batch's id, lap or flags are out of range")
    drafted, slowest_us = field(meta, "drafted", int), field(meta, "slowest_us", int)
    if min(drafted, slowest_us) < 0:
        raise WireError("a batch's count of drafts or its time is negative")
    return Batch(
        id=number,
        spans=tuple(spans),
        released=_sequences(meta, "released"),
        decoding=_sequences(meta, "decoding"),
        forks=tuple(Fork(*fork) for fork in _records(meta, "forks", 3)),
        commits=tuple(Commit(*commit) for commit in _records(meta, "commits", 2)),
        lap=lap,
        solo=_sequences(meta, "solo"),
        peer_use=peer_use,
        drafted=drafted,
        slowest_us=slowest_us,
        rope_excess=tuple(Excess(*excess) for excess in _records(meta, "rope_excess", 2)),
    )


def _sequences(meta: dict[str, Any], key: str) -> tuple[int, ...]:
    sequences = tuple(field(meta, key, list))
    for sequence in sequences:
        if type(sequence) is not int or sequence < 0:
            raise WireError("a batch holds something other than whole numbers")
    return sequences


def _records(meta: dict[str, Any], key: str, size: int) -> list[list[int]]:
    records: list[Any] = field(meta, key, list)
    for record in records:
        if type(record) is not list or list(map(type, record)) != [int] * size:
            raise WireError(f"a batch's {key} are malformed")
        if min(record) < 0:
            raise WireError(f"one of a batch's {key} is out of range")
    return records
