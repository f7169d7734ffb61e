"""Refusing a part of a request by name."""

from typing import Any, TypeVar

from pipeline.errors import InputError

T = TypeVar("T")

_KINDS: dict[type, str] = {str: "a string", dict: "an object", list: "an array", bool: "a boolean"}


class ChatError(InputError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param  # the field at fault, as in "messages[0].content"


def required(value: Any, kind: type[T], param: str) -> T:
    if not isinstance(value, kind):
        raise ChatError(f"{param} must be {_KINDS[kind]}", param)
    return value


def optional(value: Any, default: T, param: str) -> T:
    """Of the default's type. Null is the same as absent."""
    return default if value is None else required(value, type(default), param)
