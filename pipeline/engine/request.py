"""A request as the scheduler sees it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from pipeline.params import SamplingParams

from .kv_cache.sequences import History
from .speculative.drafter import DraftToken

MAX_AHEAD = 64  # positions that a request may have on the ranks beyond its `tokens`


@dataclass
class DraftCounts:
    """Draft tokens. Those that are neither accepted nor cancelled were rejected, or are out."""

    drafted: int = 0  # sent round the ring
    accepted: int = 0
    cancelled: int = 0  # in a run that was still out when it became useless
    total: "DraftCounts | None" = None  # which grows with these

    def add(self, drafted: int = 0, accepted: int = 0, cancelled: int = 0) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self.cancelled += cancelled
        if self.total:
            self.total.add(drafted, accepted, cancelled)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then each token as it is chosen
    first_wanted: int  # logits are needed from this position on
    history: History | None = None  # to reuse and keep; without one, the state is released
    solo: bool = False  # it must not use an expert peer
    peer_use: int = 0  # the flags that its batches came back with
    sequence: int = -1
    sent: int = 0  # positions that have been put in a batch, or were cached; drafts too
    reused: int = 0
    rope_excess: int = 0  # with which its state is computed
    valid_to: float = math.inf  # with more tokens, it needs another excess and is computed again
    sampling: SamplingParams | None = None  # with its seed drawn; without, nothing is drafted
    end: int = 0  # the most tokens that it may come to
    end_tokens: Collection[int] = ()
    draft_tokens: list[DraftToken] = field(
        default_factory=list
    )  # what may follow `tokens`, sent or not
    returned: int = 0  # where its last span to return ended
    drafts: DraftCounts = field(default_factory=DraftCounts)
    group: str = ""  # names the client's request, if this is one of its choices

    @property
    def unsent(self) -> int:
        """Of `tokens`. It is negative while drafts are out."""
        return len(self.tokens) - self.sent

    @property
    def confirmed(self) -> int:
        """How many of `tokens` the ranks hold, or soon will. No rewind goes further back."""
        return min(self.sent, len(self.tokens))

    @property
    def decoding(self) -> bool:
        """Whether all of its prompt has gone."""
        return self.sent > self.first_wanted and self.unsent <= 1

    def append(self, token: int) -> None:
        """Take the next token. If another was guessed, all that was sent from there is void."""
        if (
            self.draft_tokens
            and self.draft_tokens[0].token == token
            and len(self.tokens) < self.valid_to
        ):
            del self.draft_tokens[0]
            self.drafts.add(accepted=self.unsent < 0)
        elif self.draft_tokens:
            self.drop_drafts()
        self.tokens.append(token)

    def drop_drafts(self) -> None:
        self.drafts.add(cancelled=max(self.sent - max(self.returned, len(self.tokens)), 0))
        self.sent = self.confirmed
        self.draft_tokens.clear()
