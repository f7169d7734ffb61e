"""Ids for the ranks' sequences, and the operations on them that ride with the next batch."""

from itertools import count

from pipeline.batch import Batch, Commit, Fork, Span


class SequenceTable:
    """Collects forks, releases and commits until the next batch is made."""

    def __init__(self) -> None:
        self._sequence_ids = count()
        self.reset()

    def reset(self) -> None:
        """Begin with a new ring, which holds nothing."""
        self._forks: list[Fork] = []
        self._released: list[int] = []
        self._commits: list[Commit] = []
        self._batch_ids = count()

    @property
    def pending(self) -> bool:
        return bool(self._forks or self._released)

    def new_sequence(self) -> int:
        return next(self._sequence_ids)

    def fork(self, source: int, length: int) -> int:
        """A new sequence. The source's spans up to `length` must be in earlier batches."""
        target = self.new_sequence()
        self._forks.append(Fork(source, target, length))
        return target

    def commit(self, sequence: int, position: int) -> None:
        self._commits.append(Commit(sequence, position))

    def release(self, sequence: int) -> None:
        self._released.append(sequence)
        self._commits = [commit for commit in self._commits if commit.sequence != sequence]

    def batch(self, spans: tuple[Span, ...]) -> Batch:
        released, forks, commits = tuple(self._released), tuple(self._forks), tuple(self._commits)
        self._released, self._forks, self._commits = [], [], []
        return Batch(next(self._batch_ids), spans, released, forks=forks, commits=commits)
