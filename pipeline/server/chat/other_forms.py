"""The calls of DeepSeek, Kimi, GLM, Hy3, MiniMax, Gemma and Seed, and those like Python.

Their marks may be control tokens. A grammar takes those as the text of their names.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from pipeline.model.tokenizer.vocabulary import DSML
from pipeline.server.protocol.chat import Call, Tool, Tools

from .forms import NAME_LETTERS, Form, Rules, as_call, either, literal, read_closer
from .reader import MalformedError, Reader, Wait, parse_json
from .xml_form import Tags, denoted, optional, parameters_rule, typed

_BAR, _GAP = "\uff5c", "\u2581"  # in DeepSeek's marks
_WORDS = re.compile(r"<[^<>\s]*>|[^\s<]+|<")


def _read_mark(reader: Reader, mark: str) -> Wait[bool]:
    """Whether the mark comes next, with any white space before its words and tags."""
    start = reader.at
    for word in _WORDS.findall(mark):
        yield from reader.space()
        if not (yield from reader.takes(word)):
            reader.at = start
            return False
    return True


def _expect(reader: Reader, mark: str) -> Wait[None]:
    if not (yield from _read_mark(reader, mark)):
        raise MalformedError


@dataclass(frozen=True, kw_only=True)
class Sections(Form):
    """OPENER, then for each call BEFORE name MIDDLE arguments AFTER, and then CLOSER.

    With no closer, each call has an opener of its own.
    """

    before: str = ""
    middle: str = ""
    after: str = ""
    between: str = ""  # two calls
    closer: str = ""

    def is_in(self, text: str) -> bool:
        name = "functions.NAME:0" if self.numbered_ids else "NAME"
        call = self.openers[0] + self.lead + self._written(Call(name, {"KEY": "VALUE"}))
        return "".join(call.split()) in text.replace("'", '"')

    @property
    def marks(self) -> tuple[str, ...]:
        return (*self.openers, self.before, self.middle, self.after, self.closer)

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        calls = []
        yield from _expect(reader, self.lead)
        while True:
            yield from _expect(reader, self.before)
            yield from reader.space()
            name = yield from reader.run(NAME_LETTERS)
            if self.numbered_ids:
                name = name.removeprefix("functions.").rpartition(":")[0]
            if name not in tools:
                raise MalformedError
            yield from _expect(reader, self.middle)
            calls.append(Call(name, (yield from self.read_arguments(reader, tools[name]))))
            yield from _expect(reader, self.after)
            if not self.closer:
                return calls
            yield from reader.space()
            if not (yield from reader.has_more()) or (yield from _read_mark(reader, self.closer)):
                return calls
            yield from _expect(reader, self.between)

    def read_arguments(self, reader: Reader, tool: Tool) -> Wait[dict[str, Any]]:
        yield from reader.space()
        return as_call({"name": tool.name, "arguments": (yield from reader.json())}).arguments

    def arguments(self, rules: Rules, tool: Tool) -> str:
        return rules.arguments(tool)

    def rest(self, rules: Rules, tools: Tools, several: bool) -> str:
        prefix, number = ("functions.", "/:[0-9]{1,4}/") if self.numbered_ids else ("", "")
        tails = {
            name: rules.add(
                f"{number} {optional(self.middle)} {self.arguments(rules, tool)} "
                f"{optional(self.after)}"
            )
            for name, tool in tools.items()
        }

        def call(before: str) -> str:
            """One literal up to the name, or the lexer would take its start for the closer's."""
            heads = {name: literal(before + self.before + prefix + name) for name in tools}
            return either([f"{heads[name]} {tails[name]}" for name in tools])

        between = self.between if self.closer else self.between + self.openers[0] + self.lead
        more = f"{call(between)}*" if several else ""
        return f"{call('')} {more} {optional(self.closer)}"

    @property
    def can_write(self) -> bool:
        return not self.numbered_ids

    def write(self, calls: list[Call]) -> str:
        each = self.between.join(map(self._written, calls))
        return f"{self.openers[0]}{self.lead}{each}{self.closer}"

    def _written(self, call: Call) -> str:
        arguments = self.write_arguments(call.arguments)
        return self.before + call.name + self.middle + arguments + self.after

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Keyed(Sections):
    """Each argument has tags. Strings are raw text, so only a schema can tell 12 from "12"."""

    tags: Tags

    @property
    def marks(self) -> tuple[str, ...]:
        return (*super().marks, self.tags.before_key, self.tags.after_key, self.tags.end)

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        tags = self.tags
        return tags.between.join(
            tags.before_key + key + tags.after_key + self.write_value(value) + tags.gap
            for key, value in arguments.items()
        )

    def write_value(self, value: Any) -> str:
        tags = self.tags
        if isinstance(value, str):
            return tags.before_text + value + tags.end
        return tags.before_json + json.dumps(value, ensure_ascii=False) + tags.after_json

    def read_arguments(self, reader: Reader, tool: Tool) -> Wait[dict[str, Any]]:
        arguments, tags = dict[str, Any](), self.tags
        while (yield from _read_mark(reader, tags.before_key)):
            key, found = yield from reader.until(_WORDS.findall(tags.after_key)[0])
            reader.at -= len(found or "")
            yield from _expect(reader, tags.after_key)
            said = (yield from reader.until('">'))[0] if tags.says_type else ""
            text, is_closed = yield from reader.until(tags.end)
            if not is_closed or key in arguments:
                raise MalformedError
            arguments[key] = text if said == "true" else typed(text, tool.parameters, key)
        return arguments

    def arguments(self, rules: Rules, tool: Tool) -> str:
        return parameters_rule(rules, tool, self.tags)


