"""A reply's text, as it comes, into reasoning, content and tool calls."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from ...model.tokenizer.thinking import Thinking
from .channels import read_channels
from .forms import Form
from .reader import MalformedError, Reader, Wait
from .tools import Call, Offer

Delta = dict[str, Any]


@dataclass(frozen=True)
class Expectation:
    """What one request's reply may hold."""

    thinking: Thinking | None  # None where channels set it apart
    offer: Offer
    form: Form | None  # None if nothing may be called
    is_json: bool  # the content is, so an opener inside it is only text


class ReplyParser:
    """A call is held back until it is whole, since one that goes wrong becomes content."""

    def __init__(self, expected: Expectation) -> None:
        self._expected = expected
        self._reader = Reader()
        self._deltas: list[Delta] = []
        self._texts: dict[str, list[str]] = {"reasoning_content": [], "content": []}
        self._spaces = {"reasoning_content": "", "content": ""}  # held until text follows
        self._trims = expected.is_json  # the white space before the content
        self._calls: list[dict[str, Any]] = []
        self._parsing = self._parse()

    def push(self, text: str) -> list[Delta]:
        self._reader.text += text
        next(self._parsing, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        self._reader.ended = True
        return self.push("")

    def message(self) -> dict[str, Any]:
        """All the deltas so far, put together."""
        content = "".join(self._texts["content"])
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := "".join(self._texts["reasoning_content"]):
            message["reasoning_content"] = reasoning
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        return message

    def finish_reason(self, reason: str) -> str:
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _parse(self) -> Wait[None]:
        if thinking := self._expected.thinking:
            yield from self._read_thinking(thinking)
            yield from self._read_answer()
        else:
            sinks = self._reason, self._say, self._called
            yield from read_channels(self._reader, *sinks, self._expected.is_json)
        if self._texts["content"] or not self._trims:
            self._emit("content", "" if self._calls else self._spaces["content"])

    def _read_thinking(self, thinking: Thinking) -> Wait[None]:
        reader = self._reader
        yield from reader.space()
        if (yield from reader.takes(thinking.opener)) or thinking.opened:
            self._trims = True
            yield from reader.pour(self._reason, [thinking.closer])
        else:
            reader.at = 0

    def _read_answer(self) -> Wait[None]:
        reader, form = self._reader, self._expected.form
        if form:
            self._say((yield from reader.space()))
            if form.bare and (yield from reader.sees("{")):
                yield from self._read_calls(form, "")
        openers = form.openers if form else ()
        if self._expected.is_json:
            for one in openers:
                if (yield from reader.sees(one)):
                    break
            else:
                openers = ()
        while (opener := (yield from reader.pour(self._say, openers))) and form:
            yield from self._read_calls(form, opener)

    def _read_calls(self, form: Form, opener: str) -> Wait[None]:
        reader = self._reader
        start = reader.at - len(opener)
        try:
            calls = yield from form.read(reader, self._expected.offer.callable)
            written = reader.text[start : reader.at]
            if not opener and '"parameters"' not in written and '"arguments"' not in written:
                raise MalformedError  # an answer in JSON, which happens to have a name
            self._called(calls)
        except MalformedError:
            self._say(reader.text[start : reader.at])

    def _called(self, calls: list[Call]) -> None:
        offer = self._expected.offer
        too_many = not offer.several and len(self._calls) + len(calls) > 1
        if too_many or any(call.name not in offer.callable for call in calls):
            raise MalformedError
        for name, arguments in [(call.name, _as_text(call.arguments)) for call in calls]:
            index = len(self._calls)
            head = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            self._calls.append({**head, "function": {"name": name, "arguments": arguments}})
            first = {"index": index, **head, "function": {"name": name, "arguments": ""}}
            second = {"index": index, "function": {"arguments": arguments}}
            self._deltas += [{"tool_calls": [first]}, {"tool_calls": [second]}]
        self._spaces["content"], self._trims = "", True

    def _reason(self, text: str) -> None:
        self._add("reasoning_content", text, trims=True)

    def _say(self, text: str) -> None:
        if self._expected.form or (self._trims and not self._texts["content"]):
            self._add("content", text, self._trims)
        else:
            self._emit("content", self._spaces["content"] + text)
            self._spaces["content"] = ""

    def _add(self, key: str, text: str, trims: bool) -> None:
        """Holds white space back, since it is dropped around thinking and calls."""
        if words := text.rstrip():
            whole = self._spaces[key] + words
            self._emit(key, whole.lstrip() if trims and not self._texts[key] else whole)
            self._spaces[key] = ""
        self._spaces[key] += text[len(words) :]

    def _emit(self, key: str, text: str) -> None:
        if not text:
            return
        self._texts[key].append(text)
        if self._deltas and key in self._deltas[-1]:
            self._deltas[-1][key] += text
        else:
            self._deltas.append({key: text})


def _as_text(arguments: dict[str, Any]) -> str:
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        raise MalformedError from None
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair stays an escape
