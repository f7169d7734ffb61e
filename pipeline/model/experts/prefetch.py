"""Whether to guess the next layer's experts. It pays only while the drive has time to spare."""

_TRIAL = 16  # passes through the layers, half of them guessing
_RESTS = 64, 512  # passes between trials: at first, and at most while the verdict stays the same
_LEAST_GAIN = 1.03


class Prefetch:
    """`mode` is on, off or auto. Auto tries both in turn, and keeps guessing if that was faster."""

    def __init__(self, mode: str) -> None:
        self.allowed = mode != "off"
        self.guessing = mode == "on"
        self.kept = self.guessing  # the last verdict
        self._auto = mode == "auto"
        self._passes, self._rest = 0, 0
        self._seconds = {False: 0.0, True: 0.0}

    def passed(self, seconds: float) -> None:
        """A pass of decode has ended, and took this long for each token."""
        if not self._auto:
            return
        if self._passes >= 0:
            self._seconds[self.guessing] += seconds
        self._passes += 1
        if self._passes == _TRIAL:
            gains = self._seconds[False] > _LEAST_GAIN * self._seconds[True]
            longer = 2 * self._rest if gains == self.kept else 0
            self.kept, self._rest = gains, min(max(longer, _RESTS[0]), _RESTS[1])
            self._passes, self._seconds = -self._rest, {False: 0.0, True: 0.0}
        # Off, on, on, off: a cache that is warming up favours neither.
        self.guessing = self.kept if self._passes < 0 else self._passes % 4 in (1, 2)
