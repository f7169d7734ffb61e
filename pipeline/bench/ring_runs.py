"""Runs workloads on a ring of ours."""

import random
import time
from dataclasses import replace
from typing import Any

from pipeline.engine.api.engine import Engine
from pipeline.errors import PipelineError
from pipeline.params import ContextParams

from .workloads import Sample, Workload

SEED = 0
_GREEDY: dict[str, Any] = {"temp": 0, "ignore_eos": True}
_WARM_UP_TOKENS = 16  # as many as llama-batched-bench takes


def open_ring(params: ContextParams) -> Engine:
    """Figures from a ring that changed would mislead, so it does not recover."""
    return Engine(replace(params, on_failure="fail"))


class RingRuns:
    """Times workloads on a ring, with new random tokens each run so that no cache can answer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._random = random.Random(SEED)
        self._deep = engine.conversation()
        self._fill: list[int] = []
        self._warm = False

    def run(self, workload: Workload) -> Sample:
        if not self._warm:
            count = min(_WARM_UP_TOKENS, workload.prompt)
            self._engine.generate(self._tokens(count), max_tokens=1, **_GREEDY)
            self._warm = True
        time_it = {"prompt": self._prompt, "depth": self._depth, "streams": self._streams}
        return workload.sample(*time_it[workload.kind](workload))

    def _prompt(self, workload: Workload) -> tuple[float, float]:
        # The first token comes from the prompt; each one after it is a decode step.
        prompt, count = self._tokens(workload.prompt), workload.generate + 1
        done = self._engine.generate(prompt, max_tokens=count, **_GREEDY)
        _check_length(done.tokens, count)
        return done.first_token_s, done.decode_s

    def _depth(self, workload: Workload) -> tuple[float, float]:
        """The cache is filled once, and every later call rewinds to its end."""
        if len(self._fill) != workload.depth:
            self._fill = self._tokens(workload.depth)
            self._deep.generate(self._fill, max_tokens=1, **_GREEDY)
        prompt = self._fill + self._tokens(workload.prompt)
        prefill = self._deep.generate(prompt, max_tokens=1, **_GREEDY)
        decode = self._deep.generate(self._fill, max_tokens=workload.generate + 1, **_GREEDY)
        _check_length(decode.tokens, workload.generate + 1)
        # By chance, the prompt may start with a token that was cached as well.
        computed = len(prompt) - prefill.cached_tokens
        return prefill.first_token_s * workload.prompt / computed, decode.decode_s

    def _streams(self, workload: Workload) -> tuple[float, float]:
        """All prompts are cached first, so that the timed part is decode steps and nothing else."""
        conversations = [self._engine.conversation() for _ in range(workload.streams)]
        prompts = [self._tokens(workload.prompt) for _ in conversations]

        def all_together(count: int) -> float:
            start = time.perf_counter()
            generations = [
                conversation.stream(prompt, max_tokens=count, **_GREEDY)
                for conversation, prompt in zip(conversations, prompts, strict=True)
            ]
            results = [generation.result() for generation in generations]
            elapsed = time.perf_counter() - start
            for prompt, done in zip(prompts, results, strict=True):
                _check_length(done.tokens, count)
                prompt += done.tokens
            return elapsed

        try:
            return all_together(1), all_together(workload.generate)
        finally:
            for conversation in conversations:
                conversation.close()

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._engine.config.vocabulary), k=count)


def _check_length(tokens: list[int], wanted: int) -> None:
    if len(tokens) != wanted:
        raise PipelineError(f"A timed run stopped after {len(tokens)} of its {wanted} tokens.")
