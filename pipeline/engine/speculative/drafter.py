"""What the engine asks of a source of guesses. Every call comes on the head's computing thread.

A guess can only change how soon a token comes, never which. A batch that returns during a call
waits for it, so none should take much longer than one token of a small model.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pipeline.params import SamplingParams


class DraftToken(NamedTuple):
    token: int
    # From 0 to 1: the chance that it is right if all before it are. The engine corrects each
    # tenth of that range by what it sees, so the order matters more than the values.
    confidence: float


class Proposer(Protocol):
    """For one request. `tokens` is its prompt and reply so far, and only ever grows."""

    def catch_up(self, tokens: Sequence[int]) -> bool:
        """Read a little more of `tokens`, if much is unread. True once a guess would be quick."""

    def guess(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        """The token after `tokens` and then `draft_tokens`, the drafts that still stand."""

    def close(self) -> None: ...


class Drafter(Protocol):
    @property
    def costly(self) -> bool:
        """Whether a guess takes long enough to be weighed against what it may save."""

    def begin(self, sampling: SamplingParams) -> Proposer:
        """The seed is the request's own, so that a guesser can draw as the request will."""

    def close(self) -> None: ...
