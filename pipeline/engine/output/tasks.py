"""Tasks: what a request does with its logits. They run on the head's compute thread."""

import logging
import math
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.engine.prompt_images import PromptImages
from pipeline.engine.request import Request
from pipeline.errors import InputError, PipelineError
from pipeline.kernels.interface import Floats
from pipeline.model.tokenizer import Tokenizer
from pipeline.model.tokenizer.thinking import Thinking
from pipeline.params import SamplingParams
from pipeline.progress import Progress

from .detokenizer import Detokenizer
from .grammar import Grammar
from .sampling import Alternatives, LogitOptions, Sampler, likeliest, logprob

log = logging.getLogger(__name__)


Result = TypeVar("Result")

_ALTERNATIVE = struct.Struct("<Id")  # a token and its logprob
_CLOSER_PIECES = 64  # the most tokens that spell the end of the reasoning


@dataclass(frozen=True)
class Prepared:
    """A prompt's ids and the rules for its reply. Any number of requests may start from it."""

    tokens: Sequence[int]
    is_reply: bool  # the chat template made it, and the reply has not begun
    grammar: Grammar | None = None
    shown: frozenset[int] = frozenset()  # control tokens that add their names to the text
    penalises_reply: bool = False  # presence and frequency count the whole reply, and only that
    thinking: Thinking | None = None  # if the reply may begin with reasoning
    images: PromptImages | None = None


class Task(Generic[Result]):
    """A request and the use of its logits. The request runs until `outcome` is set."""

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
    """A finished request's reply, counts and timings."""

    text: str
    prompt_tokens: list[int]
    tokens: list[int]  # with the end token, or the tokens of a stop string, if one ended it
    logprobs: list[float]  # the model's own, before penalties and temperature
    finish_reason: str  # "stop", "length" or "cancelled"
    cached_tokens: int  # of the prompt, kept from an earlier request
    first_token_s: float  # from the request to its first token
    decode_s: float  # from its first token to its last
    expert_mode: str = "solo"  # as it was really applied
    top_logprobs: list[Alternatives] = field(default_factory=list)  # for each token, if asked for
    reasoning_tokens: int = 0  # the first of `tokens`, up to the end of the model's thinking
    drafted_tokens: int = 0  # draft tokens that were sent round the ring
    accepted_tokens: int = 0  # those that proved right
    cancelled_tokens: int = 0  # those in runs that were still out when they became useless
    seed: int = 0  # as it was given, or drawn
    resumed_tokens: int = (
        0  # the first of `tokens`, which the request brought. Their logprob is NaN
    )

    @property
    def prefill_tokens_per_s(self) -> float:
        computed = len(self.prompt_tokens) - self.cached_tokens
        return computed / self.first_token_s if self.first_token_s else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        return (
            (len(self.tokens) - self.resumed_tokens - 1) / self.decode_s if self.decode_s else 0.0
        )


class Step(NamedTuple):
    """One token of a reply, and the text that it made certain."""

    text: str
    token: int | None  # None for text that was held back until a cancel
    logprob: float = 0.0
    top: bytes = b""  # packed, since a long reply has many

    @property
    def alternatives(self) -> Alternatives:
        return tuple(_ALTERNATIVE.iter_unpack(self.top))


