"""From the records of a sweep to its rows: for each codec, each window and each token."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .candidates import Candidate
from .choices import Question
from .passes import Reply, Scores
from .statistics import Estimate, GroupedMean, TokenMean, paired, paired_shares

_POSITION_BINS = 8
WINDOW_COLUMNS = (
    *("window_index", "kl", "kl_max", "top1", "loss", "exact_loss", "payload_bytes"),
    *("first_token_s", "decode_tokens_per_s", "greedy_tokens", "greedy_text"),
)
TOKEN_COLUMNS = (
    "window_index",
    "position",
    "token",
    "token_text",
    "kl",
    "top1",
    "loss",
    "exact_loss",
)

Spell = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class Records:
    """One codec's records at one placement and link. The lists have an entry for each window."""

    candidate: Candidate
    scores: list[Scores]
    replies: list[Reply]
    by_cut: list[list[Scores] | None]  # for each coded link, unless that failed or is unfinished
    logprobs: list[list[float]]  # for each question, once it has had them all

    @property
    def columns(self) -> NDArray[np.float64]:
        """`[3, windows, scored tokens]`, as Scores has them."""
        return np.stack([one.columns for one in self.scores], axis=1)


def figures(own: Records, exact: Records, first: int, width: int) -> dict[str, Any]:
    """The measured fields of a `Row`, but for the comparisons. Scoring began at `first`."""
    losses, kl, top1 = own.columns
    edges = np.unique(np.linspace(0, kl.shape[1], _POSITION_BINS + 1).astype(int)).tolist()
    by_cut = [one and fmean(scores.columns[1].mean() for scores in one) for one in own.by_cut]
    return {
        **_exponential("perplexity", _token_mean(losses)),
        **_exponential("perplexity_ratio", _token_mean(losses - exact.columns[0])),
        **_mean("kl", _token_mean(kl)),
        **_mean("top1", _token_mean(top1)),
        "kl_p99": float(np.quantile(kl, 0.99)),
        "positions": [first + edge for edge in edges[:-1]],
        "kl_by_position": [float(kl[:, a:b].mean()) for a, b in pairwise(edges)],
        "kl_by_cut": by_cut or None,
        "scored_tokens": kl.size,
        "windows": len(kl),
        **_traffic(own, width),
        **_speeds(own.replies),
        **_departures(own, exact),
    }


def comparison(
    own: Records, baseline: Records | None, questions: Sequence[Question], seed: int
) -> dict[str, Any]:
    """The fields about the questions, and those that set a codec against the baseline."""
    found: dict[str, Any] = {}
    if own.logprobs:
        right = GroupedMean()
        for one in _right(own, questions):
            right.add(one, 1)
        found |= _mean("accuracy", right)
        found |= {"accuracy_norm": fmean(_right(own, questions, True)), "questions": right.groups}
    if baseline and baseline is not own:
        ours, theirs = (one.columns[1].mean(axis=1) for one in (own, baseline))
        difference, ratio = paired(ours, theirs, seed)
        found |= _interval("kl_difference", difference) | _interval("kl_ratio", ratio)
        if own.logprobs and baseline.logprobs:
            difference = paired_shares(_right(own, questions), _right(baseline, questions))
            found |= _interval("accuracy_difference", difference)
    return found


def window_rows(own: Records, exact: Records, spell: Spell) -> Iterator[dict[str, Any]]:
    for index, (scores, reply) in enumerate(zip(own.scores, own.replies, strict=True)):
        losses, kl, top1 = scores.columns
        values = (
            *(index, kl.mean(), kl.max(), top1.mean(), losses.mean()),
            exact.scores[index].columns[0].mean(),
            sum(link.bytes for link in scores.links[: own.candidate.coded_links]),
            reply.first_token_s,
            (len(reply.tokens) - 1) / reply.decode_s if reply.decode_s else None,
            _shared(reply, exact.replies[index]) if reply.tokens else None,
            _quoted(spell(reply.tokens)) if reply.tokens else None,
        )
        yield dict(zip(WINDOW_COLUMNS, values, strict=True))


