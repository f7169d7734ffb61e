"""OpenAI's messages, checked and put in the one shape that chat templates expect."""

import json
from typing import Any

from pipeline.model.tokenizer.chat_prompt import THOUGHT_KEYS

from .checks import ChatError, optional, required

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(value: Any) -> list[Message]:
    if not required(value, list, "messages"):
        raise ChatError("messages must not be empty", "messages")
    messages: list[Message] = []
    names: dict[str, str] = {}  # of the calls so far, by id
    for index, entry in enumerate(value):
        at = f"messages[{index}]"
        message = _read_message(required(entry, dict, at), at, names)
        if message["role"] == "system" and len(messages) == 1 and messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + message["content"]  # many templates take only one
        else:
            messages.append(message)
    return messages


def _read_message(entry: dict[str, Any], at: str, names: dict[str, str]) -> Message:
    role, content = entry.get("role"), entry.get("content")
    if role not in _ROLES:
        raise ChatError(f"{at}.role must be one of {', '.join(_ROLES)}", f"{at}.role")
    for key in ("audio", "function_call"):
        if entry.get(key) is not None:
            raise ChatError(f"{at}.{key} is not supported", f"{at}.{key}")
    if content is None and role in ("assistant", "tool"):
        content = ""
    message = {
        "role": "system" if role == "developer" else role,
        "content": _read_content(content, f"{at}.content"),
    }
    if name := optional(entry.get("name"), "", f"{at}.name"):
        message["name"] = name
    if role == "assistant":
        for key in THOUGHT_KEYS:
            if thought := optional(entry.get(key), "", f"{at}.{key}"):
                message[key] = thought
        message["content"] = message["content"] or optional(
            entry.get("refusal"), "", f"{at}.refusal"
        )
        calls: list[Any] = optional(entry.get("tool_calls"), [], f"{at}.tool_calls")
        if calls:
            read = [_read_call(call, f"{at}.tool_calls[{n}]") for n, call in enumerate(calls)]
            names |= {call["id"]: call["function"]["name"] for call in read}
            return message | {"tool_calls": read}
    if role == "tool":
        call_id = required(entry.get("tool_call_id"), str, f"{at}.tool_call_id")
        if call_id not in names:
            raise ChatError(
                f"{at} answers the call {call_id!r:.80}, which no earlier message made",
                f"{at}.tool_call_id",
            )
        message |= {"tool_call_id": call_id, "name": names[call_id]}
    return message


def _read_content(content: Any, at: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ChatError(f"{at} must be a string or an array of parts", at)
    texts = []
    for index, part in enumerate(content):
        kind = required(part, dict, f"{at}[{index}]").get("type")
        if kind not in ("text", "refusal"):
            raise ChatError(
                f"content of type {kind!r:.40} is not supported; only text is", f"{at}[{index}]"
            )
        texts.append(required(part.get(kind), str, f"{at}[{index}].{kind}"))
    return "\n".join(texts)


def _read_call(call: Any, at: str) -> dict[str, Any]:
    function = required(required(call, dict, at).get("function"), dict, f"{at}.function")
    name = required(function.get("name"), str, f"{at}.function.name")
    arguments, param = function.get("arguments") or {}, f"{at}.function.arguments"
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)
        except (ValueError, RecursionError) as error:
            raise ChatError(f"{param} is not JSON: {error}", param) from None
    if not isinstance(arguments, dict):
        raise ChatError(f"{param} must hold a JSON object", param)
    return {
        "id": required(call.get("id"), str, f"{at}.id"),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
