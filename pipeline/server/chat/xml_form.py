"""The calls of Qwen3.5 and Qwen3-Coder, whose strings are raw text and other values JSON:

<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>

So only an argument's schema can tell 12 from "12".
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.engine.output.closed_schema import target
from pipeline.engine.output.grammar import GrammarError, json_rule
from pipeline.server.protocol.chat import Call, Schema, Tool, Tools

from .forms import ANY_TEXT, NAME_LETTERS, OPEN_KEYWORDS, Form, Rules, either, literal, read_closer
from .reader import MalformedError, Reader, Wait, parse_json

_KINDS: dict[type, tuple[str, ...]] = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}

_ALL = frozenset(kind for names in _KINDS.values() for kind in names)
_WORDS = {"true": True, "false": False, "null": None, "none": None}  # in any case
_MOST_PARTS = 256  # of a schema that are looked at, since references may go in a circle
_LONGEST_PYTHON = 1 << 16  # its syntax tree takes hundreds of times the memory
_END = "</parameter>"
# Where a value ends if its own tag is missing.
_NEXT = re.compile(r"<parameter=([^<>\n]*)>")
_CALL_END = re.compile(r"</function>\s*(</tool_call>\s*(<tool_call>\s*<function=|\Z)|\Z)")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OF_A_CALL = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OF_A_STRING = {"type", "minLength", "maxLength"}
_PYTHON_STRING = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_BARE_KEY = "[A-Za-z0-9_.-]{1,128}"
_MOST_DEPTH = 16  # of arrays and objects in Gemma's syntax; deeper ones are held to JSON's
_LISTS = ("anyOf", "oneOf", "allOf", "type")


class Tags(NamedTuple):
    """How a form writes each argument."""

    before_key: str
    after_key: str
    end: str  # of its value; empty where strings are JSON's
    gap: str  # after each argument
    between: str = ""  # two of them
    padding: str = ""  # between a value and its end
    quote: str = ""  # before a string, which alone then has the end
    says_type: bool = False  # `true">` or `false">` follows the key: whether it is a string
    banned: tuple[str, ...] = ()  # in a string, as well as the end
    is_sorted: bool = False  # the model learnt to write its keys in alphabetical order

    @property
    def before_text(self) -> str:
        return 'true">' if self.says_type else self.quote

    @property
    def before_json(self) -> str:
        return 'false">' if self.says_type else ""

    @property
    def after_json(self) -> str:
        return "" if self.quote else self.padding + self.end


_QWEN_TAGS = Tags(
    "<parameter=", ">\n", _END, "\n", padding="\n", banned=("<parameter=", "<function=")
)


def typed(text: str, root: Schema, key: str) -> Any:
    """The text itself, unless the schema is better served by what the text denotes."""
    schemas = _declared(root).get(key) or [root.get("additionalProperties")]
    schema = {"anyOf": schemas}
    if any(text in _choices(part) for part in _parts(schema, root)):
        return text
    allowed = _kinds(schema, root)
    try:
        value = denoted(text.strip())
    except MalformedError:
        return text
    if "string" not in allowed:
        return value
    if isinstance(value, str) or allowed.isdisjoint(_KINDS[type(value)]):
        return text
    is_number = type(value) in (int, float)
    return text if is_number and json.dumps(value) != text.strip() else value  # 3.10 is no 3.1


def _declared(root: Schema) -> dict[str, list[Any]]:
    """The schemas of each parameter, wherever in the tool's schema they are."""
    found: dict[str, list[Any]] = {}
    for part in _parts(root, root):
        if isinstance(properties := part.get("properties"), dict):
            for key, schema in properties.items():
                found.setdefault(key, []).append(schema)
    return found


