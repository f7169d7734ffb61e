"""What `pipeline-bench speed` times, in terms that every side shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Sample = dict[str, float]  # one run's figures, by measure


@dataclass(frozen=True)
class Workload:
    """One timed run. A part with no tokens is not measured.

    prompt:  a prompt from an empty cache, then decode from its end.
    depth:   a prompt and decode, each from a cache that holds `depth` tokens.
    streams: a prompt for each stream, untimed, then decode of all of them together.
    """

    kind: Literal["prompt", "depth", "streams"]
    prompt: int
    generate: int
    measures: tuple[str, ...]
    streams: int = 1
    depth: int = 0

    @property
    def decode_start(self) -> int:
        return self.depth if self.kind == "depth" else self.prompt

    @property
    def positions(self) -> int:
        """The longest that a sequence gets."""
        return max(self.depth + self.prompt, self.decode_start + self.generate)

    def sample(self, prefill_s: float, decode_s: float) -> Sample:
        """A run's times as figures: tokens a second, but seconds for the first token."""

        def figure(measure: str) -> float:
            if measure == FIRST_TOKEN:
                return prefill_s
            if measure in PREFILLS:
                return self.prompt / prefill_s
            return self.streams * self.generate / decode_s

        return {measure: figure(measure) for measure in self.measures}


Runner = Callable[[Workload], Sample]

PREFILL, FIRST_TOKEN, DECODE, STREAMS = "prefill", "first_token", "decode", "streams"
DEPTH_PREFILL, DEPTH_DECODE = "depth_prefill", "depth_decode"
PREFILLS = PREFILL, DEPTH_PREFILL
DECODES = DECODE, DEPTH_DECODE  # of one stream, where memory bandwidth is the limit


def as_speed(measure: str, value: float) -> float:
    """The figure in a form where more is better."""
    return 1 / value if measure == FIRST_TOKEN else value