def token_rows(
    own: Records, exact: Records, windows: Sequence[Sequence[int]], first: int, spell: Spell
) -> Iterator[dict[str, Any]]:
    """A row's token is the one that is predicted, and its position is that of the one before."""
    for index, scores in enumerate(own.scores):
        columns = *scores.columns.tolist(), exact.scores[index].columns[0].tolist()
        for at, (loss, kl, top1, exact_loss) in enumerate(zip(*columns, strict=True), first):
            token = windows[index][at + 1]
            values = index, at, token, _quoted(spell([token])), kl, int(top1), loss, exact_loss
            yield dict(zip(TOKEN_COLUMNS, values, strict=True))


def _quoted(text: str) -> str:
    """As a JSON string, which no reader of CSV takes for a number, a date or a missing value."""
    return json.dumps(text, ensure_ascii=False)


def _traffic(own: Records, width: int) -> dict[str, Any]:
    links = list(zip(*(scores.links for scores in own.scores), strict=True))
    if not (coded := [one for link in links[: own.candidate.coded_links] for one in link]):
        return {}  # a ring of one group has only its exchange
    payload, values = sum(one.bytes for one in coded), sum(one.values for one in coded)
    encode_s, decode_s = sum(one.encode_s for one in coded), sum(one.decode_s for one in coded)
    return {
        "bits_per_value": 8 * payload / values,
        "payload_bytes": payload,
        "encode_s": encode_s,
        "decode_s": decode_s,
        "encode_us_per_row": 1e6 * encode_s * width / values,
        "decode_us_per_row": 1e6 * decode_s * width / values,
        "link_bits_per_value": [
            8 * sum(one.bytes for one in link) / sum(one.values for one in link) for link in links
        ],
        "link_datatypes": [_joined(one.datatype for one in link) for link in links],
    }


def _joined(datatypes: Iterable[str]) -> str:
    """All that one link used, in a form that compares between a prompt and its reply."""
    return "+".join(sorted(set(datatypes)))


def _speeds(replies: Sequence[Reply]) -> dict[str, Any]:
    prefill, first_token, decode = GroupedMean(), GroupedMean(), GroupedMean()
    for reply in replies:
        prefill.add(reply.prompt_tokens, reply.first_token_s)
        first_token.add(reply.first_token_s, 1)
        decode.add(len(reply.tokens) - 1, reply.decode_s)
    found: dict[str, Any] = _mean("tokens_per_s", prefill) | _mean("first_token_s", first_token)
    if decode.size:
        found |= _mean("decode_tokens_per_s", decode)
        found["bytes_per_token"] = fmean(reply.bytes_per_token for reply in replies) or None
        links = zip(*(reply.datatypes for reply in replies), strict=True)
        found["decode_datatypes"] = list(map(_joined, links))
    return found | {"prompt_tokens": replies[0].prompt_tokens}


def _departures(own: Records, exact: Records) -> dict[str, Any]:
    if not (count := len(own.replies[0].tokens)):
        return {}
    shared = list(map(_shared, own.replies, exact.replies))
    return {
        "decode_tokens": count,
        "greedy_tokens": float(median(shared)),
        "greedy_same": shared.count(count) / len(shared),
    }


def _shared(reply: Reply, exact: Reply) -> int:
    """How many tokens the two texts begin with before they part."""
    pairs = enumerate(zip(reply.tokens, exact.tokens, strict=True))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(reply.tokens))


def _right(own: Records, questions: Sequence[Question], by_length: bool = False) -> list[bool]:
    pairs = zip(questions, own.logprobs, strict=True)
    return [question.is_right(logprobs, by_length) for question, logprobs in pairs]


def _token_mean(windows: NDArray[np.float64]) -> TokenMean:
    mean = TokenMean()
    for window in windows:
        mean.add_window(window.tolist())
    return mean


def _mean(name: str, mean: GroupedMean) -> dict[str, float | None]:
    return _estimate(name, mean.mean, mean.standard_error)


def _interval(name: str, estimate: Estimate) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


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
