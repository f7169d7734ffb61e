"""How a reply's entries of `choices` go on the wire. As it stands here, that is OpenAI's way.

Each other protocol in apis/ turns its body into a ChatRequest or a TextRequest, and has a subclass.
"""

from collections.abc import Iterable
from typing import Any

from pipeline.engine.output.tasks import Completion

from .choices import Choice, Entry
from .protocol import CompletionRequest
from .responses import DONE, ApiError, event

Json = dict[str, Any]


class Translation:
    """Writes one reply. `header` has its `id`, `created` and `model`, and `totals` its `usage`."""

    id_prefix = ""  # in place of the choices' own
    media_type = "text/event-stream; charset=utf-8"
    keep_alive = b"\n"  # and no comment, which a client that parses every line would choke on

    def __init__(self, request: CompletionRequest) -> None:
        self.request = request
        self.header: Json = {}

    def begin(self, choice: Choice) -> bytes:
        """What a stream starts with, before any token."""
        return b""

    def chunks(self, entries: Iterable[Entry], **more: object) -> bytes:
        if self.request.include_usage:
            more["usage"] = None
        return b"".join(event({**self.header, "choices": [entry], **more}) for entry in entries)

    def end(self, results: list[Completion], totals: Json) -> bytes:
        if not self.request.include_usage:
            return DONE
        return event(self.header | {"choices": []} | totals) + DONE

    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that has begun."""
        return event(error.body())

    def whole(self, entries: list[Entry], results: list[Completion], totals: Json) -> Json:
        return self.header | {"choices": entries} | totals


class OlderFunctions(Translation):
    """For a request with `functions`, whose reply has one `function_call`."""

    def chunks(self, entries: Iterable[Entry], **more: object) -> bytes:
        return super().chunks(map(_with_function_call, entries), **more)

    def whole(self, entries: list[Entry], results: list[Completion], totals: Json) -> Json:
        return super().whole(list(map(_with_function_call, entries)), results, totals)


def _with_function_call(entry: Entry) -> Entry:
    part = entry.get("delta") or entry.get("message") or {}
    if calls := part.pop("tool_calls", None):
        part["function_call"] = calls[0]["function"]
    if entry["finish_reason"] == "tool_calls":
        entry["finish_reason"] = "function_call"
    return entry


class Parts(Translation):
    """For a protocol whose reply is one choice, as a series of thoughts, texts and calls.

    A whole reply is the same series, with its events thrown away.
    """

    reason = "stop"  # OpenAI's finish_reason
    _call: Json

    def add_text(self, text: str, is_thought: bool) -> bytes:
        raise NotImplementedError

    def add_call(self, id: str, name: str, arguments: str) -> bytes:
        raise NotImplementedError

    def body(self, done: Completion) -> Json:
        """The whole reply, once `end` has been called."""
        raise NotImplementedError

    def chunks(self, entries: Iterable[Entry], **more: object) -> bytes:
        events = []
        for entry in entries:
            self.reason = entry["finish_reason"] or self.reason
            part = entry.get("delta") or entry.get("message") or {"content": entry.get("text")}
            for key in "reasoning_content", "content":
                if text := part.get(key):
                    events.append(self.add_text(text, key != "content"))
            for call in part.get("tool_calls", ()):  # a stream names it, and then has it all
                self._call = call if "id" in call else self._call
                if arguments := call["function"]["arguments"]:
                    name = self._call["function"]["name"]
                    events.append(self.add_call(self._call["id"], name, arguments))
        return b"".join(events)

    def whole(self, entries: list[Entry], results: list[Completion], totals: Json) -> Json:
        self.chunks(entries)
        self.end(results, totals)
        return self.body(results[0])
