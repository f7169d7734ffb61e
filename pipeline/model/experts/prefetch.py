"""Whether to guess the next layer's experts. It pays only while the drive has time to spare."""

_TRIAL = 16  # passes through the layers, half of them guessing
_RESTS = 64, 512  # passes between trials: at first, and at most while the verdict stays the same
_LEAST_GAIN, _LEAST_WINS = 1.03, 6  # in so many of the trial's pairs, since one stall skews a sum


class Prefetch:
    """Decides whether to read the next layer's likely experts ahead.

    `mode` is on, off or auto. Auto tries both in turn, and keeps guessing if that was faster.
    """

    def __init__(self, mode: str) -> None:
        self.allowed = mode != "off"
        self.guessing = mode == "on"
        self.kept = self.guessing  # the last verdict
        self._auto = mode == "auto"
        self._passes, self._rest = 0, 0
        self._seconds: dict[bool, list[float]] = {False: [], True: []}

    def passed(self, seconds: float) -> None:
        """A pass of decode has ended, and took this long for each token."""
        if not self._auto:
            return
        if self._passes >= 0:
            self._seconds[self.guessing].append(seconds)
        self._passes += 1
        if self._passes == _TRIAL:
            pairs = zip(self._seconds[False], self._seconds[True], strict=True)
            gains = sum(off > _LEAST_GAIN * on for off, on in pairs) >= _LEAST_WINS
            longer = 2 * self._rest if gains == self.kept else 0
            self.kept, self._rest = gains, min(max(longer, _RESTS[0]), _RESTS[1])
            self._passes, self._seconds = -self._rest, {False: [], True: []}
        # Off, on, on, off: a cache that is warming up favours neither.
        self.guessing = self.kept if self._passes < 0 else self._passes % 4 in (1, 2)
