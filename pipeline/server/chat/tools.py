"""What a request asks of its reply: `tools`, `tool_choice` and `response_format`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .checks import ChatError, optional, required

MAX_TOOLS = 128
NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

Schema = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool

    def for_template(self) -> dict[str, Any]:
        """Every key is there, since templates add them to strings without a look."""
        parts = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": parts}


Tools = Mapping[str, Tool]


@dataclass(frozen=True)
class Offer:
    tools: Tools  # those that the prompt lists
    callable: Tools
    must_call: bool
    several: bool


def read_offer(tools: Any, choice: Any, parallel: Any) -> Offer:
    listed = _read_tools(tools)
    several = optional(parallel, True, "parallel_tool_calls")
    if choice == "none":
        return Offer({}, {}, False, False)
    if choice in (None, "auto"):
        return Offer(listed, listed, False, several)
    function = choice.get("function") if isinstance(choice, dict) else None
    if choice != "required" and not isinstance(function, dict):
        raise ChatError(
            'tool_choice must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}',
            "tool_choice",
        )
    if not listed:
        raise ChatError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if function is None:
        return Offer(listed, listed, True, several)
    name = required(function.get("name"), str, "tool_choice.function.name")
    if name not in listed:
        raise ChatError(f"tool_choice names {name!r:.80}, which is not in tools", "tool_choice")
    return Offer(listed, {name: listed[name]}, True, False)


def _read_tools(value: Any) -> Tools:
    entries: list[Any] = optional(value, [], "tools")
    if len(entries) > MAX_TOOLS:
        raise ChatError(f"there are {len(entries)} tools; {MAX_TOOLS} is the most", "tools")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        at = f"tools[{index}]"
        if (kind := required(entry, dict, at).get("type", "function")) != "function":
            raise ChatError(f"tools of type {kind!r:.40} are not supported", f"{at}.type")
        at += ".function"
        function = required(entry.get("function"), dict, at)
        name = required(function.get("name"), str, f"{at}.name")
        if not NAME.fullmatch(name):
            raise ChatError(
                f"{at}.name must be 1 to 128 letters, digits or any of _ - . :", f"{at}.name"
            )
        if name in tools:
            raise ChatError(f"two tools are named {name}", f"{at}.name")
        tools[name] = Tool(
            name,
            optional(function.get("description"), "", f"{at}.description"),
            _read_parameters(function.get("parameters"), f"{at}.parameters"),
            optional(function.get("strict"), False, f"{at}.strict"),
        )
    return tools


def _read_parameters(value: Any, at: str) -> Schema:
    schema: Schema = optional(value, {}, at) or {"type": "object", "properties": {}}
    if schema.get("type", "object") != "object":
        raise ChatError(f"{at} must be a schema of type object", at)
    required(schema.get("properties", {}), dict, f"{at}.properties")
    for name in required(schema.get("required", []), list, f"{at}.required"):
        required(name, str, f"{at}.required[]")
    return schema


def read_format(value: Any) -> Schema | None:
    """The schema that the reply's content has to fit, if there is one."""
    if value is None:
        return None
    kind = required(value, dict, "response_format").get("type")
    if kind == "text":
        return None
    if kind == "json_object":  # llama.cpp's clients send a schema with it
        return optional(value.get("schema"), {"type": "object"}, "response_format.schema")
    if kind == "json_schema":
        at = "response_format.json_schema"
        return required(required(value.get(kind), dict, at).get("schema"), dict, f"{at}.schema")
    raise ChatError(
        f"response_format of type {kind!r:.40} is not supported; "
        "text, json_object and json_schema are",
        "response_format.type",
    )
