"""Whether a draft is worth its cost. Each rule weighs the time it may save against the risk.

No clocks and no state: all comes from the measures.
"""

import math
from typing import NamedTuple

from pipeline.params.draft import AUTO, DraftOptions

from .measures import Timings

_CROWDING = 0.5  # of a useless run's time, which useful ones lose if ranks share a memory bus
_CAUTION = 1.5  # `auto` takes every cost to be this many times what was measured
_STREAMS_PER_RANK = 2  # beyond which real tokens fill the batches, and drafts only lengthen them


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
