"""OpenAI's messages, checked and put in the one shape that chat templates expect.

Each message, call and part becomes a dict or a string as soon as it is checked. Models of them
all would take more memory than body.py has claimed.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    field_validator,
    model_validator,
)

from pipeline.model.tokenizer.chat_prompt import THOUGHT_KEYS
from pipeline.server.errors import invalid

from .validation import FieldError, JsonObject, shown, unsupported

Message = dict[str, Any]  # as a template takes it


class _ContentPart(JsonObject):
    """One entry of a message's content. Its text is under the key that its type names."""

    type: Any = None
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _require_text(self) -> Self:
        if self.type not in ("text", "refusal"):
            raise FieldError(f"is of type {shown(self.type)}, which is not supported; only text is")
        if getattr(self, self.type) is None:
            raise FieldError("is required", key=self.type)
        return self


_PartText = Annotated[_ContentPart, AfterValidator(lambda part: getattr(part, part.type))]
_PART_TEXTS: TypeAdapter[list[Any]] = TypeAdapter(Annotated[list[_PartText], Field(fail_fast=True)])


def _joined_text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(_PART_TEXTS.validate_python(content))
    if not isinstance(content, str):
        raise FieldError("must be a string or an array of parts")
    return content


_Content = Annotated[str, BeforeValidator(_joined_text)]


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
    function_call: Annotated[Any, unsupported(code="invalid_value")] = None
    content: _Content
    name: str = ""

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


Messages = Annotated[
    list[Annotated[Message, PlainValidator(_read_message)]],
    Field(min_length=1, fail_fast=True),
    AfterValidator(_name_results),
    AfterValidator(_join_system_messages),
]
