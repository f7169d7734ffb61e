"""The results of `pipeline-bench codecs`, and the running sums that they come from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.cluster.protocol import RankReport

from .estimates import GroupedMean, TokenMean
from .params import codec_label
from .scoring import Scores


@dataclass(frozen=True, kw_only=True)
class Row:
    """One codec at one placement. The field names are those of the JSON and the CSV."""

    datatype: str
    sparse_percentage: float | None
    cuts: list[int]
    bits_per_value: float | None = None  # these figures are None if the codec failed
    perplexity: float | None = None
    perplexity_standard_error: float | None = None
    perplexity_ratio: float | None = None  # over f32's
    perplexity_ratio_standard_error: float | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1: float | None = None
    top1_standard_error: float | None = None
    encode_s: float | None = None
    decode_s: float | None = None
    encode_us_per_row: float | None = None
    decode_us_per_row: float | None = None
    tokens_per_s: float | None = None
    tokens_per_s_standard_error: float | None = None
    payload_bytes: int | None = None
    link_bits_per_value: list[float] | None = None  # the hop back to the head is last
    link_datatypes: list[str] | None = None  # for `auto`, its choices, joined by + if they changed
    scored_tokens: int = 0
    windows: int = 0
    window: int
    compress: str
    link: str | None
    model: str
    text: str
    error: str | None = None

    @property
    def label(self) -> str:
        return codec_label(self.datatype, self.sparse_percentage)


def cuts_text(cuts: Sequence[int]) -> str:
    return "/".join(map(str, cuts))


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
