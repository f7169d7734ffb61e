"""What the translations of request bodies share."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pipeline.server.protocol import ChatRequest, TextRequest
from pipeline.server.protocol.images import read_image
from pipeline.server.protocol.validation import FieldError, log_once, shown
from pipeline.server.responses import ApiError, invalid
from pipeline.server.translation import Json

Value = TypeVar("Value")
Parsed = TypeVar("Parsed", ChatRequest, TextRequest)
_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}


def take(
    body: Json, key: str, kind: type[Value], default: Value | None = None, at: str = ""
) -> Value:
    """Remove a field and check its type. Without a default it is required. `at` names `body`."""
    name, value = f"{at}.{key}" if at else key, body.pop(key, None)
    if value is None and default is None:
        raise ApiError(400, f"{name} is required", "missing_required_parameter", name)
    if value is None and default is not None:
        return default
    if not isinstance(value, kind):
        raise invalid(name, f"must be {_NAMES[kind]}, not {shown(value)}")
    return value


def objects(items: Any, name: str) -> Iterator[tuple[str, Json]]:
    """Each object of an array, with its name."""
    if not isinstance(items, list):
        raise invalid(name, f"must be an array, not {shown(items)}")
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise invalid(f"{name}[{index}]", f"must be an object, not {shown(item)}")
        yield f"{name}[{index}]", item


def text_of(content: Any, name: str, kinds: tuple[str, ...] = ("text",)) -> str:
    """A string, or the texts of an array of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part_text(part, at, kinds) for at, part in objects(content, name))


def joined(parts: list[Json | str]) -> str | list[Json]:
    """A content of texts and of what `image_part` gives."""
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def image_part(url: str, name: str) -> Json:
    """It is checked here too, so that an error has the client's own name for the field."""
    try:
        read_image(url)
    except FieldError as error:
        raise ApiError(400, f"{name} {error}", error.code, name) from None
    return {"type": "image_url", "image_url": url}


def base64_part(data: str, name: str) -> Json:
    return image_part(data if data.startswith("data:") else f"data:;base64,{data}", name)


def part_text(part: Json, at: str, kinds: tuple[str, ...] = ("text",)) -> str:
    if (kind := part.get("type")) not in kinds:
        raise invalid(at, f"is of type {shown(kind)}, which is not supported")
    return take(part, "refusal" if kind == "refusal" else "text", str, at=at)


def refuse(body: Json, *keys: str) -> None:
    for key in keys:
        if body.pop(key, None):
            raise ApiError(400, f"{key} is not supported", "unsupported_parameter", key)


def leave_out(kind: Any) -> None:
    log_once(f"tools of type {shown(kind)} cannot be run here, and are left out of prompts")


def call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def with_schema(schema: Any, strict: Any = None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


def parse(kind: type[Parsed], body: Json, names: Mapping[str, str]) -> Parsed:
    """A translated body, of one choice. `names` are the client's own for fields of ours."""
    refuse(body, "logprobs", "top_logprobs")
    if body.get("n") not in (None, 1):
        raise invalid("n", "must be 1, since this API has one reply")
    try:
        return kind.parse(body)
    except ApiError as error:
        if not (name := names.get(error.param or "")):
            raise
        message = name + error.message.removeprefix(error.param or "")
        raise ApiError(error.status, message, error.code, name) from None
