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
    PROBE = "probe"
    ATTACH = "attach"  # the head to a worker, and the answers
    ACCEPTED = "accepted"
    REFUSED = "refused"
    LINK = "link"
    LINKED = "linked"
    LOAD = "load"
    READY = "ready"
    REPORT = "report"
    CHECK = "check"
    TIME = "time"
    SWITCH = "switch"
    TRACE = "trace"
    FAILED = "failed"
    DETACH = "detach"
    OPEN = "open"  # a rank to the next
    BATCH = "batch"


# What the head may ask of a loaded rank, which answers in order, under the same tag.
QUESTIONS = (Tag.REPORT, Tag.CHECK, Tag.TIME, Tag.SWITCH)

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
    spans = []
    for span in field(meta, "spans", list):
        if type(span) is not list or list(map(type, span)) != [int] * 4:
            raise WireError("a batch's spans are malformed")
        _, start, tokens, wanted = span
        if min(span) < 0 or not 0 < tokens <= MAX_CONTEXT - start or wanted > tokens:
            raise WireError("a batch's span is out of range")
        spans.append(Span(*span))
    released, decoding = field(meta, "released", list), field(meta, "decoding", list)
    for sequence in released + decoding:
        if type(sequence) is not int or sequence < 0:
            raise WireError("a batch holds something other than whole numbers")
    return Batch(field(meta, "id", int), tuple(spans), tuple(released), tuple(decoding))
