"""The base models of request bodies, and pydantic's errors turned into OpenAI's.

Every list is validated with `fail_fast`, since each error that pydantic collects takes memory.
"""

import difflib
import json
import logging
from collections.abc import Callable
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from pipeline.server.responses import ApiError, invalid

log = logging.getLogger(__name__)
_MOST_LOGGED = 200
_logged: set[str] = set()
_TYPE_NAMES = {  # by the type of pydantic's error
    "bool_type": "true or false",
    "string_type": "a string",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}


def log_once(message: str, hint: str = "") -> None:
    """Of a part of requests that is passed over. Clients cannot fill the log or the memory so."""
    if message not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(message)
        log.warning("%s%s", message, hint)


class FieldError(ValueError):
    """Raised by a validator. `problem` continues a sentence that begins with the field's name.

    `key` names a member of the value that is being validated, if that member is at fault.
    """

    def __init__(self, problem: str, code: str = "invalid_value", key: str | None = None) -> None:
        super().__init__(problem)
        self.code, self.key = code, key


class JsonObject(BaseModel, strict=True):
    """An object in a request. No value is coerced, null means absent, and unknown keys pass."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class Body(JsonObject):
    """An object in a request whose unknown keys are logged."""

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        """Validate a whole request's body, or raise ApiError about its first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as errors:
            raise cls._explain(errors.errors()[0], body) from None

    @model_validator(mode="wrap")
    @classmethod
    def _log_unknown_keys(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        model, known = validate(values), cls.model_fields
        unknown = (key for key, value in values.items() if key not in known and value is not None)
        for key in islice(unknown, _MOST_LOGGED):
            if (
                said := f"the field {shown(key)} of requests is unknown, and is ignored"
            ) not in _logged:
                close = difflib.get_close_matches(key[:80], known, 1, 0.8)
                log_once(said, f"; try {close[0]}" if close else "")
        return model

    @classmethod
    def _explain(cls, error: Any, body: dict[str, Any]) -> ApiError:
        """A field with a description is refused as a whole: it "must be" that description."""
        path, context = list(error["loc"]), error.get("ctx", {})
        if isinstance(cause := context.get("error"), FieldError):
            name = _dotted(path if cause.key is None else [*path, cause.key])
            return ApiError(400, f"{name} {cause}", cause.code, name)
        name = _dotted(path)
        if error["type"] == "missing":
            code = "missing_required_parameter" if len(path) == 1 else "invalid_value"
            return ApiError(400, f"{name} is required", code, name)
        if description := cls.model_fields[path[0]].description:
            return invalid(path[0], f"must be {description}, not {shown(body[path[0]])}")
        if error["type"] == "too_long":
            return invalid(name, f"may have at most {context['max_length']} entries")
        if error["type"] == "too_short":
            return invalid(name, "must not be empty")
        if wanted := context.get("expected") or _TYPE_NAMES.get(error["type"]):
            return invalid(name, f"must be {wanted}, not {shown(error['input'])}")
        return invalid(name, f"is not valid: {error['msg']}")


def _dotted(path: list[str | int]) -> str:
    """A field's name as clients write it, such as messages[0].content."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _whole_float_as_int(value: Any) -> Any:
    """JSON has one type of number, so 2.0 is a whole number too."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_whole_float_as_int)]


def integer(low: int, high: int, default: int | None = None) -> Any:
    return Field(default, ge=low, le=high, description=f"a whole number from {low} to {high}")


def number(low: float, high: float) -> Any:
    return Field(None, ge=low, le=high, description=f"a number from {low:g} to {high:g}")


def unsupported(*harmless: object, code: str = "unsupported_parameter") -> AfterValidator:
    """Refuses a field, unless it has one of the values that ask for nothing."""

    def check(value: Any) -> None:
        if value not in harmless:
            raise FieldError(
                f"= {shown(value)} is not supported" if harmless else "is not supported", code
            )

    return AfterValidator(check)
