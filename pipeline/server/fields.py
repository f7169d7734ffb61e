"""Takes the fields of a JSON object one by one, so that whatever is left can be refused by name."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from .errors import ApiError

Value = TypeVar("Value")

_KINDS = {bool: "true or false", str: "a string", dict: "an object", list: "an array"}


def invalid(name: str, problem: str) -> ApiError:
    return ApiError(400, f"{name} {problem}", "invalid_value", name)


def unsupported(name: str, what: str | None = None) -> ApiError:
    return ApiError(400, f"{what or name} is not supported", "unsupported_parameter", name)


class Fields:
    """A field that is null counts as absent, and both give None."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._known: list[str] = []

    def take(self, name: str) -> Any:
        self._known.append(name)
        return self._left.pop(name, None)

    def required(self, name: str) -> Any:
        if (value := self.take(name)) is None:
            raise ApiError(400, f"{name} is required", "missing_required_parameter", name)
        return value

    def typed(self, name: str, kind: type[Value]) -> Value | None:
        value = self.take(name)
        if value is None or isinstance(value, kind):
            return value
        raise self._wrong(name, _KINDS[kind], value)

    def integer(self, name: str, low: int, high: int) -> int | None:
        value = self.take(name)
        if value is None:
            return None
        if type(value) in (int, float) and low <= value <= high and value == int(value):
            return int(value)
        raise self._wrong(name, f"a whole number from {low} to {high}", value)

    def number(self, name: str, low: float, high: float) -> float | None:
        value = self.take(name)
        if value is None:
            return None
        if type(value) in (int, float) and low <= value <= high:
            return float(value)
        raise self._wrong(name, f"a number from {low:g} to {high:g}", value)

    def only(self, name: str, *harmless: object) -> None:
        """A field that is not supported, except with a value that asks for nothing."""
        value = self.take(name)
        if value is not None and value not in harmless:
            name = self._prefix + name
            raise unsupported(name, f"{name} = {_shown(value)}" if harmless else None)

    def refuse_the_rest(self) -> None:
        for unknown in self._left:
            name = self._prefix + unknown[:80]
            close = difflib.get_close_matches(unknown[:80], self._known, 1, 0.8)
            hint = f"; try {close[0]}" if close else ""
            raise ApiError(
                400, f"the field {name} is not supported{hint}", "unknown_parameter", name
            )

    def _wrong(self, name: str, wanted: str, value: object) -> ApiError:
        return invalid(self._prefix + name, f"must be {wanted}, not {_shown(value)}")


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
