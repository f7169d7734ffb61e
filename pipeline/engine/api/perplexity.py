"""Perplexity over llama-perplexity's windows, so that the figures compare.

The text is cut into whole windows. Each starts from an empty cache, with the model's BOS in place
of its first token if the model uses one, and only its second half is scored.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.engine.core import EngineCore
from pipeline.engine.output.tasks import Scoring
from pipeline.errors import InputError

DEFAULT_WINDOW = 512


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    """A model's perplexity on a text."""

    perplexity: float
    standard_error: float
    window: int
    windows: int
    scored_tokens: int


def window_size(asked: int, model_limit: int) -> int:
    return asked or min(DEFAULT_WINDOW, model_limit)


def count_windows(tokens: int, window: int) -> int:
    if window < 4:
        raise InputError(f"perplexity needs a context of at least 4 tokens, not {window}")
    if tokens < window:
        raise InputError(
            f"the text has {tokens} tokens, less than one window of {window}. "
            "Give a longer text, or a smaller -c."
        )
    return tokens // window


def as_scored(window: list[int], bos: int | None) -> tuple[list[int], int]:
    """A window as the model reads it, and the first position whose prediction is scored."""
    return window if bos is None else [bos, *window[1:]], len(window) // 2


def measure(
    core: EngineCore,
    tokens: list[int],
    window: int,
    bos: int | None,
    progress: Callable[[int, int], None],
) -> Perplexity:
    windows = count_windows(len(tokens), window)
    running: deque[Scoring] = deque()
    count, total, squares = 0, 0.0, 0.0
    try:
        for done in range(windows):
            # The next window is already queued, so that the ring never drains between two.
            for index in range(done + len(running), min(done + 2, windows)):
                part = tokens[index * window : (index + 1) * window]
                running.append(Scoring(*as_scored(part, bos)))
                core.submit(running[-1])
            logprobs = running[0].outcome.result()
            running.popleft()
            count += len(logprobs)
            total -= math.fsum(logprobs)
            squares += math.fsum(value * value for value in logprobs)
            progress(done + 1, windows)
    finally:
        for task in running:
            core.cancel(task)
    mean = total / count
    spread = math.sqrt(max(squares / count - mean * mean, 0) / max(count - 1, 1))
    return Perplexity(
        perplexity=math.exp(mean),
        standard_error=math.exp(mean) * spread,
        window=window,
        windows=windows,
        scored_tokens=count,
    )
