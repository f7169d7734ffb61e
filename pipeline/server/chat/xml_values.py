"""The value of an argument that is written as raw text. Only its schema can tell 12 from "12"."""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any

from pipeline.engine.output.closed_schema import target
from pipeline.server.protocol.tools import Schema

from .reader import MalformedError, parse_json

KINDS: dict[type, tuple[str, ...]] = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}

_ALL = frozenset(kind for names in KINDS.values() for kind in names)
_WORDS = {"true": True, "false": False, "null": None, "none": None}  # in any case
_MOST_PARTS = 256  # of a schema that are looked at, since references may go in a circle
_LONGEST_PYTHON = 1 << 16  # its syntax tree takes hundreds of times the memory


def typed(text: str, root: Schema, key: str) -> Any:
    """The text itself, unless the schema is better served by what the text denotes."""
    schemas = parameters(root).get(key) or [root.get("additionalProperties")]
    schema = {"anyOf": schemas}
    if any(text in choices(part) for part in _parts(schema, root)):
        return text
    allowed = kinds(schema, root)
    try:
        value = _denoted(text.strip())
    except MalformedError:
        return text
    if "string" not in allowed:
        return value
    if isinstance(value, str) or allowed.isdisjoint(KINDS[type(value)]):
        return text
    is_number = type(value) in (int, float)
    return text if is_number and json.dumps(value) != text.strip() else value  # 3.10 is no 3.1


def parameters(root: Schema) -> dict[str, list[Any]]:
    """The schemas of each parameter, wherever in the tool's schema they are."""
    found: dict[str, list[Any]] = {}
    for part in _parts(root, root):
        if isinstance(properties := part.get("properties"), dict):
            for key, schema in properties.items():
                found.setdefault(key, []).append(schema)
    return found


def choices(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def kinds(schema: Any, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have."""
    steps = iter(range(_MOST_PARTS))

    def of(schema: Any) -> frozenset[str]:
        if not isinstance(schema, dict) or next(steps, None) is None:
            return _ALL
        found = of(target(schema.get("$ref"), root))
        if named := schema.get("type"):
            names = named if isinstance(named, list) else [named]
            names = [*names, "integer"] if "number" in names else names
            names = [*names, "null"] if _is_nullable(schema) else names
            found &= {kind for kind in _ALL if kind in names} or _ALL
        if listed := choices(schema):
            found &= {KINDS[type(one)][0] for one in listed}
        for key in ("anyOf", "oneOf"):
            if parts := _listed(schema, key):
                found &= frozenset().union(*map(of, parts))
        return found.intersection(*map(of, _listed(schema, "allOf")))

    return of(schema)


def _is_nullable(schema: Schema) -> bool:
    return schema.get("nullable") is True  # OpenAPI's way


def _parts(schema: Any, root: Schema) -> Iterator[Schema]:
    """It, and all that it is composed of."""
    todo = [schema]
    for _ in range(_MOST_PARTS):
        if todo and isinstance(one := todo.pop(0), dict):
            yield one
            todo += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(one, key)]
            todo += [target(one["$ref"], root)] if "$ref" in one else []


def _listed(schema: Schema, key: str) -> list[Any]:
    return parts if isinstance(parts := schema.get(key), list) else []


def _denoted(text: str) -> Any:
    """As JSON, or else as Python, in which some templates show the model its earlier calls."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return parse_json(text)
    except MalformedError:
        if not text.startswith(("[", "{", "(")) or len(text) > _LONGEST_PYTHON:
            raise
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            tree = _Words().visit(ast.parse(text, mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise MalformedError from None


class _Words(ast.NodeTransformer):
    """Replaces JSON's true, false and null in a Python literal with their values."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node
