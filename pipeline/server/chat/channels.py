"""gpt-oss's replies: messages whose headers name a channel, and for a call its function."""

import re
from collections.abc import Callable

from pipeline.server.protocol.tools import Call, Tools

from .forms import Form
from .reader import MalformedError, Reader, Wait
from .rules import ANY_TEXT, Rules, either, literal

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]*)")
_ENDS = ("<|end|>", "<|start|>")
_LONGEST_HEADER = 64

Sink = Callable[[str], None]


class Channels(Form):
    """gpt-oss's form of a call: a message whose header names the function."""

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


def header(rules: Rules, channel: str) -> str:
    return f"{rules.mark('<|channel|>')} {literal(channel)} {rules.mark('<|message|>')}"


def analysis(rules: Rules, opened: bool) -> str:
    text = rules.add(f"{ANY_TEXT} {either([literal(end) for end in _ENDS])}", lazy=True)
    rest = f'{text} {rules.mark("<|start|>")} "assistant"'
    return rest if opened else f"({header(rules, 'analysis')} {rest})?"


def next_message(rules: Rules) -> str:
    return f'{rules.mark("<|end|>")} {rules.mark("<|start|>")} "assistant"'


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
