"""The parts of a chat's request: `messages`, `tools`, `tool_choice` and `response_format`.

Messages are put in the one shape that chat templates expect. Each message, call and part becomes a
dict or a string as soon as it is checked. Models of them all would take more memory than the
request has claimed.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    field_validator,
    model_validator,
)

from pipeline.engine.output.grammar import GrammarError, check_schema
from pipeline.engine.output.relaxed_schema import relaxed
from pipeline.model.tokenizer.chat_prompt import THOUGHT_KEYS
from pipeline.server.responses import ApiError, invalid

from .images import MAX_IMAGES, Link, image_parts, read_image
from .validation import FieldError, JsonObject, log_once, shown, unsupported

Message = dict[str, Any]  # as a template takes it
MAX_TOOLS = 128
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
Schema = dict[str, Any]


class _ContentPart(JsonObject):
    """One entry of a message's content. Its value is under the key that its type names."""

    type: Any = None
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None

    @model_validator(mode="after")
    def _require_value(self) -> Self:
        if self.type not in ("text", "refusal", "image_url"):
            problem = "which is not supported; only text and image_url are"
            raise FieldError(f"is of type {shown(self.type)}, {problem}")
        if getattr(self, self.type) is None:
            raise FieldError("is required", key=self.type)
        return self

    @field_validator("image_url")
    @classmethod
    def _read_image(cls, image: Any) -> bytes | Link:
        if not isinstance(url := image.get("url") if isinstance(image, dict) else image, str):
            raise FieldError("must be an object with a url")
        return read_image(url)


_PartValue = Annotated[_ContentPart, AfterValidator(lambda part: getattr(part, part.type))]
_PARTS: TypeAdapter[list[Any]] = TypeAdapter(Annotated[list[_PartValue], Field(fail_fast=True)])


def _read_content(content: Any) -> str | list[dict[str, Any]]:
    """Text, unless it has images."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise FieldError("must be a string or an array of parts")
    values = _PARTS.validate_python(content)
    if all(isinstance(value, str) for value in values):
        return "\n".join(values)
    kinds = ("text" if isinstance(value, str) else "image" for value in values)
    return [{"type": kind, kind: value} for kind, value in zip(kinds, values, strict=True)]


_Content = Annotated[Any, PlainValidator(_read_content)]


class _Function(JsonObject):
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, arguments: Any) -> Any:
        """OpenAI's clients send JSON text, and some others the object itself."""
        if not arguments:
            return {}
        try:
            return json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise FieldError(f"is not JSON: {error}") from None


class _ToolCall(JsonObject):
    function: _Function
    id: str


def _read_call(entry: Any) -> dict[str, Any]:
    call = _ToolCall.model_validate(entry)
    return {"id": call.id, "type": "function", "function": dict(call.function)}


_Calls = list[Annotated[dict[str, Any], PlainValidator(_read_call)]]


