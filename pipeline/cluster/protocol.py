"""The messages between ranks. docs/protocol.md gives their order and fields."""

from enum import StrEnum
from typing import Any

from ..batch import Batch, Commit, Fork, Span
from ..comm.wire import field
from ..errors import WireError
from ..params import MAX_CONTEXT, CommParams, ContextParams


class Tag(StrEnum):
    HELLO = "hello"  # anyone to any rank
    IDENTITY = "identity"
    PING = "ping"
    PONG = "pong"
    PROBE = "probe"
    NOT_IMPLEMENTED = "NOT_IMPLEMENTED"
    PIPELINE_ATTACH = "\x46"  # the head to a worker, and the answers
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
    BATCH = "\x47"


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
    for span in _records(meta, "spans", 4):
        _, start, tokens, wanted = span
        if not 0 < tokens <= MAX_CONTEXT - start or wanted > tokens:
            raise WireError("a batch's span is out of range")
        spans.append(Span(*span))
    released, decoding = field(meta, "released", list), field(meta, "decoding", list)
    for sequence in released + decoding:
        if type(sequence) is not int or sequence < 0:
            raise WireError("a batch holds something other than whole numbers")
    forks = tuple(Fork(*fork) for fork in _records(meta, "forks", 3))
    commits = tuple(Commit(*commit) for commit in _records(meta, "commits", 2))
    number = field(meta, "id", int)
    return Batch(number, tuple(spans), tuple(released), tuple(decoding), forks, commits)


def _records(meta: dict[str, Any], key: str, size: int) -> list[list[int]]:
    records: list[Any] = field(meta, key, list)
    for record in records:
        if type(record) is not list or list(map(type, record)) != [int] * size:
            raise WireError(f"a batch's {key} are malformed")
        if min(record) < 0:
            raise WireError(f"one of a batch's {key} is out of range")
    return records
