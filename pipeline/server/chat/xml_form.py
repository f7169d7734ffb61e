"""The calls of Qwen3.5 and Qwen3-Coder, whose strings are raw text and other values JSON:

<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>
"""

import json
from collections.abc import Iterator
from typing import Any

from ...engine.grammar import GrammarError, json_rule
from .forms import NAME_LETTERS, Form, read_closer
from .reader import MalformedError, Reader, Wait, parse_json
from .rules import ANY_TEXT, OPEN_KEYWORDS, Rules, either, literal, moved
from .tools import Call, Schema, Tool, Tools

_END = "</parameter>"
_LINE_END = literal(f"\n{_END}")
_PYTHON = {"True": True, "False": False, "None": None}  # as the templates themselves write them
_KINDS: dict[type, tuple[str, ...]] = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OF_A_CALL = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_MOST_BRANCHES = 256


class Xml(Form):
    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        yield from reader.space()
        yield from reader.expect("<function=")
        name = yield from reader.run(NAME_LETTERS)
        yield from reader.expect(">")
        if name not in tools:
            raise MalformedError
        arguments = {}
        yield from reader.space()
        while (yield from reader.takes("<parameter=")):
            key, after_key = yield from reader.until(">", "\n")
            text, after_text = yield from reader.until(_END)
            if after_key != ">" or not after_text or key in arguments:
                raise MalformedError
            text = text.removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(text, tools[name].parameters, key)
            yield from reader.space()
        yield from reader.expect("</function>")
        yield from read_closer(reader, "</tool_call>")
        return [Call(name, arguments)]

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        heads = {name: literal(f"\n<function={name}>\n") for name in tools}
        named = either([f"{heads[name]} {_parameters(rules, tools[name])}" for name in tools])
        one = rules.add(f'{named} "</function>\\n" {rules.mark("</tool_call>")}')
        return f'{one} ("\\n" {rules.mark(self.openers[0])} {one})*' if several else one


QWEN_XML = Xml(
    sign=r"<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
    openers=("<tool_call>",),
    inner_marks=("</tool_call>",),
)


def _typed(text: str, root: Schema, key: str) -> Any:
    """Only the schema can tell the string 12 from the number."""
    branches = list(_branches(root.get("properties", {}).get(key, {}), root))
    if any(text in _choices(branch) for branch in branches):
        return text
    try:
        value = _PYTHON[text.strip()] if text.strip() in _PYTHON else parse_json(text)
    except MalformedError:
        return text
    kinds = [branch.get("type") for branch in branches]
    fits = any(kind is None or kind in _KINDS[type(value)] for kind in kinds)
    return text if isinstance(value, str) or ("string" in kinds and not fits) else value


def _choices(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The alternatives, each of one type at most, with references followed."""
    todo = [schema]
    for _ in range(_MOST_BRANCHES):  # since references may go in a circle
        if not todo:
            return
        one = todo.pop(0)
        one = one if isinstance(one, dict) else {}
        key = next((key for key in ("anyOf", "type") if isinstance(one.get(key), list)), "$ref")
        rest = {name: value for name, value in one.items() if name != key}
        if key == "type":
            todo += [rest | {"type": kind} for kind in one[key]]
        elif key == "anyOf" and not rest.keys() - _NOTES:
            todo += one[key]
        elif not rest.keys() - _NOTES and (target := _target(one.get("$ref"), root)):
            todo.append(target)
        else:
            yield one


def _target(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    found: Any = root
    for name in reference.split("/")[1:]:
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _parameters(rules: Rules, tool: Tool) -> str:
    root = tool.parameters
    if tool.strict:
        _refuse_others(root, _OF_A_CALL)
    named = dict.fromkeys(root.get("required", ()), True)
    if (
        not rules.enforces(tool)
        or OPEN_KEYWORDS & root.keys()
        or not (named or "properties" in root)
    ):
        value = rules.add(f"{ANY_TEXT} {literal(_END)}", lazy=True)
        return f'("<parameter=" /[^<>\\n]{{1,128}}/ ">\\n" {value} "\\n")*'
    parts = []
    properties = root.get("properties", {})
    for key in properties | named:
        values = [_value(rules, one, tool) for one in _branches(properties.get(key, {}), root)]
        if not (values := [value for value in values if value]) or {">", "\n"} & set(key):
            raise GrammarError(f"the parameter {key!r:.80} of {tool.name} cannot be written")
        head = literal(f"<parameter={key}>\n")
        parts.append(f'({head} {either(values)} "\\n"){"" if key in named else "?"}')
    return " ".join(parts)


def _value(rules: Rules, schema: Schema, tool: Tool) -> str:
    """With the tag that ends it. Empty if no value fits."""
    kind = schema.get("type")
    if choices := _choices(schema):
        fitting = [one for one in choices if kind is None or kind in _KINDS[type(one)]]
        texts = [one if isinstance(one, str) else json.dumps(one) for one in fitting]
        ended = either([literal(f"{text}\n{_END}") for text in texts])
        return rules.add(ended, lazy=True) if texts else ""
    if kind not in ("string", None):
        if "$ref" in json.dumps(schema):
            schema = moved(schema, "#/$defs/root")
            schema["$defs"] = {"root": moved(tool.parameters, "#/$defs/root")}
        return f"{rules.add(json_rule(schema, lenient=not tool.strict))} {_LINE_END}"
    if tool.strict:
        _refuse_others(schema, {"type", "minLength", "maxLength"})
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if type(least) is not int or not (most == "" or type(most) is int):
        raise GrammarError("minLength and maxLength must be whole numbers")
    text = f"/(?s:.{{{least},{most}}})/ & ~({ANY_TEXT} {literal(_END)} {ANY_TEXT})"
    unbroken = f'({text} & ~({ANY_TEXT} "\\n")) {literal(_END)}'  # a last line break is no text
    return rules.add(f"({text}) {_LINE_END} | {unbroken}", lazy=True)


def _refuse_others(schema: Schema, known: set[str]) -> None:
    if others := sorted(schema.keys() - known - _NOTES):
        raise GrammarError(
            f"the schema cannot be enforced: this model's calls are not JSON, so {others[0]!r:.40} "
            "does not apply to them; remove it, or strict"
        )
