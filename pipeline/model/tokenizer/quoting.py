"""Keeps the names of control tokens in a chat's messages from becoming those tokens.

A template sees the messages as they are. It is then run again with a marker after the first
letter of anything in them that could begin such a name. If both texts hold the same control
tokens, the template wrote them all. If not, the second is used, where the markers say which it did.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from pipeline.errors import InputError
from pipeline.model.tokenizer.added_tokens import AS_TEXT, any_of, is_tag, looks_like_control
from pipeline.model.tokenizer.interface import Tokenizer, check_unicode
from pipeline.model.tokenizer.thinking import THINKING_TAGS

Message = dict[str, Any]
Render = Callable[[list[Message], Mapping[str, Any]], str]  # of messages and variables

_MARKERS = range(0x20000, 0x2A6D0)  # rare letters, which neither JSON nor `repr` escapes
_BRACKETS = "<["


class Quoting:
    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.template_source
        control: set[str] = set()
        printed: set[str] = set()  # tags that are tokens too, but in a tool's result
        for token, entry in tokenizer.vocabulary.added.entries.items():
            name = entry.content
            if entry.special or token in tokenizer.end_tokens or looks_like_control(name):
                control.add(name)
            elif is_tag(name) and name in source:
                # Clients that write their own prompts for tools need <tool_call> and its kin.
                (printed if re.search("think|tool", name, re.IGNORECASE) else control).add(name)
        names = {name for name in control | printed if len(name) > 1 and name.strip()}
        self._names = re.compile(any_of(names))

        # Each bracket is marked, since a template may join the parts of a name by dropping text.
        brackets = {name[0] for name in names if name[0] in _BRACKETS}
        start = any_of(brackets | {name for name in names if name[0] not in brackets})
        thinking = {tag for tags in THINKING_TAGS for tag in tags}  # which templates look for
        kept = {"tool": set(), "assistant": printed | thinking, "": printed | (thinking - names)}
        self._starts = {
            role: re.compile(f"(?={start})(?!{any_of(whole)}).", re.DOTALL)
            for role, whole in kept.items()
        }
        rests = "|".join(_with_markers(name[1:]) for name in names)
        self._needless = re.compile(f"{AS_TEXT}(?!{rests})")

    def render(
        self,
        render: Render,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        check: Callable[[str], object],
    ) -> str:
        """Text for `Tokenizer.encode_chat`. `check` may refuse it before more work is done."""
        plain = render(list(messages), variables)
        check(plain)
        check_unicode(plain)
        letters = set(plain)
        marker = next((one for one in map(chr, _MARKERS) if one not in letters), None)
        if marker is None:
            raise InputError(f"the chat holds all {len(_MARKERS)} letters from U+20000 on")
        try:
            marked = [self._marked_message(message, marker) for message in messages]
            marked_variables = _marked(variables, self._starts[""], marker)
        except RecursionError:
            raise InputError("the chat's values are nested too deep") from None
        if marked == messages and marked_variables == variables:
            return plain
        text = render(marked, marked_variables)
        pairs = zip_longest(self._names.finditer(plain), self._names.finditer(text))
        if all(one and other and one[0] == other[0] for one, other in pairs):
            return plain
        check_unicode(text)
        text = text.replace(marker, AS_TEXT).replace(json.dumps(marker)[1:-1], AS_TEXT)
        return self._needless.sub("", text)

    def _marked_message(self, message: Message, marker: str) -> Message:
        starts = self._starts.get(message["role"], self._starts[""])
        return {**_marked(message, starts, marker), "role": message["role"]}


def _marked(value: Any, starts: re.Pattern[str], marker: str) -> Any:
    if isinstance(value, str):
        return starts.sub(rf"\g<0>{marker}", value)
    if isinstance(value, Mapping):
        return {_marked(k, starts, marker): _marked(v, starts, marker) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_marked(item, starts, marker) for item in value]
    return value


def _with_markers(text: str) -> str:
    """A pattern for the text, with or without a marker after each of its brackets."""
    return re.sub(r"<|\[", rf"\g<0>{AS_TEXT}?", re.escape(text))
