"""The shape of hashed n-gram embeddings."""

from dataclasses import dataclass

from . import MixerCost, Shape
from .recurrent import MAX_TAPS, DeltaNetConfig

NGRAM_TABLE = "ngram_embd"  # not a `.weight`, so that --quant makes no copy of its many gigabytes
MAX_PARTS = 4096


@dataclass(frozen=True)
class NgramConfig:
    """A token and those just before it pick a row of a table for each head.

    The n-gram of length n is the exclusive or of the last n ids, each times its multiplier. It has
    an equal share of the heads, for n from 2 on, and a head takes it modulo its own size.
    """

    multipliers: tuple[int, ...]  # for the token itself first
    sizes: tuple[int, ...]  # of the heads' parts of the table, which lie end to end
    dim: int  # of a row
    separator: int  # stands for each token before it, and before the sequence
    taps: int  # of a convolution, which lie as far apart as the longest n-gram is long
    streams: int
    hidden: int
    parts: int = 1  # tensors in which the file holds the table

    @property
    def span(self) -> int:
        """The positions that the convolution covers."""
        return (self.taps - 1) * len(self.multipliers) + 1

    @property
    def is_possible(self) -> bool:
        lengths = len(self.multipliers) - 1
        has_heads = lengths > 0 and min(self.sizes, default=0) > 0 and not len(self.sizes) % lengths
        return has_heads and 1 < self.span <= MAX_TAPS and 0 < self.parts <= MAX_PARTS


@dataclass(frozen=True, kw_only=True)
class NgramDeltaNetConfig(DeltaNetConfig):
    """A delta net before which each stream gains the token's n-gram embedding, behind a gate."""

    ngrams: NgramConfig

    def tensors(self, hidden: int) -> dict[str, Shape]:
        width, looked_up = self.streams * hidden, len(self.ngrams.sizes) * self.ngrams.dim
        return super().tensors(hidden) | {
            "ple_key.weight": (width, looked_up),
            "ple_value.weight": (hidden, looked_up),
            **{f"ple_norm_{name}.weight": (width,) for name in ("key", "query", "conv")},
            "ple_conv1d.weight": (width, self.ngrams.taps),
        }

    def tables(self) -> dict[str, Shape]:
        return {NGRAM_TABLE: (sum(self.ngrams.sizes), self.ngrams.dim)}

    @property
    def streams(self) -> int:
        return self.ngrams.streams

    def cost(self, cache_type: str) -> MixerCost:
        cost, ngrams = super().cost(cache_type), self.ngrams
        history = 4 * (ngrams.span - 1) * ngrams.streams * ngrams.hidden
        return cost._replace(
            state_bytes=cost.state_bytes + history, more_rows=ngrams.streams, lasting_bytes=4
        )

    @property
    def is_possible(self) -> bool:
        return super().is_possible and self.ngrams.is_possible
