"""The interface of a source of draft tokens. Every call comes on the head's compute thread.

A draft can only change how soon a token comes, never which. A batch that returns during a call
waits for it, so no call should take much longer than one token of a small model.
"""

from collections.abc import Sequence
from typing import Protocol

from pipeline.engine.request import DraftToken
from pipeline.params import SamplingParams


class Proposer(Protocol):
    """Proposes one request's draft tokens. `tokens` is its prompt and reply, and only grows."""

    def catch_up(self, tokens: Sequence[int]) -> bool:
        """Read a little more of `tokens`, if much is unread. True once proposing is quick."""

    def propose(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> DraftToken | None:
        """The token after `tokens` and then `draft_tokens`, the drafts that still stand."""

    def close(self) -> None: ...


class Drafter(Protocol):
    """A method of drafting, which makes a proposer for each request."""

    @property
    def costly(self) -> bool:
        """Whether proposing takes long enough to be weighed against what it may save."""

    def begin(self, sampling: SamplingParams) -> Proposer:
        """A new proposer. It gets the request's own seed, so that it can draw the same tokens."""

    def close(self) -> None: ...
