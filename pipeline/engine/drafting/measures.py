"""What speculation learns as it goes: how long runs take, and how often guesses are right."""

from dataclasses import dataclass, field

_PACE = 0.15  # how far one timing moves an estimate
_OUTLIER = 2.0  # a timing counts as no more than this many times what was expected
_STALE = 6  # timings of long runs, after which one corrects the cost of a single token
_FORGETTING = 0.004  # of what longer runs cost, for each timing that says nothing of it
_BINS = 10
_TRUST = 3.0  # a drafter's own confidence counts as this many outcomes
_MEMORY = 0.98  # of a bin, from one outcome to the next


class Duration:
    """Seconds for a run of tokens: `first` for one, and a share of that for each other."""

    def __init__(self, share: float = 0.0) -> None:
        self.first = 0.0
        self._share = self._usual = share
        self._timings = self._long_runs = 0

    @property
    def each(self) -> float:
        return self.first * self._share

    def of(self, tokens: int) -> float:
        return self.first + self.each * (tokens - 1)

    def add(self, seconds: float, tokens: int = 1) -> None:
        self._timings += 1
        if self.first:
            seconds = min(seconds, _OUTLIER * self.of(tokens))
        self._long_runs = (self._long_runs + 1) % _STALE if tokens > 1 else 0
        if self._long_runs and self.first:
            share = (seconds / self.first - 1) / (tokens - 1)
            self._share = min(max(self._share + _PACE * (share - self._share), 0.0), 1.0)
        else:
            first = seconds / (1 + self._share * (tokens - 1))
            self.first += max(_PACE, 1 / self._timings) * (first - self.first)
            # Or a bad moment could end drafting, and with it all chance of learning better.
            self._share += _FORGETTING * (self._usual - self._share)


@dataclass
class Timings:
    """Of decoding on one ring."""

    trip: Duration  # from the head's first layer to the last token picked, with nothing in front
    layers: Duration  # the head's, in all laps
    output: Duration  # logits and sampling
    worker: Duration  # the layers of the slowest, in all laps
    guess: Duration = field(default_factory=Duration)

    @classmethod
    def expected(cls, sparsity: float) -> "Timings":
        """A further token shares the reading of the weights, but brings experts of its own."""
        share = 0.12 + 0.4 * (1 - 1 / sparsity)
        return cls(*(Duration(share) for _ in range(4)))

    def gap(self, tokens: int) -> float:
        """Between two runs that follow each other closely: the time of the busiest rank."""
        return max(self.layers.of(tokens) + self.output.of(tokens), self.worker.of(tokens))


class Acceptance:
    """The chance that a guess is right, by what its drafter thought of it."""

    def __init__(self) -> None:
        self._right, self._seen = [0.0] * _BINS, [0.0] * _BINS
        self._all_right, self._all_seen = 0.7 * _TRUST, _TRUST

    @property
    def usual(self) -> float:
        """For a guess that has not been made yet."""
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