def _choices(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _kinds(schema: Any, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have."""
    steps = iter(range(_MOST_PARTS))

    def of(schema: Any) -> frozenset[str]:
        if not isinstance(schema, dict) or next(steps, None) is None:
            return _ALL
        found = of(target(schema.get("$ref"), root))
        if named := schema.get("type"):
            names = named if isinstance(named, list) else [named]
            names = [*names, "integer"] if "number" in names else names
            names = [*names, "null"] if schema.get("nullable") is True else names  # OpenAPI's way
            found &= {kind for kind in _ALL if kind in names} or _ALL
        if listed := _choices(schema):
            found &= {_KINDS[type(one)][0] for one in listed}
        for key in ("anyOf", "oneOf"):
            if parts := _listed(schema, key):
                found &= frozenset().union(*map(of, parts))
        return found.intersection(*map(of, _listed(schema, "allOf")))

    return of(schema)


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


def denoted(text: str, quotes: str = "") -> Any:
    """As JSON, or else as Python, in which some templates show the model its earlier calls."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return parse_json(text)
    except MalformedError:
        if not text.startswith(("[", "{", "(", *quotes)) or len(text) > _LONGEST_PYTHON:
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


class Xml(Form):
    """The form of a call in which the function and each argument have a tag."""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        yield from reader.space()
        yield from reader.expect("<function=")
        name = yield from reader.run(NAME_LETTERS)
        yield from reader.expect(">")
        if name not in tools:
            raise MalformedError
        arguments: dict[str, Any] = {}
        root = tools[name].parameters
        declared = _declared(root)
        yield from reader.space()
        while (yield from reader.takes("<parameter=")):
            key, after_key = yield from reader.until(">", "\n")
            if after_key != ">" or key in arguments:
                raise MalformedError
            others = declared.keys() - arguments.keys() - {key} if declared else None
            text = yield from _read_value(reader, others)
            arguments[key] = typed(text.removeprefix("\n").removesuffix("\n"), root, key)
            yield from reader.space()
        yield from reader.expect("</function>")
        yield from read_closer(reader, "</tool_call>")
        return [Call(name, arguments)]

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        heads = {name: literal(f"<function={name}>\n") for name in tools}
        named = either(
            [f"{heads[name]} {parameters_rule(rules, tools[name], _QWEN_TAGS)}" for name in tools]
        )
        one = rules.add(f'{named} "</function>\\n" {rules.mark("</tool_call>")}')
        more = f'("\\n" {rules.mark(self.openers[0])} "\\n" {one})*'
        return f'{one} {more} "\\n"?' if several else one  # Nemotron ends with a line break


QWEN_XML = Xml(
    sign=r"<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
    openers=("<tool_call>",),
    inner_marks=("</tool_call>",),
    lead="\n",
)


def _read_value(reader: Reader, others: set[str] | None) -> Wait[str]:
    """Up to its end tag, or else the call's end, or one of the `others`: any, if that is None."""
    start = reader.at
    text, closed = yield from reader.until(_END)
    ends = [
        found.start()
        for found in _NEXT.finditer(text)
        if (others is None or found[1] in others)
        and (text[found.start() - 1] == "\n" or not text.startswith("\n"))
    ]
    for found in _CALL_END.finditer(text):
        if found[2] or not closed:
            ends.append(found.start())
    if ends:
        reader.at = start + min(ends)
        return text[: min(ends)]
    if not closed:
        raise MalformedError
    return text


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The alternatives, each of one type at most, with references followed."""
    todo = [schema]
    for _ in range(_MOST_PARTS):
        if not todo:
            return
        one = todo.pop(0)
        one = one if isinstance(one, dict) else {}
        key = next((key for key in _LISTS if isinstance(one.get(key), list)), "$ref")
        rest = {name: value for name, value in one.items() if name != key}
        is_alone = not rest.keys() - _NOTES
        if key == "type":
            todo += [rest | {"type": kind} for kind in one[key]]
        elif is_alone and key != "$ref" and _is_a_choice(key, one[key], root):
            todo += one[key]
        elif is_alone and (found := target(one.get("$ref"), root)):
            todo.append(found)
        else:
            yield one


def _is_a_choice(key: str, parts: list[Any], root: Schema) -> bool:
    """Whether a value that fits any one of the parts fits the whole."""
    if key == "oneOf":
        found = [kind for part in parts for kind in _kinds(part, root)]
        return len(found) == len(set(found))
    return key == "anyOf" or len(parts) == 1


class _Held(NamedTuple):
    """A tool whose arguments a grammar holds, and how deep inside an argument a value is."""

    name: str
    root: Schema
    strict: bool
    tags: Tags
    depth: int = 0


def parameters_rule(rules: Rules, tool: Tool, tags: Tags) -> str:
    if tool.strict:
        _refuse_others(tool.enforced, _OF_A_CALL)
    # Its schema is relaxed just once, here.
    held = _Held(tool.name, tool.enforced, tool.strict, tags)
    return _members(rules, held.root if rules.enforces(tool) else {}, held)


def _members(rules: Rules, schema: Schema, tool: _Held) -> str:
    tags, gap, between = tool.tags, optional(tool.tags.gap), optional(tool.tags.between)
    named = dict.fromkeys(schema.get("required", ()), True)
    if OPEN_KEYWORDS & schema.keys() or not (named or "properties" in schema):
        values = [_value(rules, {}, tool)]
        if not (tags.quote or tags.says_type) and tags.end:
            values = [rules.add(f"{ANY_TEXT} {literal(tags.end)}", lazy=True)]
        key = "/[^<>\\n]{1,128}/" if tags is _QWEN_TAGS else f"/{_BARE_KEY}/"
        one = rules.add(
            f"{optional(tags.before_key)} {key} {literal(tags.after_key)} {either(values)} {gap}"
        )
        return f"({one} ({between} {one})*)?"
    properties, rest, may_end = schema.get("properties", {}), "", True
    keys = sorted(properties | named, key=str.lower) if tags.is_sorted else [*properties | named]
    for key in reversed(keys):  # `rest` is one or more of those that follow
        if not (values := _values(rules, properties.get(key), tool)) or {">", "\n"} & set(key):
            raise GrammarError(f"the parameter {key!r:.80} of {tool.name} cannot be written")
        one = f"{literal(tags.before_key + key + tags.after_key)} {either(values)} {gap}"
        if rest:
            one += f" ({between} {rest}){'?' * may_end}" + ("" if key in named else f" | {rest}")
        rest, may_end = rules.add(one), may_end and key not in named
    return f"{rest}?" if rest and may_end else rest


def optional(text: str) -> str:
    return literal(text) if text else ""


def _values(rules: Rules, schema: Any, tool: _Held) -> list[str]:
    return [value for one in _branches(schema, tool.root) if (value := _value(rules, one, tool))]


def _value(rules: Rules, schema: Schema, tool: _Held) -> str:
    """With the tag that ends it. Empty if no value fits."""
    tags = tool.tags
    if tags.quote and tool.depth < _MOST_DEPTH and _is_plain(schema):
        key, inner = json.dumps([tool.name, schema]), tool._replace(depth=tool.depth + 1)
        return rules.shared(key, lambda: _nested(rules, schema, inner))
    kind, end, listed = schema.get("type"), tags.padding + tags.end, _choices(schema)
    as_text, as_json, json_end = tags.before_text, tags.before_json, tags.after_json
    if tool.depth and tool.strict and kind in ("string", None) and not listed:
        end = "" if schema.keys() - _OF_A_STRING - _NOTES else end  # only JSON can hold the rest
    if listed:
        fitting = [one for one in listed if kind is None or kind in _KINDS[type(one)]]
        texts = [
            as_text + one + end
            if isinstance(one, str) and end
            else as_json + json.dumps(one) + json_end
            for one in fitting
        ]
        texts += [] if end else [repr(one) for one in fitting if isinstance(one, str)]
        return rules.add(either(list(map(literal, texts))), lazy=bool(json_end)) if texts else ""
    choices = []
    if kind not in ("string", None) or not end or (kind is None and as_text):
        value = schema
        if "$ref" in json.dumps(schema):
            value = _moved(schema, "#/$defs/root")
            value["$defs"] = {"root": _moved(tool.root, "#/$defs/root")}
        rule = rules.add(json_rule(value, lenient=not tool.strict))
        choices.append(f"{optional(as_json)} {rule} {optional(json_end)}")
        if not (as_text or schema.keys() - _NOTES - {"type"}):
            choices += [f"{one} {optional(json_end)}" for one in _as_python(kind, tags)]
    if kind in ("string", None) and end:
        if tool.strict:
            _refuse_others(schema, _OF_A_STRING)
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if type(least) is not int or not (most == "" or type(most) is int):
            raise GrammarError("minLength and maxLength must be whole numbers")
        banned = either([literal(tag) for tag in (tags.end, *tags.banned)])
        text = f"/(?s:.{{{least},{most}}})/ & ~({ANY_TEXT} {banned} {ANY_TEXT})"
        ended = f"({text}) {literal(end)}"
        if tags.padding:  # a last line break is no text
            ended += f' | ({text} & ~({ANY_TEXT} "\\n")) {literal(tags.end)}'
        choices.append(f"{optional(as_text)} {rules.add(ended, lazy=True)}")
    return either(choices)


def _as_python(kind: str | None, tags: Tags) -> list[str]:
    """What a model writes for a value of this type, if its template shows values as Python does."""
    written = {"boolean": '("True" | "False")', "null": '"None"'}
    if not tags.end:
        written["string"] = _PYTHON_STRING
    return [text for name, text in written.items() if kind in (name, None)]


def _is_plain(schema: Schema) -> bool:
    """Whether it is of an array, an object or any value, and `_nested` can hold all of it."""
    kind, keys = schema.get("type"), schema.keys() - _NOTES - {"type"}
    if kind == "array":
        counts = [schema[key] for key in keys - {"items"}]
        has_room = all(type(one) is int and 0 < one <= _MOST_PARTS for one in counts)
        is_known = keys <= {"items", "minItems", "maxItems"}
        is_known = is_known and isinstance(schema.get("items", {}), dict)
        return (
            is_known
            and has_room
            and schema.get("minItems", 0) <= schema.get("maxItems", _MOST_PARTS)
        )
    if kind == "object" and keys:
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (keys <= _OF_A_CALL and isinstance(properties, dict) and isinstance(required, list)):
            return False
        has_names = all(isinstance(key, str) and key in properties for key in required)
        is_closed = not schema.get("additionalProperties")
        return has_names and is_closed and all(re.fullmatch(_BARE_KEY, key) for key in properties)
    return kind in ("object", None) and not keys


def _nested(rules: Rules, schema: Schema, tool: _Held) -> str:
    """Gemma quotes strings and leaves keys bare at every depth. Its reader takes JSON too."""
    kind = schema.get("type")
    if kind == "object":
        return f'"{{" {_members(rules, schema, tool)} "}}"'
    if kind is None:
        kinds = ["string", "number", "boolean", "null", "array", "object"]
        return either(_values(rules, {"type": kinds}, tool))
    if not (items := _values(rules, schema.get("items"), tool)):
        raise GrammarError(f"no item fits an array among the parameters of {tool.name}")
    item, least = rules.add(either(items)), schema.get("minItems", 0)
    most = schema["maxItems"] - 1 if "maxItems" in schema else ""
    more = "" if most == 0 else f'("," {item}){{{max(least - 1, 0)},{most}}}'
    return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _refuse_others(schema: Schema, known: set[str]) -> None:
    if others := sorted(schema.keys() - known - _NOTES):
        raise GrammarError(
            f"the schema cannot be enforced: this model's calls are not JSON, so {others[0]!r:.40} "
            "does not apply to them; remove it, or strict"
        )


def _moved(schema: Any, pointer: str) -> Any:
    """The schema, with its references put right for a place inside another."""
    if isinstance(schema, list):
        return [_moved(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: _moved(value, pointer) for key, value in schema.items()}
    target = schema.get("$ref")
    if isinstance(target, str) and (target == "#" or target.startswith("#/")):
        result["$ref"] = pointer + target[1:]
    return result