_KEY = re.compile(r"[^\s=:,(){}\[\]<]*")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_PYTHON_PART = re.compile(rf"{_STRING}|'(?:[^'\\]|\\.)*+'|[^\"']", re.DOTALL)
_QUOTE = '<|"|>'
_GEMMA_PART = re.compile(
    rf"{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}|{_STRING}|(?<=[{{,])\s*([^\s\"<:,{{}}\[\]]+)\s*(?=:)"
    r"|\bNone\b",  # which its template writes for a null
    re.DOTALL,
)


class Python(Keyed):
    """[name(key='value', other=[1, 2]), ...]"""

    def write_value(self, value: Any) -> str:
        is_word = value is None or isinstance(value, bool)
        return repr(value) if is_word else json.dumps(value, ensure_ascii=False)

    def read_arguments(self, reader: Reader, tool: Tool) -> Wait[dict[str, Any]]:
        arguments: dict[str, Any] = {}
        while True:
            yield from reader.space()
            if not (key := (yield from reader.run(_KEY))):
                return arguments
            yield from _expect(reader, "=")
            text = (yield from _read_expression(reader)).strip()
            if text.startswith("'"):  # some of its templates do not escape a line break
                text = text.replace("\n", "\\n")
            arguments[key] = denoted(text, "'\"")
            yield from reader.takes(",")


def _read_expression(reader: Reader) -> Wait[str]:
    """Up to a comma or a closing bracket that is not its own."""
    start, depth = reader.at, 0
    while True:
        if not (part := _PYTHON_PART.match(reader.text, reader.at)):
            if reader.ended:
                raise MalformedError
            yield
        elif not depth and part[0] in ",)":
            return reader.text[start : reader.at]
        else:
            depth += (part[0] in "([{") - (part[0] in ")]}")
            reader.at = part.end()


class Gemma(Keyed):
    """call:name{key:<|"|>text<|"|>,other:[1,2]}"""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        def as_json(part: re.Match[str]) -> str:
            if part.lastindex is None:
                return "null" if part[0] == "None" else part[0]
            return json.dumps(part[part.lastindex])

        yield from _expect(reader, self.before)
        name = yield from reader.run(NAME_LETTERS)
        text, _ = yield from reader.until(self.after[1:])
        return [as_call({"name": name, "arguments": parse_json(_GEMMA_PART.sub(as_json, text))})]


