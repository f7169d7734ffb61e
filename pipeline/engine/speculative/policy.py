"""Whether a draft is worth its cost, by how long runs take and how often drafts are right.

Each rule weighs the time that it may save against the risk. Nothing here reads a clock.
"""

import math
from typing import NamedTuple

from pipeline.params import AUTO, DraftOptions

_PACE = 0.15  # how far one timing moves an average
_OUTLIER = 2.0  # a timing counts as no more than this many times what was expected
_SLOPE_TRUST = 8.0  # the expected share counts as this many timings, each a token off the average
_SLOPE_MEMORY = 0.99  # so a bad moment cannot end drafting, and all chance of learning better
_BINS = 10
_TRUST = 3.0  # a drafter's own confidence counts as this many outcomes
_MEMORY = 0.98  # of a bin, from one outcome to the next

_CROWDING = 0.5  # of a useless run's time, which useful ones lose if ranks share a memory bus
_CAUTION = 1.5  # `auto` takes every cost to be this many times what was measured
_STREAMS_PER_RANK = 2  # beyond which real tokens fill the batches, and drafts only lengthen them


class Duration:
    """A fitted line of the seconds for a run: `first` for one token, and `each` for every other.

    The line goes through the recent average, so it follows a machine's load and a growing cache.
    Its slope is fitted over far longer, to how timings have differed from that average.
    """

    def __init__(self, share: float = 0.0) -> None:
        """`share` is what `each` is expected to be of `first`."""
        self.first = self.each = 0.0
        self._share = share
        self._timings = 0
        self._seconds = self._tokens = self._spread = self._together = 0.0

    def of(self, tokens: int) -> float:
        return self.first + self.each * (tokens - 1)

    def add(self, seconds: float, tokens: int = 1) -> None:
        self._timings += 1
        if self.first:
            seconds = min(seconds, _OUTLIER * self.first * max(tokens / 2, 1))
            self._spread = _SLOPE_MEMORY * self._spread + (tokens - self._tokens) ** 2
            self._together *= _SLOPE_MEMORY
            self._together += (tokens - self._tokens) * (seconds - self._seconds)
        pace = max(_PACE, 1 / self._timings)
        self._seconds += pace * (seconds - self._seconds)
        self._tokens += pace * (tokens - self._tokens)
        expected = self._share * self._seconds / (1 + self._share * (self._tokens - 1))
        each = (self._together + _SLOPE_TRUST * expected) / (self._spread + _SLOPE_TRUST)
        self.each = min(max(each, expected / 4), self._seconds / self._tokens)
        self.first = self._seconds - self.each * (self._tokens - 1)


class Timings:
    """How long the parts of a decode step take on one ring."""

    def __init__(self, sparsity: float) -> None:
        # A further token shares the reading of the weights, but brings experts of its own.
        share = 0.1 + 0.4 * (1 - 1 / sparsity)
        self.trip = Duration(share)  # from the head's first layer to the last pick, with no waiting
        self.layers = Duration(share)  # the head's layers, in all laps
        self.output = Duration(share)  # logits and sampling
        self.worker = Duration(share)  # the layers of the slowest worker, in all laps
        self.propose = Duration()  # one draft token

    def gap(self, tokens: int) -> float:
        """Between two runs that follow each other closely: the time of the busiest rank."""
        return max(self.layers.of(tokens) + self.output.of(tokens), self.worker.of(tokens))


class Acceptance:
    """The acceptance rate of draft tokens, by their proposer's confidence."""

    def __init__(self) -> None:
        self._right, self._seen = [0.0] * _BINS, [0.0] * _BINS
        self._all_right, self._all_seen = 0.7 * _TRUST, _TRUST

    @property
    def usual(self) -> float:
        """The chance for a draft token that has not been proposed yet."""
        return self._all_right / self._all_seen

    def chance(self, confidence: float) -> float:
        at = _bin(confidence)
        return (self._right[at] + _TRUST * confidence) / (self._seen[at] + _TRUST)

    def add(self, confidence: float, right: bool) -> None:
        at = _bin(confidence)
        self._right[at] = _MEMORY * self._right[at] + right
        self._seen[at] = _MEMORY * self._seen[at] + 1
        self._all_right = _MEMORY * self._all_right + right
        self._all_seen = _MEMORY * self._all_seen + 1


def _bin(confidence: float) -> int:
    return min(max(int(confidence * _BINS), 0), _BINS - 1)


class Run(NamedTuple):
    """A run of tokens for one batch, as far as it has been put together."""

    tokens: int
    reach: float  # the chance that its first token is right, and all before it
    chance: float = 1.0  # that the rest are too, if so
    worth: float = 1.0  # the tokens that it is then expected to yield

    def plus(self, chance: float) -> "Run":
        chance *= self.chance
        return Run(self.tokens + 1, self.reach, chance, self.worth + chance)


class Policy:
    """The rules for how long a run is, and how many runs a stream has in flight."""

    def __init__(self, options: DraftOptions, timings: Timings, ranks: int) -> None:
        self.length = options.draft_length
        self._depth = options.draft_depth if ranks > 1 else 1
        self._caution = _CAUTION if options.draft == AUTO else 1.0
        self._timings, self._ranks = timings, ranks

    def drafts_among(self, streams: int) -> bool:
        return bool(self._timings.trip.first) and streams <= _STREAMS_PER_RANK * self._ranks

    def depth(self, streams: int) -> int:
        """The runs that each stream may have in flight. More would only wait in a rank's queue."""
        timings = self._timings
        room = timings.trip.first / timings.gap(1) / streams
        return max(min(math.ceil(room - 0.1), self._depth), 1)

    def follows(self, reach: float, streams: int) -> bool:
        """Whether to send a run behind others, when this is the chance that it will count."""
        timings = self._timings
        trip, gap = timings.trip.first, timings.gap(1)
        # A worker that has begun a useless run ends it, even if the right one has come by then.
        blocking = max(2 * timings.worker.first - trip, 0.0)
        loss = blocking + _CROWDING * gap + (streams - 1) * gap * gap / trip
        return reach * (trip - gap) > (1 - reach) * loss * self._caution

    def lengthens(self, run: Run, chance: float, proposing_s: float, streams: int) -> bool:
        """Whether a token of this chance joins the run, if it takes `proposing_s`."""
        timings, chance = self._timings, run.chance * chance
        cost = (timings.trip.each + proposing_s) * streams * self._caution
        if self.depth(streams) > 1 and self.follows(run.reach * chance, streams):
            return chance * timings.gap(1) > (1 - chance) * cost  # or it leads the next run
        spent = timings.trip.of(run.tokens) + timings.propose.first * (run.tokens - 1)
        return chance * spent / run.worth > cost

    def waits(self, work_s: float, due_s: float, rejection: float, reach: float) -> bool:
        """Whether the head stays free for a run that is due, and may well end in a rejection.

        The work that it puts off counts with the chance `reach`.
        """
        return rejection * (work_s - due_s) > reach * due_s
