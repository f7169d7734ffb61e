"""What `pipeline-bench speed` times, in terms that every side shares."""

from dataclasses import dataclass
from typing import Literal

OURS = "pipeline-run"  # the side with which the others are compared
PREFILL, FIRST_TOKEN, DECODE, STREAMS = "prefill", "first_token", "decode", "streams"
DEPTH_PREFILL, DEPTH_DECODE = "depth_prefill", "depth_decode"
DECODES = DECODE, DEPTH_DECODE  # of one stream, where memory bandwidth is the limit
LABELS = {
    PREFILL: "prefill {prompt_tokens}",
    FIRST_TOKEN: "first token",
    DECODE: "decode {decode_tokens}",
    STREAMS: "{streams} streams, in all",
    DEPTH_PREFILL: "prefill {prompt_tokens} at {depth}",
    DEPTH_DECODE: "decode {decode_tokens} at {depth}",
}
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
        figures = {}
        for measure in self.measures:
            if measure == FIRST_TOKEN:
                figures[measure] = prefill_s
            elif measure in (PREFILL, DEPTH_PREFILL):
                figures[measure] = self.prompt / prefill_s
            else:
                figures[measure] = self.streams * self.generate / decode_s
        return figures
