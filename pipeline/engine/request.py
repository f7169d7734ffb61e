"""A request as the scheduler sees it: its tokens, and how far they have gone round the ring."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.batch import Span
from pipeline.params import SamplingParams

from .prompt_images import PromptImages

MAX_DRAFT_TOKENS = 64  # positions that a request may have on the ranks beyond its `tokens`


class Pin:
    """A conversation's handle. The prefix cache evicts the prefixes that it pins last."""


class DraftToken(NamedTuple):
    """A proposed token, which the ring has yet to accept or reject."""

    token: int
    # From 0 to 1: the chance that it is right if all before it are. The engine corrects each
    # tenth of that range by what it sees, so the order matters more than the values.
    confidence: float


@dataclass
class DraftCounts:
    """Counts of draft tokens. Those neither accepted nor cancelled were rejected, or are out."""

    drafted: int = 0  # sent round the ring
    accepted: int = 0
    cancelled: int = 0  # in a run that was still in flight when it became useless
    total: "DraftCounts | None" = None  # the engine's counts, which grow with these

    def add(self, drafted: int = 0, accepted: int = 0, cancelled: int = 0) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self.cancelled += cancelled
        if self.total:
            self.total.add(drafted, accepted, cancelled)


@dataclass(eq=False)
class Request:
    """One sequence to compute. Only its own methods write `sequence`, `reused` and `sent`."""

    tokens: list[int]  # the prompt, then each token as it is chosen
    first_wanted: int  # logits are needed from this position on; a preemption moves it forward
    pin: Pin | None = None  # of the conversation whose turn this is
    solo: bool = False  # it must not use an expert peer
    group: str = ""  # names the client's request, if this is one of its choices
    user: str = ""  # of a server. No state is reused between two of them
    images: PromptImages | None = None
    wants_states: bool = False  # the last layer's normed rows, in place of logits
    prompt_length: int = field(init=False)

    sequence: int = -1  # its id on the ranks
    reused: int = 0  # positions that came from the prefix cache
    sent: int = 0  # positions that were reused or have been put in a batch, drafts included
    returned: int = 0  # where its last span to come back ended; the scheduler writes it
    peer_use: int = 0  # the flags that its batches came back with
    ready: float = math.inf  # the first position whose image's rows may not be at hand

    rope_excess: int = 0  # with which its state is computed
    rope_limit: float = math.inf  # with more tokens, it needs another excess and is computed again

    sampling: SamplingParams | None = None  # with its seed drawn; without, nothing is drafted
    max_length: int = 0  # the most tokens that it may come to
    end_tokens: Collection[int] = ()
    draft_tokens: list[DraftToken] = field(default_factory=list)  # after `tokens`, sent or not
    drafts: DraftCounts = field(default_factory=DraftCounts)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def keys(self) -> list[int]:
        """Its tokens as the prefix cache compares them, so that no two images are alike."""
        return self.images.keys(self.tokens) if self.images else self.tokens

    @property
    def unsent(self) -> int:
        """How many of `tokens` are yet to be sent. It is negative while drafts are in flight."""
        return len(self.tokens) - self.sent

    @property
    def confirmed(self) -> int:
        """How many of `tokens` the ranks hold, or soon will. No rewind goes further back."""
        return min(self.sent, len(self.tokens))

    @property
    def decoding(self) -> bool:
        """Whether all of its prompt has been sent."""
        return self.sent > self.first_wanted and self.unsent <= 1

    def start(self, sequence: int, reused: int) -> None:
        """Begin to run, or to run again, in a sequence that holds the first `reused` tokens."""
        self.sequence, self.reused, self.sent = sequence, reused, reused
        if self.images:
            self.ready = next((run.start for run in self.images.after(reused)), math.inf)

    def send(self, count: int) -> tuple[Span, list[int]]:
        """The span of the next `count` positions, and their tokens. They now count as sent."""
        start, end, length = self.sent, self.sent + count, len(self.tokens)
        self.sent = end
        tokens = self.tokens[start:end]
        if end > length:
            drafts = self.draft_tokens[max(start - length, 0) : end - length]
            tokens += [draft.token for draft in drafts]
            self.drafts.add(drafted=len(drafts))
        wanted = max(end - max(start, self.first_wanted), 0)
        return Span(self.sequence, start, count, wanted), tokens

    def append(self, token: int) -> None:
        """Take the next token. If another was drafted, all that was sent from there is void."""
        drafts = self.draft_tokens
        if drafts and drafts[0].token == token and len(self.tokens) < self.rope_limit:
            del drafts[0]
            if self.unsent < 0:
                self.drafts.add(accepted=1)
        elif drafts:
            self.drop_drafts()
        self.tokens.append(token)

    def drop_drafts(self) -> None:
        self.drafts.add(cancelled=max(self.sent - max(self.returned, len(self.tokens)), 0))
        self.sent = self.confirmed
        self.draft_tokens.clear()