class _Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    audio: Annotated[Any, unsupported(code="invalid_value")] = None
    content: _Content
    images: Any = None
    name: str = ""

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if self.images:  # as Ollama has them. Left out, the model would answer without seeing
            problem = "is not supported; put parts of type image_url in the content"
            raise FieldError(problem, "invalid_image", "images")
        if isinstance(self.content, list) and self.role not in ("user", "tool"):
            problem = "has an image, which only a user's message or a tool's result may"
            raise FieldError(problem, "invalid_image", "content")
        return self

    def for_template(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class _AssistantMessage(_Message):
    content: _Content = ""
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    refusal: str = ""
    tool_calls: _Calls = Field(default_factory=list, fail_fast=True)

    def for_template(self) -> Message:
        message = super().for_template() | {"content": self.content or self.refusal}
        message |= {key: thought for key in THOUGHT_KEYS if (thought := getattr(self, key))}
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class _ToolMessage(_Message):
    content: _Content = ""
    tool_call_id: str

    def for_template(self) -> Message:
        return super().for_template() | {"tool_call_id": self.tool_call_id}


def _read_message(entry: Any) -> Message:
    match entry:
        case {"role": "assistant"}:
            return _AssistantMessage.model_validate(entry).for_template()
        case {"role": "tool"}:
            return _ToolMessage.model_validate(entry).for_template()
    return _Message.model_validate(entry).for_template()


def _without_older_functions(messages: Any) -> Any:
    """A `function_call` becomes a tool call, and a message of the role `function` its result."""
    id = ""
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        match message:
            case {"role": "assistant", "function_call": dict(function)}:
                message["tool_calls"] = [{"id": (id := f"call_{index}"), "function": function}]
            case {"role": "function"}:
                message |= {"role": "tool", "tool_call_id": id}
    return messages


def _name_results(messages: list[Message]) -> list[Message]:
    """Give each tool's result the name of the function that was called."""
    names: dict[str, str] = {}  # by the call's id
    for index, message in enumerate(messages):
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            if (call_id := message["tool_call_id"]) not in names:
                problem = f"is {call_id!r:.80}, a call that no earlier message made"
                raise invalid(f"messages[{index}].tool_call_id", problem)
            message["name"] = names[call_id]
    return messages


def _join_system_messages(messages: list[Message]) -> list[Message]:
    """Make one of those that open the chat, since many templates take only one."""
    count = next((i for i, one in enumerate(messages) if one["role"] != "system"), len(messages))
    if count > 1:
        messages[0]["content"] = "\n\n".join(message["content"] for message in messages[:count])
        del messages[1:count]
    return messages


def _limit_images(messages: list[Message]) -> list[Message]:
    if sum(1 for _ in image_parts(messages)) > MAX_IMAGES:
        raise FieldError(f"may have at most {MAX_IMAGES} images", "invalid_image")
    return messages


Messages = Annotated[
    list[Annotated[Message, PlainValidator(_read_message)]],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_without_older_functions),
    AfterValidator(_limit_images),
    AfterValidator(_name_results),
    AfterValidator(_join_system_messages),
]


class Call(NamedTuple):
    """A call of a tool, as the model wrote it."""

    name: str
    arguments: dict[str, Any]


def _enforced(schema: Schema, strict: bool) -> Schema:
    """What a grammar is to hold of a schema."""
    if strict:
        return schema
    check_schema(schema)
    return relaxed(schema, lambda what: log_once(f"{what} in schemas is not enforced"))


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
        if not _NAME.fullmatch(name):
            raise FieldError("must be 1 to 128 letters, digits or any of _ - . :")
        return name

    @field_validator("parameters")
    @classmethod
    def _check_parameters(cls, schema: Schema) -> Schema:
        if schema.get("type", "object") != "object":
            raise FieldError("must be a schema of type object")
        _ObjectSchema.model_validate(schema)
        return schema or {"type": "object", "properties": {}}

    @property
    def enforced(self) -> Schema:
        return _enforced(self.parameters, self.strict)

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


class ToolPolicy(NamedTuple):
    """Which tools a reply may call, and whether it must call one or may call several."""

    tools: Tools  # those that the prompt lists
    callable: Tools
    must_call: bool
    several: bool


class _JsonSchema(JsonObject):
    value: Schema | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(JsonObject):
    """A request's `response_format`. llama.cpp's clients send a `schema` with json_object."""

    type: Literal["text", "json_object", "json_schema"]
    object_schema: Schema = Field(default_factory=lambda: {"type": "object"}, alias="schema")
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and not (
            self.json_schema and self.json_schema.value is not None
        ):
            key = "json_schema.schema" if self.json_schema else "json_schema"
            raise FieldError("is required", key=key)
        return self

    @property
    def content_schema(self) -> Schema | None:
        """The schema that the reply's content has to fit, if there is one."""
        if self.type == "text":
            return None
        given = self.json_schema if self.type == "json_schema" else None
        try:
            return (
                _enforced(given.value or {}, given.strict)
                if given
                else _enforced(self.object_schema, False)
            )
        except GrammarError as error:
            raise ApiError(
                400, f"response_format: {error}", "invalid_value", "response_format"
            ) from None