class Lines(Sections):
    """<tool_calls>, and an object with a name and arguments on each line."""

    def read(self, reader: Reader, tools: Tools) -> Wait[list[Call]]:
        calls = []
        while (yield from _read_mark(reader, "{")):
            reader.at -= 1
            calls.append(as_call((yield from reader.json())))
        if not calls:
            raise MalformedError
        yield from read_closer(reader, self.closer.strip())
        return calls


def _deepseek(words: str) -> str:
    return f"<{_BAR}tool{_GAP}{words.replace(' ', _GAP)}{_BAR}>"


_DEEPSEEK = Sections(
    openers=(_deepseek("calls begin"),),
    before=_deepseek("call begin"),
    middle=_deepseek("sep"),
    after=_deepseek("call end"),
    closer=_deepseek("calls end"),
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    before=f"{_DEEPSEEK.before}function{_DEEPSEEK.middle}",
    middle="\n```json\n",
    after=f"\n```{_DEEPSEEK.after}",
    between="\n",
)
KIMI = Sections(
    openers=("<|tool_calls_section_begin|>",),
    before="<|tool_call_begin|>",
    middle="<|tool_call_argument_begin|>",
    after="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
    numbered_ids=True,
)
_MINIMAX_LINES = Lines(
    openers=("<tool_calls>",),
    lead="\n",
    before='{"name": "',
    middle='", "arguments": ',
    after="}",
    between="\n",
    closer="\n</tool_calls>",
)


def _invoking(section: str, mark: str, tags: Tags) -> Sections:
    return Keyed(
        openers=(f"<{section}>",),
        lead="\n",
        before=f'<{mark}invoke name="',
        middle='">\n',
        after=f"</{mark}invoke>",
        between="\n",
        closer=f"\n</{section}>",
        tags=tags,
    )


def _hunyuan(suffix: str) -> Sections:
    between_tags = f"</arg_key{suffix}>\n<arg_value{suffix}>"
    return Keyed(
        openers=(f"<tool_calls{suffix}>",),
        lead="\n",
        before=f"<tool_call{suffix}>",
        middle=f"<tool_sep{suffix}>\n",
        after=f"</tool_call{suffix}>",
        between="\n",
        closer=f"\n</tool_calls{suffix}>",
        tags=Tags(f"<arg_key{suffix}>", between_tags, f"</arg_value{suffix}>", "\n"),
    )


_DSML_TAGS = Tags(
    f'<{DSML}parameter name="', '" string="', f"</{DSML}parameter>", "\n", says_type=True
)
_GLM = Keyed(
    openers=("<tool_call>",),
    middle="\n",
    after="</tool_call>",
    between="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n"),
)
GLM_UNSPACED = replace(
    _GLM, middle="", between="", tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "")
)
_SEED = Keyed(
    openers=("<seed:tool_call>",),
    lead="\n",
    before="<function=",
    middle=">\n",
    after="</function>\n</seed:tool_call>",
    between="\n",
    tags=Tags("<parameter=", ">", "</parameter>", "\n"),
)
PYTHON = Python(
    openers=("<|tool_call_start|>",),
    lead="[",
    middle="(",
    after=")",
    between=", ",
    closer="]<|tool_call_end|>",
    tags=Tags("", "=", "", "", ", "),
)
GEMMA = Gemma(
    openers=("<|tool_call>",),
    before="call:",
    middle="{",
    after="}<tool_call|>",
    tags=Tags("", ":", _QUOTE, "", ",", quote=_QUOTE, is_sorted=True),
)

FORMS = (
    _DEEPSEEK,
    _DEEPSEEK_FENCED,
    *(_invoking(f"{DSML}{word}_calls", DSML, _DSML_TAGS) for word in ("function", "tool")),
    KIMI,
    _MINIMAX_LINES,
    _invoking("minimax:tool_call", "", Tags('<parameter name="', '">', "</parameter>", "\n")),
    _GLM,
    _hunyuan(""),  # Hy3's preview
    _hunyuan(":opensource"),
    _SEED,
    GEMMA,
    PYTHON,
)
