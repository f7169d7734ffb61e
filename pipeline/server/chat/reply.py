"""Parses a reply's text, as it comes, into reasoning, content and tool calls."""

import contextlib
import json
import secrets
from typing import Any, NamedTuple

from pipeline.model.tokenizer.harmony import ANSWER_HEADER
from pipeline.model.tokenizer.thinking import Thinking
from pipeline.server.protocol.chat import Call, ToolPolicy

from .forms import Form, read_channels
from .reader import MalformedError, Reader, Wait

Delta = dict[str, Any]


class Expectation(NamedTuple):
    """What one request's reply may hold."""

    thinking: Thinking
    has_channels: bool  # gpt-oss's channels set the thinking apart
    policy: ToolPolicy
    form: Form | None  # None if nothing may be called
    is_json: bool  # the content is JSON, so an opener inside it is only text
    is_enforced: bool  # a grammar holds the calls
    answering: bool  # the reply begins inside its answer
    is_begun: bool  # it goes on from text in the prompt, so white space at its start counts


class ReplyParser:
    """Turns a reply's text, as it arrives, into OpenAI's deltas and its final message.

    A call is held back until it is whole, since one that goes wrong becomes content.
    """

    def __init__(self, expected: Expectation) -> None:
        self._expected = expected
        self._reader = Reader()
        self._deltas: list[Delta] = []
        self._texts: dict[str, list[str]] = {"reasoning_content": [], "content": []}
        self._spaces = {"reasoning_content": "", "content": ""}  # held until text follows
        # Whether the white space before the content is dropped.
        self._trims = expected.is_json and not (expected.answering and expected.is_begun)
        self._early: list[Call] = []  # made inside the reasoning, and perhaps again after it
        self._drafts: list[Call] = []  # which more reasoning followed
        self._answer_ends: tuple[str, ...] = ()  # a tag that is no part of the content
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
        expected = self._expected
        if expected.has_channels:
            header = expected.thinking.opener if expected.thinking.opened else ""
            header = ANSWER_HEADER if expected.answering else header
            self._reader.text = header + self._reader.text
            sinks = self._reason, self._say, self._called
            yield from read_channels(self._reader, *sinks, expected.is_json)
        else:
            if not expected.answering:
                yield from self._read_thinking(expected.thinking)
            yield from self._read_answer()
        if self._drafts and not self._calls and not self._texts["content"]:  # the model meant them
            with contextlib.suppress(MalformedError):
                self._called(self._drafts)
        if self._texts["content"] or not self._trims:
            self._emit("content", "" if self._calls else self._spaces["content"])

    def _read_thinking(self, thinking: Thinking) -> Wait[None]:
        reader, form = self._reader, self._expected.form
        yield from reader.space()
        if not (yield from reader.takes(thinking.opener)) and not thinking.opened:
            reader.at = 0
            return
        self._trims = True
        if self._expected.is_begun:
            reader.at = 0
        openers = form.openers if form and not form.bare else ()
        marks = [thinking.closer, *openers]
        while (mark := (yield from reader.pour(self._reason, marks))) in openers:
            if form and mark and (yield from self._read_early_calls(form, mark, thinking.closer)):
                break
        if thinking.answer_tags:
            yield from reader.space()
            if (yield from reader.takes(thinking.answer_tags[0])):
                self._answer_ends = thinking.answer_tags[1:]

    def _read_early_calls(self, form: Form, opener: str, closer: str) -> Wait[bool]:
        """Read on after an opener in the reasoning. True if calls followed and ended it."""
        reader, start, calls = self._reader, self._reader.at, []
        try:
            if self._expected.is_enforced and not (yield from reader.sees(form.lead)):
                raise MalformedError  # which the grammar has left free
            yield from reader.space()
            closed = yield from reader.takes(closer)
            while True:
                calls += yield from form.read(reader, self._expected.policy.callable)
                end = reader.at
                yield from reader.space()
                if closed or not (yield from reader.takes(opener)):
                    break
            if closed or (yield from reader.takes(closer)) or not (yield from reader.has_more()):
                self._called(calls)
                self._early = calls
                return True
            self._drafts, reader.at = calls, end
        except MalformedError:
            reader.at = start
        self._reason(opener + reader.text[start : reader.at])
        return False

    def _read_answer(self) -> Wait[None]:
        reader, expected, form = self._reader, self._expected, self._expected.form
        if form:
            self._say((yield from reader.space()))
            is_begun = expected.answering and expected.is_begun
            may_be_bare = form.bare and (expected.is_enforced or not is_begun)
            if may_be_bare and (yield from reader.sees("{")):
                yield from self._read_calls(form, "")
        openers = form.openers if form else ()
        if expected.is_json:
            for one in openers:
                if (yield from reader.sees(one)):
                    break
            else:
                openers = ()
        while mark := (yield from reader.pour(self._say, [*openers, *self._answer_ends])):
            if form and mark in openers:
                yield from self._read_calls(form, mark)

    def _read_calls(self, form: Form, opener: str) -> Wait[None]:
        reader = self._reader
        start = reader.at - len(opener)
        try:
            calls = yield from form.read(reader, self._expected.policy.callable)
            written = reader.text[start : reader.at]
            if not opener and '"parameters"' not in written and '"arguments"' not in written:
                raise MalformedError  # an answer in JSON, which happens to have a name
            self._called([call for call in calls if call not in self._early])
        except MalformedError:
            self._say(reader.text[start : reader.at])

    def _called(self, calls: list[Call]) -> None:
        policy = self._expected.policy
        too_many = not policy.several and len(self._calls) + len(calls) > 1
        if too_many or any(call.name not in policy.callable for call in calls):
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
        self._add("reasoning_content", text, trims=not self._expected.is_begun)

    def _say(self, text: str) -> None:
        if self._expected.form or self._answer_ends or (self._trims and not self._texts["content"]):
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
