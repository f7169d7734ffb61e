"""gpt-oss's replies: messages whose headers name a channel, and for a call its function."""

import re
from collections.abc import Callable

from .forms import Form
from .reader import MalformedError, Reader, Wait
from .rules import ANY_TEXT, Rules, either, literal
from .tools import Call, Tools

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]*)")
_ENDS = ("<|end|>", "<|start|>")
_LONGEST_HEADER = 64

Sink = Callable[[str], None]


class Channels(Form):
    def calls(self, rules: Rules, tools: Tools, several: bool) -> str:
        between = f'{rules.mark("<|constrain|>")} "json" {rules.mark("<|message|>")}'
        heads = {name: literal(f"commentary to=functions.{name} ") for name in tools}
        named = [f"{heads[name]} {between} {rules.arguments(tools[name])}" for name in tools]
        return f"{rules.mark('<|channel|>')} {either(named)}"


HARMONY = Channels(
    sign=r'to=functions\.NAME.{0,64}<\|message\|>\{"KEY":"VALUE"\}<\|call\|>', openers=()
)


def header(rules: Rules, channel: str) -> str:
    return f"{rules.mark('<|channel|>')} {literal(channel)} {rules.mark('<|message|>')}"


def analysis(rules: Rules) -> str:
    text = rules.add(f"{ANY_TEXT} {either([literal(end) for end in _ENDS])}", lazy=True)
    return f'({header(rules, "analysis")} {text} {rules.mark("<|start|>")} "assistant")?'


def read_channels(
    reader: Reader,
    reasoning: Sink,
    content: Sink,
    called: Callable[[list[Call]], None],
    is_json: bool,
) -> Wait[None]:
    """`called` raises MalformedError for a call that it does not take."""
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
