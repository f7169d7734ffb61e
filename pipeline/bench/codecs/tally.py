"""The running sums of a codec over the windows, and the means and errors that they give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pipeline.cluster.protocol import RankReport

from .scoring import Scores

BLOCKS_IN_A_WINDOW = 8


class GroupedMean:
    """The sum of all totals over the sum of all sizes. Only the groups count as independent."""

    def __init__(self) -> None:
        self.groups = 0
        self.total = self.size = 0.0
        self._total_total = self._total_size = self._size_size = 0.0  # sums of products

    def add(self, total: float, size: float) -> None:
        self.groups += 1
        self.total += total
        self.size += size
        self._total_total += total * total
        self._total_size += total * size
        self._size_size += size * size

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def standard_error(self) -> float | None:
        if self.groups < 2:
            return None
        mean = self.mean
        squares = self._total_total - 2 * mean * self._total_size + mean * mean * self._size_size
        return math.sqrt(max(squares, 0) * self.groups / (self.groups - 1)) / self.size


class TokenMean:
    """A mean over scored tokens, which are alike within a window.

    Windows are the right groups, but a few of them give an error that is often far too small, and
    one gives none. So the error is never less than that from blocks of neighbouring tokens.
    """

    def __init__(self) -> None:
        self._windows, self._blocks = GroupedMean(), GroupedMean()

    def add_window(self, values: Sequence[float]) -> None:
        self._windows.add(math.fsum(values), len(values))
        blocks = min(BLOCKS_IN_A_WINDOW, len(values))
        for start, end in pairwise(len(values) * i // blocks for i in range(blocks + 1)):
            self._blocks.add(math.fsum(values[start:end]), end - start)

    @property
    def count(self) -> int:
        return int(self._windows.size)

    @property
    def mean(self) -> float:
        return self._windows.mean

    @property
    def standard_error(self) -> float | None:
        errors = (self._windows.standard_error, self._blocks.standard_error)
        return max((error for error in errors if error is not None), default=None)


@dataclass
class _Link:
    bytes: int = 0
    values: int = 0
    encode_s: float = 0
    decode_s: float = 0
    datatypes: set[str] = field(default_factory=set)


class Tally:
    """One codec's sums over the windows so far. Link i leaves rank i."""

    def __init__(self, ranks: int, coded_links: int, hidden: int) -> None:
        self._links = [_Link() for _ in range(ranks)]
        self._coded, self._hidden = self._links[:coded_links], hidden
        self._loss, self._extra_loss = TokenMean(), TokenMean()
        self._kl, self._top1 = TokenMean(), TokenMean()
        self._speed = GroupedMean()

    def add(
        self,
        scores: Scores,
        exact: Scores,
        before: Sequence[RankReport],
        after: Sequence[RankReport],
    ) -> None:
        self._loss.add_window(scores.losses)
        pairs = zip(scores.losses, exact.losses, strict=True)
        self._extra_loss.add_window([ours - theirs for ours, theirs in pairs])
        self._kl.add_window(scores.kl)
        self._top1.add_window(scores.top1)
        self._speed.add(scores.timed_tokens, scores.timed_s)
        for rank, (old, new) in enumerate(zip(before, after, strict=True)):
            link = self._links[rank]
            link.bytes += new.activation_bytes_sent - old.activation_bytes_sent
            link.values += new.activation_values_sent - old.activation_values_sent
            link.encode_s += new.encode_s - old.encode_s
            link.datatypes.add(new.prefill_datatype)
            self._links[rank - 1].decode_s += new.decode_s - old.decode_s

    def figures(self) -> dict[str, Any]:
        """The measured fields of a `Row`; none before the first window."""
        if not self._loss.count:
            return {}
        payload = sum(link.bytes for link in self._coded)
        values = sum(link.values for link in self._coded)
        encode_s = sum(link.encode_s for link in self._coded)
        decode_s = sum(link.decode_s for link in self._coded)
        return {
            "bits_per_value": 8 * payload / values,
            **_exponential("perplexity", self._loss),
            **_exponential("perplexity_ratio", self._extra_loss),
            **_estimate("kl", self._kl.mean, self._kl.standard_error),
            **_estimate("top1", self._top1.mean, self._top1.standard_error),
            "encode_s": encode_s,
            "decode_s": decode_s,
            "encode_us_per_row": 1e6 * encode_s * self._hidden / values,
            "decode_us_per_row": 1e6 * decode_s * self._hidden / values,
            **_estimate("tokens_per_s", self._speed.mean, self._speed.standard_error),
            "payload_bytes": payload,
            "link_bits_per_value": [8 * link.bytes / link.values for link in self._links],
            "link_datatypes": ["+".join(sorted(link.datatypes)) for link in self._links],
            "scored_tokens": self._loss.count,
            "windows": self._speed.groups,
        }


def _estimate(name: str, value: float, error: float | None) -> dict[str, float | None]:
    """JSON has no infinity, so a figure past a float's range is left out."""
    both = {name: value, f"{name}_standard_error": error}
    return {key: x if x is not None and math.isfinite(x) else None for key, x in both.items()}


def _exponential(name: str, logarithm: TokenMean) -> dict[str, float | None]:
    try:
        value = math.exp(logarithm.mean)
    except OverflowError:
        value = math.inf
    error = logarithm.standard_error
    return _estimate(name, value, None if error is None else value * error)