class Generating(Task[Completion]):
    """The task that samples a reply, and turns it into text as it goes."""

    def __init__(
        self,
        request: Request,
        prompt: Prepared,
        params: SamplingParams,
        logit_options: LogitOptions,
        tokenizer: Tokenizer,
        context: int,
        applied_mode: Callable[[int], str],
        emit: Callable[[Step], None],
        resumed: Sequence[int] = (),
    ) -> None:
        """`resumed` are the reply's first tokens, as another head gave them. Each gets a step."""
        super().__init__(request)
        request.max_length = context
        if params.max_tokens >= 0:
            request.max_length = min(context, request.prompt_length + params.max_tokens)
        self._tokenizer, self._shown = tokenizer, prompt.shown
        reply_from = request.prompt_length if prompt.penalises_reply else None
        self._sampler = Sampler(params, tokenizer.end_tokens, logit_options.logit_bias, reply_from)
        self._options, self._thinking = logit_options, prompt.thinking
        self._scored = 1 if logit_options.scores_prompt else request.prompt_length
        self._reasoned, self._forced = 0, list[int]()
        if not logit_options.scores_prompt:
            request.sampling = replace(params, seed=self._sampler.seed)
        request.end_tokens = tokenizer.end_tokens
        self._cursor = prompt.grammar.cursor() if prompt.grammar else None
        self._top_count, self._lists_top = logit_options.top_logprobs, logit_options.lists_top
        drops_space = prompt.is_reply and tokenizer.adds_space_prefix
        self._detokenizer = Detokenizer(params.stop, drops_space, prompt.thinking)
        self._applied_mode, self._emit = applied_mode, emit
        self._pieces: list[str] = []
        self._logprobs: list[float] = []
        self._tops: list[Alternatives] = []
        self._cached, self._resumed = 0, len(resumed)
        self._began = self._first = self._last = time.perf_counter()
        if params.max_tokens == 0 and self._scored == request.prompt_length:
            self._finish("length")
        for token in resumed:
            if self.outcome.done():
                raise InputError("the reply to resume has tokens after its end")
            if self._forced:
                self._forced.pop(0)
            self._proceed(*self._accept(token, math.nan, b""))
            request.first_wanted += 1
        self._progress = Progress(
            "reading the prompt", len(request.tokens), "tokens", lambda: request.returned
        )
        close = self._progress.close
        self.outcome.add_done_callback(lambda _: close())

    def take(self, logits: Floats) -> None:
        try:
            step, reason = (
                self._score if self._scored < self.request.prompt_length else self._pick
            )(logits)
        except PipelineError as error:  # this request's alone, so the engine must not see it
            self._cursor = None
            self.outcome.set_exception(error.with_traceback(None))
        except Exception as error:
            log.debug("picking a token failed", exc_info=True)
            cause = f"{type(error).__name__}: {error}"
            self.outcome.set_exception(PipelineError(f"picking a token failed ({cause})"))
        else:
            self._proceed(step, reason)

    def cancel(self) -> None:
        if held := self._detokenizer.finish():
            self._output(Step(held, None))
        self._finish("cancelled")

    def _proceed(self, step: Step, reason: str | None) -> None:
        self._output(step)
        if reason:
            self._finish(reason)

    def _score(self, logits: Floats) -> tuple[Step, str | None]:
        request, token = self.request, self.request.tokens[self._scored]
        chosen, self._scored = logprob(logits, token), self._scored + 1
        pairs = likeliest(logits, self._top_count, token, chosen) if self._top_count else ()
        step = Step("", token, chosen, b"".join(_ALTERNATIVE.pack(*pair) for pair in pairs))
        return step, "length" if self._scored == request.max_length else None

    def _follow_thinking(self, thinking: Thinking) -> None:
        """Count the tokens of the reasoning, and close it once they reach their budget."""
        tail = "".join(self._pieces[-_CLOSER_PIECES:])
        if not (self._reasoned or thinking.opened):
            start = "".join(self._pieces).lstrip()
            if not start.startswith(thinking.opener):
                self._thinking = thinking if thinking.opener.startswith(start) else None
                return
        self._reasoned = len(self._logprobs)
        if thinking.closer in tail:
            self._thinking = None
        elif 0 < self._options.thinking_budget <= self._reasoned:
            self._forced, self._thinking = self._tokenizer.encode_chat(thinking.closer), None
            self._reasoned += len(self._forced)

    def _pick(self, logits: Floats) -> tuple[Step, str | None]:
        """The next token, and the reason to finish if it is the last."""
        tokens, cursor, tokenizer = self.request.tokens, self._cursor, self._tokenizer
        offered, banned = logits, tokenizer.suppressed
        if len(self._logprobs) < self._options.min_tokens:
            banned |= tokenizer.end_tokens
        if banned:
            offered = logits.copy()
            offered[[token for token in banned if 0 <= token < len(logits)]] = -1e30
        pick = partial(self._sampler.pick, offered, tokens)
        token = self._forced.pop(0) if self._forced else cursor.pick(pick) if cursor else pick(None)
        chosen, top = logprob(logits, token), b""
        if self._top_count:
            pairs = likeliest(logits, self._top_count, token, chosen)
            top = b"".join(_ALTERNATIVE.pack(*pair) for pair in pairs)
            if self._lists_top:
                self._tops.append(pairs)
        self._last = time.perf_counter()
        if len(self._logprobs) == self._resumed:
            self._first, self._cached = self._last, self.request.reused  # a replay changes that
            self._progress.close()
        return self._accept(token, chosen, top)

    def _accept(self, token: int, chosen: float, top: bytes) -> tuple[Step, str | None]:
        tokens, cursor, tokenizer = self.request.tokens, self._cursor, self._tokenizer
        self.request.append(token)
        self._logprobs.append(chosen)
        text, stops = "", token in tokenizer.end_tokens
        if not stops:
            spell = tokenizer.spelling if token in self._shown else tokenizer.token_bytes
            if data := spell(token):
                text = self._detokenizer.push(data)
            else:
                text = self._detokenizer.push_control(tokenizer.vocabulary.name(token))
            if cursor:
                cursor.advance(token)
            stops = self._detokenizer.stopped or (cursor is not None and cursor.complete)
        if not stops and len(tokens) < self.request.max_length:
            return Step(text, token, chosen, top), None
        text += self._detokenizer.finish()
        reason = "stop" if stops or self._detokenizer.stopped else "length"
        return Step(text, token, chosen, top), reason

    def _output(self, step: Step) -> None:
        self._pieces.append(step.text)
        if self._thinking and self._logprobs:
            self._follow_thinking(self._thinking)
        self._emit(step)

    def _finish(self, reason: str) -> None:
        tokens, drafts = self.request.tokens, self.request.drafts
        self.request.drop_drafts()
        self._cursor = None  # whose lexer may have grown to megabytes
        cached = self._cached if len(self._logprobs) > self._resumed else self.request.reused
        completion = Completion(
            text="".join(self._pieces),
            prompt_tokens=tokens[: self.request.prompt_length],
            tokens=tokens[self.request.prompt_length :],
            logprobs=self._logprobs,
            finish_reason=reason,
            cached_tokens=min(cached, self.request.prompt_length),
            first_token_s=self._first - self._began,
            decode_s=self._last - self._first,
            expert_mode=self._applied_mode(self.request.peer_use),
            top_logprobs=self._tops,
            reasoning_tokens=min(self._reasoned, len(self._logprobs)),
            drafted_tokens=drafts.drafted,
            accepted_tokens=drafts.accepted,
            cancelled_tokens=drafts.cancelled,
            seed=self._sampler.seed,
            resumed_tokens=self._resumed,
        )
        self.outcome.set_result(completion)


class Scoring(Task[list[float]]):
    """The task that gives the logprob of each of `tokens` after position `first`."""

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
