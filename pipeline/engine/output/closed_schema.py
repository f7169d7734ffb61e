"""Narrows a JSON schema, so that its objects have only the members that it names."""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]
_MOST_STEPS = 200_000
_OF_MEMBERS = frozenset(
    {"properties", "required", "patternProperties", "additionalProperties", "items", "prefixItems"}
)
# With any of these, an object may need members that are not named.
_INVITING = frozenset(
    {
        *("minProperties", "propertyNames", "unevaluatedProperties", "const", "enum"),
        *("if", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"),
    }
)


def closed(schema: Any) -> Schema:
    """A schema whose objects have only the members that it names. What fits it fits the original.

    JSON Schema allows any other member by default, and a model that is allowed them may never stop.
    An object that names no member stays open. Raises OverflowError if it would take too long.
    """
    root: Schema = json.loads(json.dumps(dict(schema)))
    _Closing(root).apply()
    return root


def target(reference: Any, root: Schema) -> Any:
    """What a `$ref` of the form #/a/b points to, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: Any = root
    for name in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        name = name.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


class _Closing:
    """One pass of `closed` over a schema.

    It works on groups: the schemas that describe one value together, as the parts of an allOf do.
    Each part has to allow the others' members, or no object would fit them all.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0
        self._todo: list[list[Any]] = [[root]]
        self._names: dict[int, tuple[Schema, dict[str, None]]] = {}  # by the schema's id
        self._open: set[int] = set()

    def apply(self) -> None:
        seen = set()
        while self._todo:
            group = [one for one in self._todo.pop() if isinstance(one, dict)]
            self._count(len(group))
            if not group or (key := frozenset(map(id, group))) in seen:
                continue
            seen.add(key)
            if len(group) == 1 and (choices := self._choices(group[0])):
                self._todo += [[choice] for choice in choices]
            else:
                self._visit(self._parts(group))
        for schema, names in self._names.values():
            if id(schema) not in self._open:
                own = _object(schema, "properties")
                schema["properties"] = {name: own.get(name, {}) for name in names}
                schema["additionalProperties"] = False

    def _choices(self, schema: Schema) -> list[Any]:
        """The schemas that it only chooses among or stands for, if that is all that it does."""
        keys = [key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema]
        if len(keys) != 1 or schema.keys() & (_OF_MEMBERS | _INVITING):
            return []
        choices = list(self._inner(schema))
        if keys == ["allOf"] and len(choices) > 1:
            return []
        return [] if keys == ["oneOf"] and not self._are_tagged(choices) else choices

    def _are_tagged(self, choices: list[Any]) -> bool:
        """Whether a constant tells the objects apart. If not, closing could hide an overlap."""
        tags = []
        for choice in choices:
            if any(part.keys() & _OF_MEMBERS for part in self._parts([choice])):
                own = target(choice.get("$ref"), self._root) or choice
                members = _object(own, "properties")
                fixed = (one for one in members if {"const", "enum"} & _object(members, one).keys())
                tags.append(set(fixed).intersection(_required(own)))
        return len(tags) < 2 or bool(set.intersection(*tags))

    def _parts(self, group: list[Schema]) -> list[Schema]:
        parts: dict[int, Schema] = {}
        todo = group[::-1]
        while todo:
            self._count(1)
            if id(schema := todo.pop()) not in parts:
                parts[id(schema)] = schema
                todo += reversed(list(self._inner(schema)))
        return list(parts.values())

    def _inner(self, schema: Schema) -> Iterator[Schema]:
        inner = [target(schema.get("$ref"), self._root)]
        inner += [one for key in ("allOf", "anyOf", "oneOf") for one in _array(schema, key)]
        return (one for one in inner if isinstance(one, dict))

    def _visit(self, parts: list[Schema]) -> None:
        members: dict[str, list[Any]] = {}
        for part in parts:
            for name, value in _object(part, "properties").items():
                members.setdefault(name, []).append(value)
        names = dict.fromkeys([*members, *(name for part in parts for name in _required(part))])
        if any(self._invites(part, len(parts) > 1) for part in parts):
            self._open.update(map(id, parts))
        else:
            for part in parts:
                if _object(part, "properties") and "additionalProperties" not in part:
                    self._count(len(names))
                    self._names.setdefault(id(part), (part, {}))[1].update(names)

        self._count(len(members) * len(parts))
        others = [part.get("additionalProperties") for part in parts]
        others += [one for part in parts for one in _object(part, "patternProperties").values()]
        items = [part.get("items") for part in parts]
        firsts = [[one] for part in parts for one in _array(part, "prefixItems")]
        if len(parts) > 1:  # one part's catch-all may apply to what another names
            self._todo += [[*group, *others] for group in members.values()]
            self._todo += [others, [*items, *(one for (one,) in firsts)]]
        else:
            self._todo += [*members.values(), *([one] for one in others), items, *firsts]

    def _invites(self, part: Schema, is_shared: bool) -> bool:
        return bool(
            part.get("additionalProperties", False) is not False
            or part.keys() & _INVITING
            or (is_shared and "patternProperties" in part)
            or ("$ref" in part and target(part["$ref"], self._root) is None)
        )

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise OverflowError("its parts combine in too many ways")


def _object(schema: Any, key: str) -> Schema:
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, dict) else {}


def _array(schema: Any, key: str) -> list[Any]:
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, list) else []


def _required(schema: Schema) -> list[str]:
    return [name for name in _array(schema, "required") if isinstance(name, str)]
