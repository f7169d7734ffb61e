"""The unit of work that goes round the ring."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

# The bounds on these fields are checked when a batch arrives from another rank.
_Count = Annotated[int, Meta(ge=0)]
_Position = Annotated[int, Meta(ge=0, lt=1 << 31)]

LOGIT_ROWS = 32  # at a time, since a row is as long as the vocabulary


class Span(NamedTuple):
    """Consecutive tokens of one sequence.

    A start below the sequence's length rewinds it to there. One above is an error, and so is one
    below its last commit, except 0, which starts it afresh.
    """

    sequence: _Count
    start: _Count
    tokens: Annotated[int, Meta(gt=0)]
    wanted: _Count  # how many of its last rows go back to the head, for logits


class Fork(NamedTuple):
    """A copy of a sequence: `target` becomes `source` as a rewind to `length` would leave it."""

    source: _Count
    target: _Count
    length: _Count


class Commit(NamedTuple):
    """A promise not to rewind a sequence to before `position`, so that layers may forget."""

    sequence: _Count
    position: _Count


class Excess(NamedTuple):
    """A sequence whose rope is scaled for a length of `tokens` more than the original context."""

    sequence: _Count
    tokens: _Count


class Images(NamedTuple):
    """How images change a batch. Their rows are already in its activations, as embeddings are."""

    runs: tuple[tuple[_Count, _Count], ...] = ()  # the first row and the count, of each image's
    # The layers in which a row also sees the later rows of its run.
    both_ways: Literal["", "sliding", "all"] = ""
    # For a rope with three axes: each row's time, height and width, and the pairs for the last two.
    positions: tuple[tuple[_Position, _Position, _Position], ...] = ()
    sections: tuple[_Position, _Position] = (0, 0)
    # By layer, from the first: float32 `[the runs' rows, hidden]`, which is added to its output.
    # A link sends these as tensors, and only those of the layers that are still to come.
    deepstack: tuple[bytes, ...] = ()

    def rows(self) -> list[int]:
        return [row for first, count in self.runs for row in range(first, first + count)]


class Batch(NamedTuple):
    """Spans whose activations are packed in order, as `[tokens, width]`.

    A rank takes the forks in turn, then the releases, the spans and last the commits.
    """

    id: _Count  # counts from 0 in each epoch, so a rank can tell that it missed none
    spans: tuple[Span, ...]
    released: tuple[_Count, ...] = ()  # sequences whose state goes
    decoding: tuple[_Count, ...] = ()  # sequences whose span is a generated token
    forks: tuple[Fork, ...] = ()
    commits: tuple[Commit, ...] = ()
    lap: _Count = 0  # which of each rank's windows of layers runs it
    solo: tuple[_Count, ...] = ()  # sequences that must not use an expert peer
    peer_use: Annotated[int, Meta(ge=0, le=0xFF)] = 0  # flags that ranks add on the way round
    drafted: _Count = 0  # how many of its tokens are drafts
    slowest_us: _Count = 0  # the longest that a worker has taken over it
    rope_excess: tuple[Excess, ...] = ()  # for the few ropes that depend on a sequence's length
    logits: _Count = 0  # that the last rank is asked to put, or has put, after each wanted row
    ids: tuple[_Count, ...] = ()  # of its tokens, only for a model whose layers go by them
    images: Images | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """The work that it orders, without what is marked or measured on the way round."""
        state_changes = self.released, self.forks, self.commits
        return self.id, self.spans, self.drafted, self.rope_excess, state_changes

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
