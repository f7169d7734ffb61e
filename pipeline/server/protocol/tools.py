"""What a request asks of its reply: `tools`, `tool_choice` and `response_format`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, PlainValidator, field_validator, model_validator

from pipeline.server.errors import invalid

from .validation import FieldError, JsonObject

MAX_TOOLS = 128
NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

Schema = dict[str, Any]


class Call(NamedTuple):
    """A call of a tool, as the model wrote it."""

    name: str
    arguments: dict[str, Any]


class _ObjectSchema(BaseModel, strict=True):
    """The keys of a tool's schema that the server reads itself."""

    properties: Schema = Field(default_factory=dict)
    required: list[str] = Field(default_factory=list, fail_fast=True)


class Tool(JsonObject):
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Schema = Field(default_factory=dict, validate_default=True)
    strict: bool = False

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not NAME.fullmatch(name):
            raise FieldError("must be 1 to 128 letters, digits or any of _ - . :")
        return name

    @field_validator("parameters")
    @classmethod
    def _check_parameters(cls, schema: Schema) -> Schema:
        if schema.get("type", "object") != "object":
            raise FieldError("must be a schema of type object")
        _ObjectSchema.model_validate(schema)
        return schema or {"type": "object", "properties": {}}

    def for_template(self) -> dict[str, Any]:
        """No key is left out, since templates use them without checking that they are there."""
        parts = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": parts}


Tools = Mapping[str, Tool]


class ToolEntry(JsonObject):
    """An entry of a request's `tools`."""

    type: Literal["function"] = "function"
    function: Tool


class _FunctionName(JsonObject):
    name: str


class _NamedChoice(JsonObject):
    function: _FunctionName


def _read_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"function": dict()}:
            return _NamedChoice.model_validate(choice)
    raise FieldError(
        'must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    )


ToolChoice = Annotated[str | _NamedChoice, PlainValidator(_read_choice)]


@dataclass(frozen=True)
class ToolPolicy:
    """Which tools a reply may call, and whether it must call one or may call several."""

    tools: Tools  # those that the prompt lists
    callable: Tools
    must_call: bool
    several: bool

    @classmethod
    def of(cls, entries: list[ToolEntry], choice: ToolChoice, several: bool) -> Self:
        tools: dict[str, Tool] = {}
        for index, entry in enumerate(entries):
            if (name := entry.function.name) in tools:
                raise invalid(f"tools[{index}].function.name", f"gives two tools the name {name}")
            tools[name] = entry.function
        if choice == "none":
            return cls({}, {}, must_call=False, several=False)
        if choice != "auto" and not tools:
            raise invalid("tool_choice", "asks for a call, but there are no tools")
        if isinstance(choice, str):
            return cls(tools, tools, must_call=choice == "required", several=several)
        if (name := choice.function.name) not in tools:
            raise invalid("tool_choice", f"names {name!r:.80}, which is not in tools")
        return cls(tools, {name: tools[name]}, must_call=True, several=False)


class _JsonSchema(JsonObject):
    value: Schema | None = Field(None, alias="schema")


class ResponseFormat(JsonObject):
    """A request's `response_format`. llama.cpp's clients send a `schema` with json_object."""

    type: Literal["text", "json_object", "json_schema"]
    object_schema: Schema = Field(default_factory=lambda: {"type": "object"}, alias="schema")
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.content_schema is None:
            key = "json_schema.schema" if self.json_schema else "json_schema"
            raise FieldError("is required", key=key)
        return self

    @property
    def content_schema(self) -> Schema | None:
        """The schema that the reply's content has to fit, if there is one."""
        if self.type == "json_schema":
            return self.json_schema.value if self.json_schema else None
        return self.object_schema if self.type == "json_object" else None
