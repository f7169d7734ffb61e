"""How one model's template wants tools, found by rendering a chat that uses some."""

import hashlib
import itertools
import json
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from pipeline.errors import InputError
from pipeline.model.tokenizer import Tokenizer
from pipeline.model.tokenizer.harmony import has_channels
from pipeline.server.protocol.chat import Call, Message, Tool, Tools

from . import forms, other_forms
from .forms import Form
from .xml_form import QWEN_XML

_FORMS = (
    forms.HERMES,
    QWEN_XML,
    forms.LLAMA,
    forms.MISTRAL_LIST,
    forms.MISTRAL_WITH_ID,
    forms.MISTRAL,
    forms.GRANITE,
    forms.HARMONY,
    *other_forms.FORMS,
)
_PROBE = Tool(
    name="probe_NAME",
    description="A probe.",
    parameters={"type": "object", "properties": {"KEY": {"type": "string", "description": "Any."}}},
)
_IN_CALLER = "tool_responses"  # no role: the key of the results in the message that has the calls
_QUESTION, _RESULT = "probe_QUESTION", "probe_RESULT"


@dataclass(frozen=True)
class Dialect:
    """The form of a model's calls, and how its template wants earlier calls and results."""

    form: Form
    writes_calls: bool = True  # or they have to be in an assistant's content
    takes_objects: bool = True  # as arguments, rather than JSON text
    takes_several: bool = True  # calls in one message
    result_role: str = "tool"  # or "user", for a template that knows nothing of results
    lists_tools: bool = True  # or a system message has to

    @property
    def is_generic(self) -> bool:
        """The model may never have seen such a call, so a grammar has to hold it."""
        return self.result_role == "user"

    def with_tools(self, messages: list[Message], tools: Tools) -> list[Message]:
        """The chat, with the tools and the way to call them in its first system message."""
        listed = "\n".join(
            json.dumps(t.for_template()["function"], ensure_ascii=False) for t in tools.values()
        )
        example = self.form.write([Call("NAME", {"PARAMETER": "VALUE"})])
        text = (
            f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}\n"
            "You will then be given its result. If you need no tool, just answer."
        )
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": text}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]

    def adapt(self, messages: list[Message]) -> list[Message]:
        messages = _in_order_of_calls(messages)
        if self.form is other_forms.GEMMA:
            messages = _text_before_calls(messages)
        if not self.takes_several:
            messages = _one_call_each(messages)
        if self.form.numbered_ids:
            messages = _with_numbered_ids(messages)
        adapted: list[Message] = []
        for before, message in pairwise([{"role": ""}, *messages]):
            one = self._adapted(message)
            if self.is_generic and before["role"] == "tool" and one["role"] == "user":
                one = one | {"content": f"{adapted.pop()['content']}\n{one['content']}"}
            adapted.append(one)
        return _results_in_callers(adapted) if self.result_role == _IN_CALLER else adapted

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "tool" and self.is_generic:
            return {
                "role": "user",
                "content": f"<tool_response>\n{message['content']}\n</tool_response>",
            }
        if message["role"] == "tool":
            call_id = self._id(message["tool_call_id"])
            return message | {"role": self.result_role, "tool_call_id": call_id}
        if "tool_calls" not in message:
            return message
        message = dict(message)
        calls = message.pop("tool_calls")
        if not self.writes_calls:
            written = self.form.write([Call(**call["function"]) for call in calls])
            return message | {"content": "\n".join(filter(None, [message["content"], written]))}
        return message | {"tool_calls": [self._call(call) for call in calls]}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if not self.takes_objects:
            text = json.dumps(function["arguments"], ensure_ascii=False)
            function = function | {"arguments": text}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        if not self.form.short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Many templates write no ids, so that only its place says which call a result answers."""
    result: list[Message] = []
    places: dict[str, int] = {}
    for is_result, run in itertools.groupby(messages, lambda one: one["role"] == "tool"):
        if is_result:
            result += sorted(run, key=lambda one: places.get(one["tool_call_id"], len(places)))
        else:
            result += (others := list(run))
            calls = [call for one in others for call in one.get("tool_calls", ())]
            places = {call["id"]: place for place, call in enumerate(calls)}
    return result


def _text_before_calls(messages: list[Message]) -> list[Message]:
    """Gemma's templates write a message's text after its calls' results, and end the turn there."""
    result: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            result.append({"role": "assistant", "content": message["content"]})
        result.append(message | {"content": ""} if message.get("tool_calls") else message)
    return result


