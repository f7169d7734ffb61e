"""From logits to a token: penalties, top-k, top-p, min-p, then temperature, as in llama.cpp."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from ..kernels.interface import Floats
from ..params import SamplingParams


def logprob(logits: Floats, token: int) -> float:
    shifted = logits - logits.max()
    chosen = float(shifted[token])
    return chosen - math.log(np.exp(shifted, out=shifted).sum())


class Sampler:
    def __init__(self, params: SamplingParams, end_tokens: Collection[int]) -> None:
        self._params = params
        self._seed = secrets.randbits(64) if params.seed < 0 else params.seed
        self._banned = list(end_tokens) if params.ignore_eos else []
        penalties = (params.repeat_penalty, params.presence_penalty, params.frequency_penalty)
        self._penalises = penalties != (1, 0, 0) and params.repeat_last_n != 0

    def pick(self, logits: Floats, history: Sequence[int]) -> int:
        """The draw depends on the seed and position alone, so batching cannot change it."""
        params = self._params
        if params.temp == 0 and not self._penalises:
            best = int(logits.argmax())
            if best not in self._banned:
                return best
        logits = self._penalised(logits, history)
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

        with np.errstate(over="ignore"):
            weights = np.exp((scores[: max(kept, 1)] - scores[0]) / params.temp).cumsum()
        draw = np.random.default_rng([self._seed, len(history)]).random()
        return int(tokens[weights.searchsorted(draw * weights[-1], side="right")])

    def _penalised(self, logits: Floats, history: Sequence[int]) -> Floats:
        params = self._params
        logits = logits.copy()
        logits[self._banned] = -np.inf
        if self._penalises:
            counts = Counter(history[-params.repeat_last_n if params.repeat_last_n > 0 else 0 :])
            recent = logits[list(counts)]
            recent = np.where(
                recent > 0, recent / params.repeat_penalty, recent * params.repeat_penalty
            )
            times = np.array(list(counts.values()))
            logits[list(counts)] = (
                recent - params.presence_penalty - params.frequency_penalty * times
            )
        return logits
