"""The messages between ranks. docs/protocol.md gives their order and fields."""

from enum import StrEnum
from typing import Any

from ..batch import Batch, Span
from ..comm.wire import field
from ..errors import WireError
from ..params import MAX_CONTEXT, CommParams, ContextParams


class Tag(StrEnum):
    HELLO = "hello"  # anyone to any rank
    IDENTITY = "identity"
    PING = "ping"
    PONG = "pong"
    ATTACH = "attach"  # the head to a worker, and the answers
    ACCEPTED = "accepted"
    REFUSED = "refused"
    LINK = "link"
    LINKED = "linked"
    LOAD = "load"
    READY = "ready"
    REPORT = "report"
    FAILED = "failed"
    DETACH = "detach"
    OPEN = "open"  # a rank to the next
    BATCH = "batch"


# Options that the head sets for the whole ring. A worker's own value has to agree.
SHARED_OPTIONS = ("quant", "cache_type", "context", "layer_split")
# Options that a worker takes from the head unless it was given its own.
LENT_OPTIONS = (*CommParams.options(), "peer_timeout")

MAX_BYTES_IN_FLIGHT = 64 << 20  # of float32 activations; one batch may be larger


def rank_name(params: ContextParams, rank: int) -> str:
    return f"rank {rank} ({params.peers[rank]})" if params.peers else f"rank {rank}"


def text_field(meta: dict[str, Any], key: str) -> str:
    """A peer's words, short and safe to print."""
    return "".join(c if c.isprintable() else " " for c in field(meta, key, str)[:2000])


def parse_batch(meta: dict[str, Any]) -> Batch:
    spans, released = field(meta, "spans", list), field(meta, "released", list)
    if not all(type(span) is list and len(span) == len(Span._fields) for span in spans):
        raise WireError("a batch's spans are malformed")
    if not all(type(number) is int and number >= 0 for row in [*spans, released] for number in row):
        raise WireError("a batch holds something other than whole numbers")
    batch = Batch(field(meta, "id", int), tuple(Span(*span) for span in spans), tuple(released))
    for _, start, tokens, wanted in batch.spans:
        if not 0 < tokens <= MAX_CONTEXT - start or wanted > tokens:
            raise WireError("a batch's span is out of range")
    return batch
