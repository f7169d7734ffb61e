"""The entries of `choices`: all that differs between a chat's reply and a plain completion.

The long arrays of logprobs are iterators. As dictionaries, one token's alternatives take 8 KiB.
"""

import codecs
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.engine.api.engine import Engine
from pipeline.engine.output.tasks import Completion, Step
from pipeline.model.tokenizer import Tokenizer

from .chat import prepare, prepare_fill_in, prepare_text
from .protocol import MAX_STOP_LENGTH, ChatRequest, TextRequest

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
Entry = dict[str, Any]


def _chat_logprobs(tokenizer: Tokenizer, steps: Iterable[Step]) -> Entry:
    def entry(token: int, logprob: float) -> Entry:
        data = tokenizer.spelling(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": list(data)}

    content = (
        entry(token, step.logprob) | {"top_logprobs": [entry(*one) for one in step.alternatives]}
        for token, step in _shown(steps, tokenizer.end_tokens)
    )
    return {"content": content, "refusal": None}


class _TextLogprobs:
    """Writes steps as the `logprobs` of a plain completion's choice.

    Each call goes on where the last one ended. Offsets count characters, from `offset`.
    `first` is the first token of an echoed prompt, which has no logprob. None is then hidden.
    """

    def __init__(self, tokenizer: Tokenizer, offset: int, first: int | None) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._opening = [] if first is None else [Step("", first, math.nan)]
        self._hidden = tokenizer.end_tokens if first is None else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, steps: Iterable[Step]) -> dict[str, Any]:
        shown, offsets = list(_shown([*self._opening, *steps], self._hidden)), []
        self._opening = []
        for token, _ in shown:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return {
            "tokens": (self._name(token) for token, _ in shown),
            "token_logprobs": (
                None if math.isnan(s.logprob) else max(s.logprob, _LEAST) for _, s in shown
            ),
            "top_logprobs": (self._top(token, step) for token, step in shown),
            "text_offset": offsets,
        }

    def _top(self, token: int, step: Step) -> dict[str, float] | None:
        if math.isnan(step.logprob):
            return None
        pairs = (*step.alternatives, (token, step.logprob))  # the chosen one is always listed
        return {self._name(one): max(logprob, _LEAST) for one, logprob in pairs}

    def _name(self, token: int) -> str:
        data = self._tokenizer.spelling(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _shown(steps: Iterable[Step], hidden: frozenset[int]) -> Iterator[tuple[int, Step]]:
    for step in steps:
        if step.token is not None and step.token not in hidden:
            yield step.token, step


class Choice:
    """One of a reply's choices, which turns the engine's steps into entries of JSON.

    A stream calls `push` for each step and then `closing`; any other reply calls `whole`.
    No chunk comes before the first token, since clients take the first chunk's time for that.
    """

    id_prefix: str
    kind: str  # the reply's `object`
    chunk_kind: str
    _is_scored = False  # its first entry has logprobs, even for a prompt of one token

    def __init__(self, index: int) -> None:
        self.index = index
        self.prompt: Any = None  # for Engine.add_request
        self.tokenizer: Tokenizer  # once it has a prompt
        self._logprobs: Callable[[Iterable[Step]], Entry] | None = None
        self._unsent: list[Step] = []  # a token's logprobs go out with the text that it completes
        self.token_ids: list[int] | None = None  # those yet to go out, if they are wanted

    @classmethod
    def all_of(cls, request: Any, engine: Engine) -> list["Choice"]:
        """Every choice of a request. This renders and tokenises, so keep it off the event loop."""
        raise NotImplementedError

    def push(self, step: Step) -> list[Entry]:
        if self._logprobs:
            self._unsent.append(step)
        if self.token_ids is not None and step.token is not None:
            self.token_ids.append(step.token)
        return [self._entry(part) for part in self._parts(step.text)] if step.text else []

    def closing(self, reason: str) -> list[Entry]:
        raise NotImplementedError

    def whole(self, done: Completion, steps: list[Step]) -> Entry:
        raise NotImplementedError

    def stop_string(self, done: Completion, stops: list[str] | None) -> str | None:
        """The one that its last token completed, if any."""
        if not (stops and done.tokens):
            return None
        pieces = list(map(self.tokenizer.spelling, done.tokens[-4 * MAX_STOP_LENGTH :]))
        text = b"".join(pieces)
        before = len(text) - len(pieces[-1])
        places = {
            one: text.find(one.encode(), max(before + 1 - len(one.encode()), 0)) for one in stops
        }
        return min((one for one in stops if places[one] >= 0), key=places.__getitem__, default=None)

    def _parts(self, text: str) -> list[Entry]:
        raise NotImplementedError

    def _entry(self, part: Entry, reason: str | None = None) -> Entry:
        steps, self._unsent = self._unsent, []
        logprobs = self._logprobs(steps) if self._logprobs and (steps or self._is_scored) else None
        self._is_scored = False
        if self.token_ids is not None:
            part, self.token_ids = part | {"token_ids": self.token_ids}, []
        return {"index": self.index, **part, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice(Choice):
    """A choice of /v1/chat/completions, whose text is parsed into thinking, content and calls."""

    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _parser: Any = None  # none if it was cancelled before it began
    _has_begun = False

    @classmethod
    def all_of(cls, request: ChatRequest, engine: Engine) -> list[Choice]:
        chat = prepare(engine, request)
        choices = [cls(index) for index in range(request.n)]
        for choice in choices:
            choice.prompt, choice._parser = chat.prompt, chat.parser()
            choice.tokenizer = engine.tokenizer
            if request.alternatives is not None:
                choice._logprobs = partial(_chat_logprobs, engine.tokenizer)
        return [*choices]

    def closing(self, reason: str) -> list[Entry]:
        entries = []
        if self._parser:
            entries = [self._entry(self._part(delta)) for delta in self._parser.finish()]
            reason = self._parser.finish_reason(reason)
        return [*entries, self._entry(self._part({}), reason)]

    def whole(self, done: Completion, steps: list[Step]) -> Entry:
        message, reason = {"role": "assistant", "content": ""}, done.finish_reason
        if self._parser:
            self._parser.push(done.text)
            self._parser.finish()
            message, reason = self._parser.message(), self._parser.finish_reason(reason)
        self._unsent = steps
        return self._entry({"message": {**message, "refusal": None}}, reason)

    def _parts(self, text: str) -> list[Entry]:
        return [self._part(delta) for delta in self._parser.push(text)]

    def _part(self, delta: Entry) -> Entry:
        opening = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        return {"delta": opening | delta}


class TextChoice(Choice):
    """A choice of /v1/completions."""

    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    _echo = ""

    @classmethod
    def all_of(cls, request: TextRequest, engine: Engine) -> list[Choice]:
        tokenizer = engine.tokenizer
        choices: list[Choice] = []
        for given in request.prompts:
            if request.fills_in:
                prompt = prepare_fill_in(engine, request, given)
            elif choices:  # all share the first one's grammar
                prompt = replace(prepare_text(engine, given), grammar=choices[0].prompt.grammar)
            else:
                prompt = prepare_text(engine, given, request.content_schema)
            if not isinstance(given, str):
                given = b"".join(map(tokenizer.token_bytes, given)).decode(errors="replace")
            for _ in range(request.n):
                choice = cls(len(choices))
                choice.prompt, choice._echo = prompt, given if request.echo else ""
                if request.alternatives is not None:
                    start = (0, prompt.tokens[0]) if request.echo else (len(given), None)
                    choice._logprobs = _TextLogprobs(tokenizer, *start)
                    choice._is_scored = request.echo
                choices.append(choice)
        return choices

    def closing(self, reason: str) -> list[Entry]:
        return [self._entry(part, reason) for part in self._parts("")]

    def whole(self, done: Completion, steps: list[Step]) -> Entry:
        self._unsent = steps
        return self._entry({"text": self._echo + done.text}, done.finish_reason)

    def _parts(self, text: str) -> list[Entry]:
        echo, self._echo = self._echo, ""
        return [{"text": echo + text}]
