"""The ways in which models write a tool call with JSON arguments: each one's reader and grammar."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.engine.output.grammar import MAX_GRAMMAR_BYTES, SPACE, GrammarError, json_rule
from pipeline.model.tokenizer import Tokenizer
from pipeline.server.protocol.chat import Call, Tool, Tools

from .reader import MalformedError, Reader, Wait, parse_json

ANY_TEXT = "/(?s:.*)/"

# With any of these, an object may have members that `properties` does not name.
OPEN_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"})
NAME_LETTERS = re.compile(r"[\w.:-]*")
_MISTRAL_ID = "/[A-Za-z0-9]{9}/"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]*)")
_ENDS = ("<|end|>", "<|start|>")
_LONGEST_HEADER = 64


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


class Rules:
    """The rules of a grammar that is being written, in llguidance's Lark syntax."""

    def __init__(self, tokenizer: Tokenizer, must_call: bool) -> None:
        self._tokenizer = tokenizer
        self._must_call = must_call
        self._lines: list[str] = []
        self._size = 0
        self._shared: dict[str, str] = {}

    def add(self, body: str, lazy: bool = False) -> str:
        """The new rule's name. A lazy one is all terminals, and ends as soon as it can."""
        name = f"r{len(self._lines)}"
        self._write(
            f"{name}[lazy]: {name.upper()}\n{name.upper()}: {body}" if lazy else f"{name}: {body}"
        )
        return name

    def shared(self, key: str, body: Callable[[], str]) -> str:
        """The name of the one rule for this key, which its own body may use."""
        if key not in self._shared:
            name = self._shared[key] = f"s{len(self._shared)}"
            self._write(f"{name}: {body()}")
        return self._shared[key]

    def _write(self, line: str) -> None:
        self._size += len(line)
        if self._size > MAX_GRAMMAR_BYTES:
            raise GrammarError(
                f"the schema makes a grammar of {self._size} bytes or more; "
                f"{MAX_GRAMMAR_BYTES} is the most"
            )
        self._lines.append(line)

    def mark(self, text: str) -> str:
        """The grammar of a mark: its own token if it has one, as the model saw it in training."""
        token = self._tokenizer.vocabulary.added.ids.get(text)
        if token is None or token >= self._tokenizer.embeddings:
            return literal(text)
        return f"<[{token}]>"

    def enforces(self, tool: Tool) -> bool:
        return tool.strict or self._must_call

    def arguments(self, tool: Tool) -> str:
        """No argument that the tool does not name, unless its schema invites some."""
        schema = tool.enforced if self.enforces(tool) else {}
        is_open = OPEN_KEYWORDS & schema.keys() or schema.get("required")
        if schema.get("properties") == {} and not is_open:  # `json_rule` closes one that names any
            schema = {"additionalProperties": False} | schema
        return self.add(json_rule({"type": "object"} | schema, lenient=not tool.strict))

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


@dataclass(frozen=True, kw_only=True)
class Form:
    """One way to write tool calls: how to recognise it, parse it, and enforce it with a grammar."""

    sign: str = ""  # the pattern for `is_in`
    openers: tuple[str, ...]  # the usual one first
    inner_marks: tuple[str, ...] = ()
    lead: str = ""  # what its template always writes after an opener
    bare: bool = False  # a reply that begins with an object is a call, with no opener
    short_ids: bool = False  # the template insists on nine letters or digits
    numbered_ids: bool = False  # a call is written as its id, which is functions.NAME:NUMBER

    def is_in(self, text: str) -> bool:
        """Whether text with no spaces holds a call of NAME with {"KEY": "VALUE"} in this form."""
        return bool(re.search(self.sign, text))

    @property
    def marks(self) -> tuple[str, ...]:
        """The texts that may hold control tokens."""
        return (*self.openers, *self.inner_marks)

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        """What follows one opener. Raises MalformedError."""
        raise NotImplementedError

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        """The grammar of all that follows the first opener and its lead."""
        raise NotImplementedError

    def calls(self, rules: Rules, tools: Tools, several: bool) -> str:
        opener = either([rules.mark(one) for one in self.openers])
        return f"{opener} {self._lead} {self.rest(rules, tools, several)}"

    def calls_after_text(self, rules: Rules, tools: Tools, several: bool) -> str:
        """Free text, which has to go on as calls once it holds an opener."""
        head = rules.add(f"{ANY_TEXT} {either([literal(one) for one in self.openers])}", lazy=True)
        return f"{head} {self._lead} {self.rest(rules, tools, several)}"

    @property
    def start(self) -> str:
        """The grammar of text that surely begins a call, where an opener might only be named."""
        return either([literal(one + self.lead) for one in self.openers])

    @property
    def _lead(self) -> str:
        return literal(self.lead) if self.lead else ""

    @property
    def can_write(self) -> bool:
        return type(self).write is not Form.write

    def write(self, calls: list[Call]) -> str:
        """The calls as content, for a template that knows nothing of `tool_calls`."""
        raise NotImplementedError


