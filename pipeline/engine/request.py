"""A request as the scheduler sees it."""

from dataclasses import dataclass

from .history import History

MAX_AHEAD = 64  # positions that a request may have on the ranks beyond its `tokens`


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then each token as it is chosen
    first_wanted: int  # logits are needed from this position on
    history: History | None = None  # to reuse and keep; without one, the state is released
    solo: bool = False  # it must not use an expert peer
    peer_use: int = 0  # the flags that its batches came back with
    sequence: int = -1
    sent: int = 0  # tokens that have been put in a batch, or were cached
    reused: int = 0

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def confirmed(self) -> int:
        """How many of `tokens` the ranks hold, or soon will. No rewind goes further back."""
        return min(self.sent, len(self.tokens))

    @property
    def decoding(self) -> bool:
        """Whether all of its prompt has gone."""
        return self.sent > self.first_wanted and self.unsent <= 1
