"""Where a request commits its state, and where it leaves prefixes behind.

Full attention can go back anywhere, so one prefix serves every position before its end. Recurrent
and sliding-window layers can go back only to the last commit, and need memory for each position
after it. With those:

- A plain request commits as it goes, so each of its prefixes serves one position. Its chunks are
  made to end where a later prompt is likely to part from it.
- A conversation's turn commits a little behind its end, and first pins a prefix of the positions
  that it is about to lose.
"""

import math
from dataclasses import dataclass, field

from pipeline.engine.request import Request

from .budget import MAX_UNCOMMITTED, REWIND_MARGIN, Reservation
from .config import CacheConfig
from .prefix_cache import Match, Prefix

MIN_GAIN = 16  # tokens; fewer are not worth a prefix, or a wait for one
TAIL = 16  # tokens at a prompt's end that a chat template may write anew in the next turn
STRIDE = 128  # the least distance between the prefixes of a long prompt or reply
REPLY_STRIDE = 64  # and between the last two of a reply, whose end a client may trim
MAX_PINNED = 4  # prefixes of a conversation, besides its end
_MAX_STRIDES = 8  # in a prompt


@dataclass(eq=False)
class RequestCacheState:
    """The cache manager's record of one request, waiting or running."""

    request: Request
    config: CacheConfig
    arrival: int  # counts the requests
    reservation: Reservation | None = None  # while it runs
    awaits: "tuple[RequestCacheState, int] | None" = None  # an older one, and the position wanted
    is_stale: bool = False  # some of its state came through codecs that are no longer in use
    may_hold_drafts: bool = True  # its sequence may go on past the confirmed tokens
    committed: int = 0  # its sequence's last commit
    stops: set[int] = field(default_factory=set)  # positions at which to leave a shared prefix
    last_shared: int = 0  # where it last left one
    recent: list[Prefix] = field(default_factory=list)  # the last two that its reply left
    last_lasting: int = 0  # where the last one before those is

    def begin(self, match: Match, reservation: Reservation) -> None:
        length, forgets_after = self.request.prompt_length, self.config.forgets_after
        self.reservation, self.is_stale, self.may_hold_drafts = reservation, False, True
        self.committed = match.prefix.committed if match.prefix else 0
        self.stops, self.last_shared = set(), match.position
        self.recent, self.last_lasting = [], length
        if self.config.prefix_cache and length > forgets_after:
            # The first message is the system's, and the last is the one that gets edited.
            tokens = self.request.tokens
            ends = [at + 1 for at in range(length) if tokens[at] in self.config.turn_ends]
            for stop in (int(forgets_after), length - TAIL, match.common, *ends[:1], *ends[-2:-1]):
                others = (match.position, *self.stops)
                is_apart = all(abs(stop - other) >= MIN_GAIN for other in others)
                if is_apart and max(match.position, forgets_after) <= stop < length:
                    self.stops.add(stop)

    def next_stop(self) -> int:
        """The next position that no span may run past."""
        request, forgets_after = self.request, self.config.forgets_after
        stops = [*self.stops, len(request.tokens)]
        if request.pin and forgets_after < math.inf:
            stops.append(request.prompt_length)  # which a replay would run past
            # If a commit lay far inside a chunk, a rewind would scan all of the chunk again.
            commit = request.prompt_length - REWIND_MARGIN
            if not forgets_after and commit - request.sent > 2 * REWIND_MARGIN:
                stops.append(commit)
        return min(stop for stop in stops if stop > request.sent)

    def next_commit(self, start: int) -> int | None:
        """The position to commit along with the span from `start`, if there is one."""
        request, floor = self.request, max(self.committed, self.config.forgets_after)
        end = request.confirmed
        if not request.pin:
            position = end
        elif start < request.prompt_length:
            position = min(end, request.prompt_length - REWIND_MARGIN)
        else:
            position = end - REWIND_MARGIN if end - floor > MAX_UNCOMMITTED else 0
        return position if position > floor else None

    def length_to_pin(self, start: int) -> int:
        """The length of the prefix that a turn pins before it commits; 0 for none.

        The commit would lose an earlier turn's end, a part of the reply, or the first window.
        """
        request, floor = self.request, max(self.committed, int(self.config.forgets_after))
        if request.reused < start < request.prompt_length and self.committed == floor:
            return 0
        return min(start, floor + 2 * REWIND_MARGIN)

    def least_useful(self, pinned: list[Prefix]) -> Prefix:
        """The pinned prefix whose loss leaves the shortest stretch to compute again.

        The last one in the prompt is spared: a reply whose thinking is stripped differs from there.
        """
        edges = [0, *(prefix.length for prefix in pinned), self.request.confirmed]
        gaps = {prefix: edges[index + 2] - edges[index] for index, prefix in enumerate(pinned)}
        if in_prompt := [one for one in pinned if one.committed < self.request.prompt_length]:
            del gaps[in_prompt[-1]]
        return min(gaps, key=gaps.__getitem__)

    def is_due_to_share(self) -> bool:
        """Whether to leave a shared prefix, now that the confirmed tokens have been sent."""
        position, length = self.request.confirmed, self.request.prompt_length
        forgets, gain = position > self.config.forgets_after, position - self.last_shared
        if position > length:
            return forgets and gain >= REPLY_STRIDE
        stride = max(STRIDE, length // _MAX_STRIDES) if forgets else 1
        return gain >= (1 if position in self.stops else stride)

    def record_shared(self, prefix: Prefix) -> Prefix | None:
        """Note a shared prefix. Returns an earlier one of the reply, if that can now go."""
        self.last_shared = prefix.length
        if (reply := prefix.length - self.request.prompt_length) > 0:
            self.recent.append(prefix)
        if len(self.recent) <= 2:
            return None
        oldest = self.recent.pop(0)
        if self.recent[0].length - self.last_lasting <= max(STRIDE, reply // 4):
            return oldest
        self.last_lasting = oldest.length
        return None