def read_closer(reader: Reader, closer: str) -> Wait[None]:
    """A reply that ends after a whole call may go without it."""
    yield from reader.space()
    if (yield from reader.has_more()):
        yield from reader.expect(closer)


def _read_objects(reader: Reader) -> Wait[list[Call]]:
    yield from reader.space()
    value = yield from reader.json()
    return [as_call(item) for item in (value if value and isinstance(value, list) else [value])]


def as_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise MalformedError
    # Any other key would be lost, and is most likely an argument that is out of place.
    if value.keys() - {"name", "id", "type"} not in (set(), {"arguments"}, {"parameters"}):
        raise MalformedError
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        raise MalformedError
    return Call(value["name"], arguments)


_BEFORE_NAME = literal('{"name": "')


def _from_name(rules: Rules, tools: Tools, key: str) -> str:
    """An object from its name to the end of its arguments."""
    heads = {name: literal(f'{name}", "{key}": ') for name in tools}
    return rules.add(either([f"{heads[name]} {rules.arguments(tools[name])}" for name in tools]))


def _as_json(call: Call) -> str:
    return json.dumps(call._asdict(), ensure_ascii=False)


class Tagged(Form):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>"""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        calls = yield from _read_objects(reader)
        yield from read_closer(reader, "</tool_call>")
        return calls

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        named, closer = _from_name(rules, tools, "arguments"), rules.mark("</tool_call>")
        one = rules.add(f'{_BEFORE_NAME} {named} "}}\\n" {closer}')
        return f'{one} ("\\n" {rules.mark(self.openers[0])} "\\n" {one})*' if several else one

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"<tool_call>\n{_as_json(call)}\n</tool_call>" for call in calls)


class Listed(Form):
    """OPENER[{"name": ..., "arguments": ...}, ...]"""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        return _read_objects(reader)

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        call_id = f'(", \\"id\\": \\"" {_MISTRAL_ID} "\\"")?' if self.short_ids else ""
        one = rules.add(f'{_BEFORE_NAME} {_from_name(rules, tools, "arguments")} {call_id} "}}"')
        more = f'(", " {one})*' if several else ""
        return f'" "? "[" {one} {more} "]"'

    def write(self, calls: list[Call]) -> str:
        return f"{self.openers[0]}[{', '.join(map(_as_json, calls))}]"


class Named(Form):
    """[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}, where the later models leave the id out."""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        yield from reader.space()
        name = yield from reader.run(NAME_LETTERS)
        if (yield from reader.takes("[CALL_ID]")):
            yield from reader.run(NAME_LETTERS)
        yield from reader.takes("[ARGS]")
        yield from reader.space()
        return [as_call({"name": name, "arguments": (yield from reader.json())})]

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        between = rules.mark("[ARGS]")
        if "[CALL_ID]" in self.inner_marks:
            between = f"({rules.mark('[CALL_ID]')} {_MISTRAL_ID})? {between}"
        named = [f"{literal(name)} {between} {rules.arguments(tools[name])}" for name in tools]
        one = rules.add(either(named))
        return f"{one} ({rules.mark(self.openers[0])} {one})*" if several else one


class Bare(Form):
    """{"name": ..., "parameters": ...} as the whole reply, perhaps after <|python_tag|>."""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        calls = yield from _read_objects(reader)
        while True:  # more are not in the template, but the models do write them
            end = reader.at
            yield from reader.run(re.compile(r"[\s;]*"))
            if (yield from reader.sees("{")):
                calls += yield from _read_objects(reader)
            else:
                reader.at = end if reader.at < len(reader.text) else reader.at
                return calls

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        return f'{_from_name(rules, tools, "parameters")} "}}"'

    def calls(self, rules: Rules, tools: Tools, several: bool) -> str:
        head = either([_BEFORE_NAME, literal('{"type": "function", "name": "')])
        return f"{rules.mark(self.openers[0])}? {head} {self.rest(rules, tools, several)}"

    def calls_after_text(self, rules: Rules, tools: Tools, several: bool) -> str:
        tagged = rules.add(f"{ANY_TEXT} {literal(self.openers[0])}", lazy=True)
        name = r'/\{\s*("type":\s*"function",\s*)?"name":\s*"/'
        bare = rules.add(f"{SPACE}? {name}", lazy=True)
        return f"({tagged} {_BEFORE_NAME} | {bare}) {self.rest(rules, tools, several)}"


_OBJECT = r'\{"name":"NAME","arguments":\{"KEY":"VALUE"\}'
HERMES = Tagged(
    sign=rf"<tool_call>{_OBJECT}\}}</tool_call>",
    openers=("<tool_call>",),
    inner_marks=("</tool_call>",),
    lead="\n",
)
GRANITE = Listed(sign=rf"<\|tool_call\|>\[{_OBJECT}", openers=("<|tool_call|>", "<tool_call>"))
MISTRAL_LIST = Listed(sign=rf"\[TOOL_CALLS\]\[{_OBJECT}", openers=("[TOOL_CALLS]",), short_ids=True)
MISTRAL_WITH_ID = Named(
    sign=r'\[TOOL_CALLS\]NAME\[CALL_ID\]\w+\[ARGS\]\{"KEY":"VALUE"\}',
    openers=("[TOOL_CALLS]",),
    inner_marks=("[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
MISTRAL = Named(
    sign=r'\[TOOL_CALLS\]NAME\[ARGS\]\{"KEY":"VALUE"\}',
    openers=("[TOOL_CALLS]",),
    inner_marks=("[ARGS]",),
    short_ids=True,
)
LLAMA = Bare(
    sign=r'<\|end_header_id\|>(<\|python_tag\|>)?\{"name":"NAME","parameters":\{"KEY":"VALUE"\}\}',
    openers=("<|python_tag|>",),
    bare=True,
)


class Channels(Form):
    """gpt-oss's form: each message's header names a channel, and for a call its function."""

    def calls(self, rules: Rules, tools: Tools, several: bool) -> str:
        """The header names the function after the channel, or before it as the template does."""
        channel, message = rules.mark("<|channel|>"), rules.mark("<|message|>")
        kind = f'{rules.mark("<|constrain|>")}? "json" {message}'
        named = []
        for name, tool in tools.items():
            after = f"{channel} {literal(f'commentary to=functions.{name} ')}"
            before = f'{literal(f" to=functions.{name}")} {channel} "commentary "'
            named.append(f"({after} | {before}) {kind} {rules.arguments(tool)}")
        return either(named)


HARMONY = Channels(
    sign=r'to=functions\.NAME.{0,64}<\|message\|>\{"KEY":"VALUE"\}<\|call\|>', openers=()
)


def header_rule(rules: Rules, channel: str) -> str:
    return f"{rules.mark('<|channel|>')} {literal(channel)} {rules.mark('<|message|>')}"


def analysis_rule(rules: Rules, opened: bool) -> str:
    text = rules.add(f"{ANY_TEXT} {either([literal(end) for end in _ENDS])}", lazy=True)
    rest = f'{text} {rules.mark("<|start|>")} "assistant"'
    return rest if opened else f"({header_rule(rules, 'analysis')} {rest})?"


def read_channels(
    reader: Reader,
    reasoning: Callable[[str], None],
    content: Callable[[str], None],
    called: Callable[[list[Call]], None],
    is_json: bool,
) -> Wait[None]:
    """Parse a reply of gpt-oss. `called` raises MalformedError for a call that it does not take."""
    while (yield from reader.has_more()):
        start = reader.at
        yield from reader.space()
        if not ((yield from reader.sees("<|")) or (yield from reader.sees("to="))):
            reader.at = start  # text with no header
            mark = yield from reader.pour(content, ("<|start|>", "<|channel|>"))
            reader.at -= len(mark or "")
            continue
        head, whole = yield from reader.until("<|message|>")
        sink, ends = content, () if is_json else _ENDS
        if recipient := _RECIPIENT.search(head):
            try:
                yield from reader.space()
                if not isinstance(arguments := (yield from reader.json()), dict):
                    raise MalformedError
                called([Call(recipient[1], arguments)])
            except MalformedError:
                content(reader.text[start : reader.at])
        elif not whole:
            content(head if len(head) > _LONGEST_HEADER else "")  # or the end has cut one short
        elif "<|channel|>analysis" in head:
            sink, ends = reasoning, _ENDS
        if (yield from reader.pour(sink, ends)) == "<|start|>":
            reader.at -= len("<|start|>")
