"""What one codec is put through on a ring, and the records that come of it."""

import contextlib
import io
import math
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pipeline.cluster.protocol import RankReport
from pipeline.engine.core import EngineCore
from pipeline.engine.output.sampling import logprob
from pipeline.engine.output.tasks import Scoring, Task
from pipeline.engine.request import Pin, Request
from pipeline.kernels.interface import Floats

MAX_REFERENCE_BYTES_IN_MEMORY = 128 << 20
_WARM_UP_TOKENS = 16

Result = TypeVar("Result")


class Traffic(NamedTuple):
    """What one link carried."""

    bytes: int
    values: int
    encode_s: float
    decode_s: float
    datatype: str


class Scores(Struct, tag="scores"):
    """One window's predictions under one codec."""

    packed: bytes  # `columns`, which as lists would take four times the memory
    links: list[Traffic]  # in ring order, so the link back to the head is last

    @property
    def columns(self) -> NDArray[np.float64]:
        """`[3, scored tokens]`: the negative logprob, the KL, and 1 for an equal first choice."""
        return np.frombuffer(self.packed, "<f8").reshape(-1, 3).T


class Reply(Struct, tag="reply"):
    """The start of one window as a prompt, and the greedy text that follows it."""

    prompt_tokens: int
    first_token_s: float
    tokens: list[int]
    decode_s: float  # from the first of them to the last
    bytes_per_token: float  # on all links together
    datatypes: list[str] = []  # of its tokens, on each link


class Answers(Struct, tag="answers"):
    """Each choice's logprob, for some questions."""

    logprobs: list[list[float]]


class Reference(contextlib.AbstractContextManager["Reference"]):
    """The logits of one window under f32. They wait in a file if they are too many for memory."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        fits = 4 * rows * vocabulary <= MAX_REFERENCE_BYTES_IN_MEMORY
        self._store = io.BytesIO() if fits else tempfile.TemporaryFile()  # noqa: SIM115
        self._log_sums = [0.0] * rows
        self._row = np.empty(vocabulary, np.float32)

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


def warm_up(core: EngineCore, tokens: list[int]) -> None:
    _run(core, _Greedy(Request(prompt := tokens[:_WARM_UP_TOKENS], len(prompt) - 1), 2))


def score(
    core: EngineCore, tokens: list[int], first: int, reference: Reference, record: bool
) -> Scores:
    """The predictions from position `first` on. With `record`, they become the reference."""
    before = core.reports()
    task = _Comparing(Request(tokens[:-1], first), tokens[first + 1 :], reference, record)
    packed = np.array(_run(core, task), "<f8").tobytes()
    return Scores(packed, _traffic(before, core.reports()))


def reply(core: EngineCore, prompt: list[int], count: int) -> Reply:
    """It is two turns, so that the traffic can be read between them.

    The second goes on where the first ended, since a rewind would empty a codec's state.
    """
    pin, began = Pin(), time.perf_counter()
    try:
        tokens = _run(core, _Greedy(Request(list(prompt), len(prompt) - 1, pin), 1))
        first_token_s = time.perf_counter() - began
        if count < 2:
            return Reply(len(prompt), first_token_s, tokens[:count], 0.0, 0.0)
        request = Request([*prompt, *tokens], len(prompt), pin)
        request.prompt_length = len(prompt)  # so that its last token is coded as a generated one
        before, began = core.reports(), time.perf_counter()
        tokens = _run(core, _Greedy(request, count))
        decode_s, after = time.perf_counter() - began, core.reports()
    finally:
        core.unpin(pin)
    size = sum(link.bytes for link in _traffic(before, after)) / (count - 1)
    datatypes = [rank.decode_datatype for rank in after if rank.datatype]
    return Reply(len(prompt), first_token_s, tokens, decode_s, size, datatypes)


def answer(core: EngineCore, questions: Sequence[Sequence[tuple[list[int], int]]]) -> Answers:
    tasks = [[Scoring(*choice) for choice in question] for question in questions]
    for task in (task for question in tasks for task in question):
        core.submit(task)
    return Answers([[math.fsum(task.outcome.result()) for task in one] for one in tasks])


def _traffic(before: list[RankReport], after: list[RankReport]) -> list[Traffic]:
    ranks = [(old, new) for old, new in zip(before, after, strict=True) if new.datatype]
    return [
        Traffic(
            new.activation_bytes_sent - old.activation_bytes_sent,
            new.activation_values_sent - old.activation_values_sent,
            new.encode_s - old.encode_s,
            next_new.decode_s - next_old.decode_s,
            new.prefill_datatype,
        )
        for (old, new), (next_old, next_new) in zip(ranks, ranks[1:] + ranks[:1], strict=True)
    ]


def _run(core: EngineCore, task: Task[Result]) -> Result:
    core.submit(task)
    return task.outcome.result()


class _Greedy(Task[list[int]]):
    """A request for the likeliest tokens, past any end token."""

    def __init__(self, request: Request, count: int) -> None:
        super().__init__(request)
        self._count = count

    def take(self, logits: Floats) -> None:
        self.request.append(int(logits.argmax()))
        if len(tokens := self.request.tokens[self.request.prompt_length :]) == self._count:
            self.outcome.set_result(tokens)


class _Comparing(Task[list[tuple[float, float, bool]]]):
    """A request that scores each row of logits against the reference, or records it as that."""

    def __init__(
        self, request: Request, targets: list[int], reference: Reference, record: bool
    ) -> None:
        super().__init__(request)
        self._targets, self._reference, self._record = targets, reference, record
        self._rows: list[tuple[float, float, bool]] = []

    def take(self, logits: Floats) -> None:
        index, kl, top1 = len(self._rows), 0.0, True
        if self._record:
            self._reference.record(index, logits)
        else:
            kl, top1 = self._reference.compare(index, logits)
        self._rows.append((-logprob(logits, self._targets[index]), kl, top1))
        if len(self._rows) == len(self._targets):
            self.outcome.set_result(self._rows)
