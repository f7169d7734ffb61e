"""One window through the ring: its first half timed, its second scored against the reference."""

import io
import math
import tempfile
import time
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pipeline.engine.core import Engine
from pipeline.engine.output.sampling import logprob
from pipeline.engine.output.tasks import Task
from pipeline.engine.request import Pin, Request
from pipeline.kernels.interface import Floats

MAX_REFERENCE_BYTES_IN_MEMORY = 128 << 20


class Reference:
    """The logits of one window under f32. They wait in a file if they are too many for memory."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        fits = 4 * rows * vocabulary <= MAX_REFERENCE_BYTES_IN_MEMORY
        self._store = io.BytesIO() if fits else tempfile.TemporaryFile()  # noqa: SIM115
        self._log_sums = [0.0] * rows
        self._row = np.empty(vocabulary, np.float32)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def record(self, index: int, logits: Floats) -> None:
        self._store.seek(index * self._row.nbytes)
        self._store.write(np.ascontiguousarray(logits, np.float32).data)
        self._log_sums[index] = _log_sum_exp(logits)

    def compare(self, index: int, logits: Floats) -> tuple[float, bool]:
        """KL(reference || logits) in nats, and whether both put the same token first."""
        exact, log_sum = self._row, self._log_sums[index]
        self._store.seek(index * exact.nbytes)
        self._store.readinto(exact.data)
        # The log-sums nearly cancel, so they are float64. The weights only scale differences.
        weights = np.exp(exact - exact.max())
        shift = (weights * (exact - logits)).sum(dtype=np.float64) / weights.sum(dtype=np.float64)
        kl = float(shift) + (_log_sum_exp(logits) - log_sum)
        return max(kl, 0.0), bool(exact.argmax() == logits.argmax())


def _log_sum_exp(logits: Floats) -> float:
    top = float(logits.max())
    shifted = np.subtract(logits, top, dtype=np.float64)
    return top + math.log(np.exp(shifted, out=shifted).sum())


@dataclass
class Scores:
    """One window under one codec. The lists have an entry for each scored token."""

    timed_tokens: int
    timed_s: float
    losses: list[float] = field(default_factory=list)  # negative logprobs
    kl: list[float] = field(default_factory=list)
    top1: list[bool] = field(default_factory=list)


def prefill(engine: Engine, tokens: list[int], pin: Pin | None = None) -> Floats:
    """The logits after a prompt."""
    task = _Prefilling(Request(tokens, len(tokens) - 1, pin))
    engine.submit(task)
    return task.outcome.result()


def score_window(
    engine: Engine,
    pin: Pin,
    tokens: list[int],
    first: int,
    reference: Reference,
    *,
    record: bool,
) -> Scores:
    """Scores the predictions from position `first` on. With `record`, they become the reference.

    Up to there it is an ordinary prompt, with one row of logits, so only that part is timed. The
    rest sends every row back to the head, and through the output matrix and `Reference`.
    """
    began = time.perf_counter()
    logits = prefill(engine, tokens[: first + 1], pin)
    scores = Scores(first + 1, time.perf_counter() - began)
    request = Request(tokens[:-1], first + 1, pin)
    task = _Comparing(request, tokens[first + 1 :], reference, record, scores)
    task.take(logits)
    engine.submit(task)
    task.outcome.result()
    return scores


class _Prefilling(Task[Floats]):
    """A request whose result is the logits after its prompt."""

    def take(self, logits: Floats) -> None:
        self.outcome.set_result(logits.copy())


class _Comparing(Task[None]):
    """A request that scores each row of logits against the reference, or records it as that."""

    def __init__(
        self, request: Request, targets: list[int], reference: Reference, record: bool, into: Scores
    ) -> None:
        super().__init__(request)
        self._targets, self._reference = targets, reference
        self._record, self._scores = record, into

    def take(self, logits: Floats) -> None:
        scores, index = self._scores, len(self._scores.losses)
        kl, top1 = 0.0, True
        if self._record:
            self._reference.record(index, logits)
        else:
            kl, top1 = self._reference.compare(index, logits)
        scores.losses.append(-logprob(logits, self._targets[index]))
        scores.kl.append(kl)
        scores.top1.append(top1)
        if index + 1 == len(self._targets):
            self.outcome.set_result(None)
