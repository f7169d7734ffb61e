"""Divides the ring's time between prompts and streams, while there are both.

A stream's token waits for every chunk ahead of it. So prompts pause now and then, and the streams
have the ring to themselves. That holds however long a chunk takes, on any model and backend.
"""

from collections.abc import Callable

_STREAMS_SHARE = 0.36  # of the time, and so at least of the speed that they would have alone
_LONGEST_DEBT_S = 0.3  # which ends the prompts' turn early


class TimeShare:
    """An account of the time owed to streams. Prompts pause after `turn` chunks to pay it."""

    def __init__(self, clock: Callable[[], float], turn: int) -> None:
        self._clock, self._then = clock, clock()
        self._turn, self._chunks = turn, 0
        self._owed_s = 0.0  # to the streams
        self.prompts_pause = False

    def count_chunk(self) -> None:
        self._chunks += 1

    def advance(self, has_streams: bool, had_chunks: bool) -> None:
        """Count the time since the last call, in which prompt chunks were in flight or not."""
        now = self._clock()
        passed, self._then = now - self._then, now
        change = passed * _STREAMS_SHARE / (1 - _STREAMS_SHARE) if had_chunks else -passed
        self._owed_s = max(self._owed_s + change, 0) if has_streams else 0
        if not self._owed_s:
            self.prompts_pause = False
            self._chunks = self._chunks if has_streams and had_chunks else 0
        elif self._chunks >= self._turn or self._owed_s > _LONGEST_DEBT_S:
            self.prompts_pause = True
