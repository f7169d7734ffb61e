"""What a request does with its logits. These run on the engine's thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..kernels.interface import Floats
from ..model.tokenizer import Tokenizer
from ..params import SamplingParams
from .sampling import Sampler, logprob
from .scheduler import Request
from .text import TextStream

Result = TypeVar("Result")


class Task(Generic[Result]):
    """Its request runs until `outcome` is set."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.outcome: Future[Result] = Future()
        self.outcome.set_running_or_notify_cancel()  # from here on, only the engine ends it

    def take(self, logits: Floats) -> None:
        """Use the logits of the request's next wanted position."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Set the outcome from what there is so far."""
        raise NotImplementedError


AnyTask = Task[Any]


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    prompt_tokens: list[int]
    tokens: list[int]  # with the end token, or the tokens of a stop string, if one ended it
    logprobs: list[float]  # the model's own, before penalties and temperature
    finish_reason: str  # "stop", "length" or "cancelled"
    cached_tokens: int  # of the prompt, kept from a conversation's last turn
    first_token_s: float  # from the request to its first token
    decode_s: float  # from its first token to its last
    expert_mode: str = "solo"  # as it was really applied

    @property
    def prefill_tokens_per_s(self) -> float:
        computed = len(self.prompt_tokens) - self.cached_tokens
        return computed / self.first_token_s if self.first_token_s else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        return (len(self.tokens) - 1) / self.decode_s if self.decode_s else 0.0


class Generating(Task[Completion]):
    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer,
        context: int,
        is_reply: bool,
        applied_mode: Callable[[int], str],
        emit: Callable[[str], None],
    ) -> None:
        super().__init__(request)
        self._prompt_length = len(request.tokens)
        self._end = context
        if params.max_tokens >= 0:
            self._end = min(context, self._prompt_length + params.max_tokens)
        self._tokenizer = tokenizer
        self._sampler = Sampler(params, tokenizer.end_tokens)
        self._stream = TextStream(params.stop, is_reply and tokenizer.adds_space_prefix)
        self._applied_mode, self._emit = applied_mode, emit
        self._pieces: list[str] = []
        self._logprobs: list[float] = []
        self._cached = 0
        self._began = self._first = self._last = time.perf_counter()
        if params.max_tokens == 0:
            self._finish("length")

    def take(self, logits: Floats) -> None:
        tokens = self.request.tokens
        token = self._sampler.pick(logits, tokens)
        tokens.append(token)
        self._logprobs.append(logprob(logits, token))
        self._last = time.perf_counter()
        if len(self._logprobs) == 1:
            self._first, self._cached = self._last, self.request.reused  # a replay resets that
        if token in self._tokenizer.end_tokens:
            return self._finish("stop")
        self._say(self._stream.push(self._tokenizer.token_bytes(token)))
        if self._stream.stopped or len(tokens) >= self._end:
            self._finish("stop" if self._stream.stopped else "length")
        return None

    def cancel(self) -> None:
        self._finish("cancelled")

    def _say(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._emit(text)

    def _finish(self, reason: str) -> None:
        self._say(self._stream.finish())
        tokens = self.request.tokens
        completion = Completion(
            text="".join(self._pieces),
            prompt_tokens=tokens[: self._prompt_length],
            tokens=tokens[self._prompt_length :],
            logprobs=self._logprobs,
            finish_reason=reason,
            cached_tokens=self._cached if self._logprobs else self.request.reused,
            first_token_s=self._first - self._began,
            decode_s=self._last - self._first,
            expert_mode=self._applied_mode(self.request.peer_use),
        )
        self.outcome.set_result(completion)


class Scoring(Task[list[float]]):
    """The logprob of each of `tokens` after position `first`, given those before it."""

    def __init__(self, tokens: list[int], first: int) -> None:
        super().__init__(Request(tokens[:-1], first))
        self._targets = tokens[first + 1 :]
        self._logprobs: list[float] = []

    def take(self, logits: Floats) -> None:
        self._logprobs.append(logprob(logits, self._targets[len(self._logprobs)]))
        if len(self._logprobs) == len(self._targets):
            self.outcome.set_result(self._logprobs)

    def cancel(self) -> None:
        self.outcome.set_result(self._logprobs)
