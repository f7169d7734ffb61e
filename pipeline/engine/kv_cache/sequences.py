"""What the ranks hold of each sequence, and the commits and forks that keep it within bounds.

Recurrent and sliding-window layers can go back only as far as the last commit, and need memory
for each position after it. So a conversation commits a little behind its end, and first forks a
bookmark of the place that it is about to lose.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pipeline.batch import Batch, Commit, Fork, Span

MARGIN = 32  # tokens before a prompt's end that a chat template may write anew in the next turn
REACH = 256  # uncommitted positions, at most, beyond the first window
MAX_KEPT_SNAPSHOTS = 4


class Snapshot(NamedTuple):
    """A fork that can go on from any position from `committed` to `length`."""

    sequence: int
    committed: int
    length: int


class CacheSalt(NamedTuple):
    """What state depends on besides its tokens. That of one flavour never serves another."""

    solo: bool = False  # it did without the expert peers, which round
    rope_excess: int = 0


@dataclass(eq=False)
class History:
    """A sequence's tokens, which a conversation keeps from one request to the next."""

    sequence: int | None = None
    cached: list[int] = field(default_factory=list)  # what the ranks hold, or soon will
    committed: int = 0
    snapshots: list[Snapshot] = field(default_factory=list)  # in order, all within `cached`
    most_snapshots: int = MAX_KEPT_SNAPSHOTS
    salt: CacheSalt = field(default_factory=CacheSalt)

    def reach(self, unchanged: int) -> int:
        """The last position up to `unchanged` from which it can go on."""
        if unchanged >= self.committed:
            return unchanged
        marks = (mark for mark in self.snapshots if mark.committed <= unchanged)
        return max((min(mark.length, unchanged) for mark in marks), default=0)


class SequenceTable:
    """Collects the forks, releases and commits that are to ride with the next batch.

    Up to the position `forgets_after` a commit frees nothing, so none is made and any rewind
    stays open. That is 0 with a recurrent layer, and otherwise the shortest window, if any.
    """

    def __init__(self, forgets_after: float) -> None:
        self.forgets_after = forgets_after
        self._forks: list[Fork] = []
        self._released: list[int] = []
        self._commits: list[Commit] = []
        self._batch_ids, self._sequences = count(), 0
        self._first_held = 0  # the ranks have lost every sequence below this

    def reset(self) -> None:
        """The ranks hold nothing. Each history learns of that when it is next used."""
        self._forks, self._released, self._commits = [], [], []
        self._batch_ids, self._first_held = count(), self._sequences

    def is_lost(self, history: History) -> bool:
        return history.sequence is not None and history.sequence < self._first_held

    @property
    def pending(self) -> bool:
        return bool(self._forks or self._released)

    def new_sequence(self) -> int:
        self._sequences += 1
        return self._sequences - 1

    def release(self, sequence: int) -> None:
        self._released.append(sequence)
        self._commits = [commit for commit in self._commits if commit.sequence != sequence]

    def fork(self, source: int, length: int) -> int:
        """A new sequence. The source's spans up to `length` must be in earlier batches."""
        self._forks.append(Fork(source, target := self.new_sequence(), length))
        return target

    def commit(self, sequence: int, position: int) -> None:
        self._commits.append(Commit(sequence, position))

    def limit_snapshots(self, history: History, most: int) -> None:
        history.most_snapshots = most
        while len(history.snapshots) > most:
            self.release(history.snapshots.pop(0).sequence)

    def forget(self, history: History) -> None:
        if history.sequence is not None and not self.is_lost(history):
            self._released += [history.sequence, *(mark.sequence for mark in history.snapshots)]
        history.sequence, history.cached, history.committed, history.snapshots = None, [], 0, []

    def resume(self, history: History, unchanged: int) -> tuple[int, int]:
        """The sequence, and the last position up to `unchanged` from which it can go on."""
        if history.sequence is None:
            history.sequence = self.new_sequence()
        marks = history.snapshots
        self._released += [mark.sequence for mark in marks if mark.committed > unchanged]
        marks[:] = [
            mark._replace(length=min(mark.length, unchanged))
            for mark in marks
            if mark.committed <= unchanged
        ]
        if unchanged >= history.committed:
            return history.sequence, unchanged
        if not marks:
            history.committed = 0
            return history.sequence, 0
        mark = marks[-1]
        self._forks.append(Fork(mark.sequence, history.sequence, mark.length))
        history.committed = mark.committed
        return history.sequence, mark.length

    def fit(self, tokens: int, start: int, history: History | None, prompt: int) -> int:
        """A chunk's size. It ends at a commit far inside it, or a rewind would replay all of it."""
        before = prompt - MARGIN - start
        replays = history is not None and not self.forgets_after
        return before if replays and 2 * MARGIN < before < tokens else tokens

    def note(self, span: Span, history: History | None, reused: int, prompt: int) -> None:
        """Commit what may be, along with a span of a request whose prompt has `prompt` tokens."""
        end = span.start + span.tokens
        if end <= self.forgets_after:
            return
        if history is None:
            self._commits.append(Commit(span.sequence, end))
            return
        floor = max(history.committed, int(self.forgets_after))
        if span.start < prompt:
            position = min(end, prompt - MARGIN)
        else:
            position = end - MARGIN if end - floor > REACH else 0
        if position > floor:
            # What goes is an earlier turn's end, a part of the reply, or all of the first window.
            if span.start == reused or span.start >= prompt or history.committed < floor:
                self._snapshot(history, span, min(span.start, floor + 2 * MARGIN), prompt)
            history.committed = position
            self._commits.append(Commit(span.sequence, position))

    def batch(self, spans: list[Span]) -> Batch:
        released, forks, commits = self._released, self._forks, self._commits
        self._released, self._forks, self._commits = [], [], []
        return Batch(
            next(self._batch_ids), tuple(spans), tuple(released), (), tuple(forks), tuple(commits)
        )

    def _snapshot(self, history: History, span: Span, length: int, prompt: int) -> None:
        marks = history.snapshots
        if not history.most_snapshots or length <= (marks[-1].length if marks else 0):
            return
        if marks and marks[-1].committed == history.committed:
            self.release(marks.pop().sequence)
        marks.append(Snapshot(self.fork(span.sequence, length), history.committed, length))
        if len(marks) > history.most_snapshots:
            # The one that leaves the shortest stretch to compute again goes, but never the last
            # within the prompt: a reply whose thinking is stripped differs from there on.
            edges = [0, *(mark.length for mark in marks), span.start]
            kept = sum(mark.committed < prompt for mark in marks) - 1
            others = (index for index in range(len(marks)) if index != kept)
            self.release(marks.pop(min(others, key=lambda i: edges[i + 2] - edges[i])).sequence)
