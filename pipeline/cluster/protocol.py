"""The messages between ranks. docs/protocol.md gives their order and fields."""

from enum import StrEnum
from typing import Any

from pipeline.comm.wire import field
from pipeline.params import CommParams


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
    DUMP = "dump"
    RESTORE = "restore"
    SKIP = "skip"
    TRACE = "trace"
    FAILED = "failed"
    REST = "rest"
    DETACH = "detach"
    OPEN = "open"  # a rank to the next
    BATCH = "\x47"


# What the head may ask of a loaded rank, which answers in order, under the same tag.
RPC_TAGS = (Tag.REPORT, Tag.CHECK, Tag.TIME, Tag.SWITCH, Tag.DUMP, Tag.RESTORE)

# Options that the head sets for the whole ring. A worker's own value has to agree.
SHARED_OPTIONS = ("quant", "cache_type", "context", "layer_split")
# Options that a worker takes from the head unless it was given its own.
INHERITED_OPTIONS = (*CommParams.options(), "peer_timeout", "on_failure")

MAX_BYTES_IN_FLIGHT = 64 << 20  # of float32 activations; one batch may be larger


def rank_name(rank: int, address: str) -> str:
    return f"rank {rank} ({address})" if address else f"rank {rank}"


def text_field(meta: dict[str, Any], key: str) -> str:
    """A peer's words, short and safe to print."""
    return "".join(c if c.isprintable() else " " for c in field(meta, key, str)[:2000])
