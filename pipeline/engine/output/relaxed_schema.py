"""Rewrites what Pydantic writes and llguidance lacks, in a schema that is not strict."""

from collections.abc import Callable
from typing import Any

from .closed_schema import Schema, target

_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
_ONE = "items", "additionalProperties"
_LISTS = "prefixItems", "anyOf", "oneOf", "allOf"
_NAMED = "properties", "patternProperties", "$defs", "definitions"


def relaxed(root: Schema, dropped: Callable[[str], None]) -> Schema:
    """The same where it can be enforced. `dropped` is told of each keyword that cannot.

    Its depth must have been checked.
    """

    def of(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        own = dict(schema)
        if own.pop("uniqueItems", False):
            dropped("uniqueItems")
        if isinstance(kind := own.get("format"), str) and kind not in _FORMATS:
            own["format"] = "uuid"
            if not kind.startswith("uuid"):
                del own["format"]
            dropped(f"the format {kind!r:.30}")
        names = own.get("propertyNames")
        if isinstance(names, dict) and not own.keys() & {"properties", "patternProperties"}:
            names = target(names.get("$ref"), root) or names
            listed = [names["const"]] if "const" in names else names.get("enum")
            if isinstance(listed, list):
                values = own.get("additionalProperties", True)
                own["properties"] = {str(name): values for name in listed}
                own["additionalProperties"] = False
            else:
                dropped("propertyNames")
            del own["propertyNames"]
        for key, value in own.items():
            if key in _ONE:
                own[key] = of(value)
            elif key in _LISTS and isinstance(value, list):
                own[key] = list(map(of, value))
            elif key in _NAMED and isinstance(value, dict):
                own[key] = {name: of(one) for name, one in value.items()}
        return own

    result: Schema = of(root)
    return result
