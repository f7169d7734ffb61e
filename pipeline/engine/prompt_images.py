"""Where a prompt's images lie among its tokens, and what follows from that. It holds no rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from pipeline.model.vision import PreparedImage

DIGEST_BYTES = 32
_ID_BITS = 32
Position = tuple[int, int, int]  # time, height and width


class ImageRun(NamedTuple):
    """Consecutive positions that take an image's rows. Text may lie between an image's runs."""

    start: int
    stop: int
    image: PreparedImage
    row: int  # the image's, at `start`


class PromptImages:
    """A prompt's runs, in order. With `are_whole`, a run's rows see each other."""

    def __init__(self, runs: Sequence[ImageRun], are_whole: bool) -> None:
        self.runs, self._are_whole = runs, are_whole
        self.end = runs[-1].stop
        self.has_axes = runs[0].image.positions is not None
        self._stops = [run.stop for run in runs]
        # An image of a rope with three axes takes fewer positions than it has rows. This is by how
        # many the rope lags the tokens before each run, and after the last.
        self._lags = [0]
        for run in runs:
            axes = run.image.positions
            lag = 0 if axes is None else run.stop - run.start - int(axes.max()) - 1
            self._lags.append(self._lags[-1] + lag)

    def after(self, position: int) -> Sequence[ImageRun]:
        """The runs that have this position or later ones."""
        return self.runs[bisect_right(self._stops, position) :]

    def within(self, start: int, stop: int) -> Iterator[ImageRun]:
        """The parts of runs between these positions."""
        for run in self.after(start):
            if run.start >= stop:
                break
            first = max(run.start, start)
            yield ImageRun(first, min(run.stop, stop), run.image, run.row + first - run.start)

    def uncut(self, stop: int, start: int = -1) -> int:
        """Where a span from `start` ends, if it is meant to end at `stop`.

        A row that sees the rest of its run must be computed with it. A span may begin inside a run
        all the same: the state before it came from the same whole image, since its keys matched.
        """
        run = self.runs[min(bisect_left(self._stops, stop), len(self.runs) - 1)]
        if not (self._are_whole and run.start < stop < run.stop):
            return stop
        return run.start if run.start > start else run.stop

    def keys(self, tokens: list[int]) -> list[int]:
        """The tokens as the prefix cache compares them."""
        runs = self.within(0, len(tokens))
        return with_digests(tokens, [(run.start, run.stop, run.image.digest) for run in runs])

    def positions(self, start: int, stop: int) -> list[Position]:
        """Of each token, for a rope with three axes."""
        found: list[Position] = []
        index = bisect_right(self._stops, start)
        while (at := start + len(found)) < stop:
            run, lag = self.runs[index] if index < len(self.runs) else None, self._lags[index]
            if run and run.start <= at:
                assert run.image.positions is not None
                axes = run.image.positions[:, at - run.start : stop - run.start] + (run.start - lag)
                found += zip(*axes.tolist(), strict=True)
                index += 1
            else:
                end = min(run.start, stop) if run else stop
                found += ((one, one, one) for one in range(at - lag, end - lag))
        return found


Digests = list[tuple[int, int, bytes]]  # each run's start and stop, and its image's digest


def with_digests(tokens: list[int], digests: Digests) -> list[int]:
    """Cache keys: a token's id, and above its bits the digest of the image whose row it takes."""
    keys = list(tokens)
    for start, stop, digest in digests:
        high = (int.from_bytes(digest) + 1) << _ID_BITS
        keys[start:stop] = [high | token for token in tokens[start:stop]]
    return keys


def without_digests(keys: list[int]) -> tuple[list[int], Digests]:
    """The reverse of `with_digests`."""
    digests, start = [], 0
    for high, run in groupby(keys, lambda key: key >> _ID_BITS):
        stop = start + len(list(run))
        if high:
            digests.append((start, stop, (high - 1).to_bytes(DIGEST_BYTES)))
        start = stop
    return [key & ((1 << _ID_BITS) - 1) for key in keys], digests