def _results_in_callers(messages: list[Message]) -> list[Message]:
    """Gemma 4's first templates take results as a part of the message that has the calls."""
    result: list[Message] = []
    for message in messages:
        last = result[-1] if result else {}
        if message["role"] == _IN_CALLER and last.get("tool_calls"):
            response = {"name": message["name"], "response": message["content"]}
            result[-1] = last | {_IN_CALLER: [*last.get(_IN_CALLER, ()), response]}
        elif message["role"] == _IN_CALLER:
            result.append(message | {"role": "tool"})
        else:
            result.append(message)
    return result


def _with_numbered_ids(messages: list[Message]) -> list[Message]:
    ids: dict[str, str] = {}
    result, numbers = [], itertools.count()
    for message in messages:
        own: Message = {}
        for call in message.get("tool_calls", ()):
            ids[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
            own.setdefault("tool_calls", []).append(call | {"id": ids[call["id"]]})
        if message["role"] == "tool":
            own["tool_call_id"] = ids.get(message["tool_call_id"], message["tool_call_id"])
        result.append(message | own)
    return result


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Each call as a turn of its own, followed by its result."""
    result: list[Message] = []
    later: dict[str, Message] = {}  # turns that wait for their results, by the call's id
    for message in messages:
        if message["role"] != "tool":
            result += later.values()
            later = {}
        elif turn := later.pop(message["tool_call_id"], None):
            result.append(turn)
        if len(calls := message.get("tool_calls", ())) > 1:
            blank = {"role": "assistant", "content": ""}
            for index, call in enumerate(calls):
                later[call["id"]] = (blank if index else message) | {"tool_calls": [call]}
        else:
            result.append(message)
    return [*result, *later.values()]


def find_dialect(tokenizer: Tokenizer) -> Dialect:
    """The template's own way if that is known, and else one that needs only plain messages."""
    prompt = _rendered(tokenizer, [{"role": "user", "content": _QUESTION}])
    lists_tools = _PROBE.name in prompt
    dialect = _from_calls(tokenizer) or (lists_tools and _from_instructions(tokenizer, prompt))
    if dialect and (lists_tools or dialect.form.can_write):
        is_early = dialect.form is other_forms.GEMMA and "<|turn>tool" in _turns(
            tokenizer, dialect, 1
        )
        for role in (_IN_CALLER,) if is_early else ("tool", "tool_response"):
            if _RESULT in _turns(tokenizer, dialect := replace(dialect, result_role=role), 1):
                several = _turns(tokenizer, dialect, 2).count("VALUE") == 2
                return replace(dialect, takes_several=several, lists_tools=lists_tools)
    return Dialect(forms.HERMES, writes_calls=False, result_role="user", lists_tools=False)


def _from_calls(tokenizer: Tokenizer) -> Dialect | None:
    for takes_objects, ids in itertools.product((True, False), (forms.HERMES, other_forms.KIMI)):
        written = _turns(tokenizer, Dialect(ids, takes_objects=takes_objects), 1)
        text = "".join(written.split()).replace(_PROBE.name, "NAME")
        for form in _FORMS:
            if form.is_in(text) and (form is forms.HARMONY) == has_channels(tokenizer):
                is_unspaced = f"{_PROBE.name}<arg_key>" in written
                return Dialect(
                    other_forms.GLM_UNSPACED if is_unspaced else form, takes_objects=takes_objects
                )
    return None


def _from_instructions(tokenizer: Tokenizer, prompt: str) -> Dialect | None:
    """For a template that tells the model how to call, but passes over `tool_calls`."""
    if "VALUE" in _turns(tokenizer, Dialect(forms.HERMES), 1):
        return None
    if "<|tool_call|>" in prompt + tokenizer.template_source and "<|start_of_role|>" in prompt:
        return Dialect(forms.GRANITE, writes_calls=False)
    if other_forms.PYTHON.openers[0] in tokenizer.vocabulary.added.ids:  # LFM2's first templates
        return Dialect(other_forms.PYTHON, writes_calls=False)
    if re.search(r'<tool_call>\s*\{\s*"(name|arguments)"', prompt):
        return Dialect(forms.HERMES, writes_calls=False)
    return None


def _turns(tokenizer: Tokenizer, dialect: Dialect, count: int) -> str:
    """What the template makes of this many calls and their results."""
    ids = [f"probecal{index}" for index in range(count)]
    function = {"name": _PROBE.name, "arguments": {"KEY": "VALUE"}}
    calls = [{"id": one, "type": "function", "function": function} for one in ids]
    result = {"role": "tool", "name": _PROBE.name, "content": _RESULT}
    messages: list[Message] = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(result | {"tool_call_id": one} for one in ids),
    ]
    return _rendered(tokenizer, dialect.adapt(messages)).partition(_QUESTION)[2]


def _rendered(tokenizer: Tokenizer, messages: list[Message]) -> str:
    try:
        return tokenizer.render_chat(messages, variables={"tools": [_PROBE.for_template()]})
    except InputError:
        return ""
