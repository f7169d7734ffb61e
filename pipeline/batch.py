"""The unit of work that goes round the ring."""

from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one sequence.

    A start below the sequence's length rewinds it to there. One above is an error, and so is one
    below its last commit, except 0, which starts it afresh.
    """

    sequence: int
    start: int
    tokens: int
    wanted: int  # how many of its last rows go back to the head, for logits


class Fork(NamedTuple):
    """`target` becomes `source` as a rewind to `length` would leave it. `source` is unchanged."""

    source: int
    target: int
    length: int


class Commit(NamedTuple):
    """A promise not to rewind a sequence to before `position`, so that layers may forget."""

    sequence: int
    position: int


class Excess(NamedTuple):
    """A sequence whose rope is scaled for a length of `tokens` more than the original context."""

    sequence: int
    tokens: int


class Batch(NamedTuple):
    """Spans whose activations are packed in order, as `[tokens, hidden]`.

    A rank takes the forks in turn, then the releases, the spans and last the commits.
    """

    id: int  # counts from 0 in each epoch, so a rank can tell that it missed none
    spans: tuple[Span, ...]
    released: tuple[int, ...] = ()  # sequences whose state goes
    decoding: tuple[int, ...] = ()  # sequences whose span is a generated token, not a prompt's
    forks: tuple[Fork, ...] = ()
    commits: tuple[Commit, ...] = ()
    lap: int = 0  # which of each rank's windows of layers runs it
    solo: tuple[int, ...] = ()  # sequences that must not use an expert peer
    peer_use: int = 0  # flags that ranks add on the way round
    drafted: int = 0  # how many of its tokens are guesses
    slowest_us: int = 0  # the longest that a worker has taken over it
    rope_excess: tuple[Excess, ...] = ()  # for the few ropes that depend on a sequence's length

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self.spans)

    @property
    def wanted(self) -> int:
        return sum(span.wanted for span in self.spans)

    def excess_by_row(self) -> list[int]:
        excess = dict(self.rope_excess)
        return [excess.get(span.sequence, 0) for span in self.spans for _ in range(span.tokens)]

    def wanted_rows(self) -> list[int]:
        rows: list[int] = []
        end = 0
        for span in self.spans:
            end += span.tokens
            rows += range(end - span.wanted, end)
        return rows
