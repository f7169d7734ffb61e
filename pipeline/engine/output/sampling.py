"""From logits to a token: penalties, top-k, top-p, min-p, then temperature, as in llama.cpp."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.kernels.interface import Floats
from pipeline.options import Converter, integer, number
from pipeline.params import SamplingParams

MAX_TOP_LOGPROBS = 20

Alternatives = tuple[tuple[int, float], ...]  # tokens with their logprobs, the best first


@dataclass(frozen=True, kw_only=True)
class LogitOptions:
    """How a request changes its logits, and how many of the best it reports. No flag sets them."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    min_tokens: int = 0  # before which no end token is picked
    thinking_budget: int = 0  # tokens after which the reasoning is closed; 0 for no limit
    scores_prompt: bool = False  # the steps begin with one for each token of it but the first
    lists_top: bool = True  # in the Completion too, at ten times their size in the Steps

    @classmethod
    def taken_from(cls, options: dict[str, Any], vocabulary: int) -> Self:
        """Take these options out of `options`, and check them. None stands for the default."""
        bias, top = options.pop("logit_bias", None), options.pop("top_logprobs", None)
        if not isinstance(bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        as_token, as_bias, as_count = (
            integer(0, vocabulary - 1),
            number(-100, 100),
            integer(0, 1 << 31),
        )
        count = 0 if top is None else _checked("top_logprobs", integer(0, MAX_TOP_LOGPROBS), top)
        return cls(
            logit_bias={
                _checked("logit_bias", as_token, token): _checked("logit_bias", as_bias, value)
                for token, value in (bias or {}).items()
            },
            top_logprobs=count,
            min_tokens=_checked("min_tokens", as_count, options.pop("min_tokens", None) or 0),
            thinking_budget=_checked(
                "thinking_budget", as_count, options.pop("thinking_budget", None) or 0
            ),
            scores_prompt=bool(options.pop("scores_prompt", False)),
        )


def _checked(name: str, convert: Converter, value: Any) -> Any:
    try:
        return convert(value)
    except (InputError, OverflowError) as error:
        raise InputError(f"{name}: {error}") from None


def logprob(logits: Floats, token: int) -> float:
    shifted = logits - logits[logits.argmax()]  # which is quicker than `max`
    chosen = float(shifted[token])
    return chosen - math.log(np.add.reduce(np.exp(shifted, out=shifted)))


def likeliest(logits: Floats, count: int, token: int, its_logprob: float) -> Alternatives:
    """The best tokens and their logprobs, given one token's. Of equals, the lower id is first."""
    count = min(count, len(logits))
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    tokens = tokens[np.argsort(-logits[tokens], kind="stable")][:count]
    shifted = (logits[tokens] - logits[tokens[0]]).tolist()
    log_total = float(logits[token] - logits[tokens[0]]) - its_logprob
    return tuple(
        (other, its_logprob if other == token else min(score - log_total, 0.0))
        for other, score in zip(tokens.tolist(), shifted, strict=True)
    )


def draw_seed() -> int:
    """Small enough to come back whole from a client whose numbers are all floats."""
    return secrets.randbits(52)


def _gumbel_noise(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Noise to add to the scores, so that the best sum is a draw from their softmax.

    Each token has its own noise, whatever else is in the running. So a draft model with the same
    seed and similar odds picks the same token far more often than one shared draw would make it.
    """
    key = np.random.SeedSequence([seed, position]).generate_state(1, np.uint64)
    bits = key + tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    uniform = (((bits ^ bits >> np.uint64(31)) >> np.uint64(12)) + 0.5) / (1 << 52)
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


class Sampler:
    """Picks the tokens of one request."""

    def __init__(
        self,
        params: SamplingParams,
        end_tokens: Collection[int],
        bias: Mapping[int, float] | None = None,
        reply_from: int | None = None,
    ) -> None:
        """With `reply_from`, presence and frequency count all tokens from there, as OpenAI's do."""
        self._params = params
        self._bias = None
        if bias:
            self._bias = np.array(list(bias)), np.array(list(bias.values()), np.float32)
        self.seed = draw_seed() if params.seed < 0 else params.seed
        self._banned = list(end_tokens) if params.ignore_eos else []
        subtracts = bool(params.presence_penalty or params.frequency_penalty)
        self._counted = reply_from if subtracts else None  # how far `_in_reply` has got
        self._in_reply: Counter[int] = Counter()
        self._subtracts_recent = subtracts and reply_from is None
        self._penalises_recent = params.repeat_last_n != 0 and (
            params.repeat_penalty != 1 or self._subtracts_recent
        )
        self._adjusts = self._penalises_recent or subtracts or bool(bias)

    def pick(
        self, logits: Floats, history: Sequence[int], allowed: NDArray[np.bool_] | None = None
    ) -> int:
        """The next token. Its draw depends only on the seed and position, never on batching."""
        params = self._params
        if params.temp == 0 and not self._adjusts:
            best = int(logits.argmax())
            if best not in self._banned and (allowed is None or allowed[best]):
                return best
        logits = self._adjusted(logits, history)
        if allowed is not None:
            logits = np.where(allowed[: len(logits)], logits, np.float32(-np.inf))
            if logits.max() == -np.inf:
                raise InputError("the schema allows no token that the model can pick here")
        if params.temp == 0:
            return int(logits.argmax())

        floor = logits.max() + math.log(params.min_p) if params.min_p else -math.inf
        if 0 < params.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -params.top_k)[-params.top_k])
        else:  # top-p counts the mass that min-p will drop
            tokens = np.flatnonzero(logits >= (floor if params.top_p == 1 else -math.inf))
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")][: params.top_k or None]
        scores = logits[tokens].astype(np.float64)
        kept = int(np.count_nonzero(logits[tokens] >= floor))
        if params.top_p < 1:
            mass = np.exp(scores - scores[0]).cumsum()
            kept = min(kept, int(mass.searchsorted(params.top_p * mass[-1])) + 1)

        tokens = tokens[: max(kept, 1)]
        with np.errstate(over="ignore"):
            scores = (scores[: len(tokens)] - scores[0]) / params.temp
        return int(tokens[(scores + _gumbel_noise(self.seed, len(history), tokens)).argmax()])

    def _adjusted(self, logits: Floats, history: Sequence[int]) -> Floats:
        params = self._params
        logits = logits.copy()
        logits[self._banned] = -np.inf
        if self._bias:
            logits[self._bias[0]] += self._bias[1]
        if self._penalises_recent:
            counts = Counter(history[-params.repeat_last_n if params.repeat_last_n > 0 else 0 :])
            recent = logits[list(counts)]
            logits[list(counts)] = np.where(
                recent > 0, recent / params.repeat_penalty, recent * params.repeat_penalty
            )
            if self._subtracts_recent:
                self._subtract(logits, counts)
        if self._counted is not None:
            self._in_reply.update(history[self._counted :])
            self._counted = len(history)
            self._subtract(logits, self._in_reply)
        return logits

    def _subtract(self, logits: Floats, counts: Counter[int]) -> None:
        tokens, times = np.fromiter(counts, np.intp), np.fromiter(counts.values(), np.intp)
        params = self._params
        logits[tokens] = logits[tokens] - params.presence_penalty - params.frequency_penalty * times
