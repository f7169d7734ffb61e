"""A request's stay on the ranks, and the places where it leaves a prefix behind.

Full attention can go back anywhere, so one prefix serves every position before its end. A layer
that forgets serves only the position at which it was forked. For those, a prompt's chunks are made
to end where a later prompt is likely to part from it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.engine.request import Request

from .budget import Reservation
from .radix_tree import Prefix

GAP = 16  # tokens that are not worth a prefix, or a wait for one
TAIL = 16  # tokens at a prompt's end that a chat template may write anew in the next turn
STRIDE = 128  # the least distance between the prefixes of a long prompt or reply
REPLY_STRIDE = 64  # and between the last two of a reply, whose end a client may trim
_STRIDES = 8  # in a prompt, at most


class ReusePolicy(NamedTuple):
    """What may be reused."""

    prefix_cache: bool = False
    replies_differ: bool = False  # links code a generated token unlike the same one in a prompt
    solo_differs: bool = False  # expert peers get their activations with a loss


@dataclass(eq=False)
class RequestCacheState:
    request: Request
    ticket: int  # in order of arrival
    prompt: int  # as it came; a replay takes the reply so far for a prompt as well
    reservation: Reservation | None = None  # while it runs
    snapshots: int | None = None  # that its conversation may have
    awaits: "tuple[RequestCacheState, int] | None" = None  # another, and how far that is to get
    is_stale: bool = False  # some of its state came through codecs that are no longer in use
    end: int = 0  # of its last span
    committed: int = 0
    kept: int = 0  # where it last left a prefix
    stops: set[int] = field(default_factory=set)
    recent: list[Prefix] = field(default_factory=list)  # its reply's last prefixes
    lasting: int = 0  # where the last one before those is

    def begin(self, common: int, forgets_after: float, turn_ends: Collection[int]) -> None:
        """`common` tokens are known to be shared with an earlier prompt."""
        tokens, start = self.request.tokens, self.request.reused
        length = self.request.first_wanted + 1
        self.end, self.kept, self.lasting, self.is_stale = -1, start, length, False
        self.stops, self.recent = set(), []
        if length > forgets_after:
            # The first message is the system's, and the last is the one that gets edited.
            ends = [at + 1 for at in range(length) if tokens[at] in turn_ends]
            for stop in (int(forgets_after), length - TAIL, common, *ends[:1], *ends[-2:-1]):
                is_apart = all(abs(stop - other) >= GAP for other in (start, *self.stops))
                if is_apart and max(start, forgets_after) <= stop < length:
                    self.stops.add(stop)

    def fit(self, tokens: int) -> int:
        sent = self.request.sent
        return min([tokens, *(stop - sent for stop in self.stops if stop > sent)])

    def is_due(self, position: int, forgets_after: float) -> bool:
        """Whether to leave a prefix, now that its spans have come this far."""
        length = self.request.first_wanted + 1
        if position > length:
            return position > forgets_after and position - self.kept >= REPLY_STRIDE
        stride = 1 if position <= forgets_after else max(STRIDE, length // _STRIDES)
        return position in self.stops or position - self.kept >= stride

    def outdated(self, prefix: Prefix) -> Prefix | None:
        """Take note of a prefix that it left, and give the one that can now go."""
        if prefix.length > self.request.first_wanted + 1:
            self.recent.append(prefix)
        if len(self.recent) <= 2:
            return None
        oldest, reply = self.recent.pop(0), prefix.length - self.request.first_wanted
        if self.recent[0].length - self.lasting <= max(STRIDE, reply // 4):
            return oldest
        self.lasting = oldest.length
        return None
