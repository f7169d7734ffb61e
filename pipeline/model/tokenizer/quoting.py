"""Keeps the names of control tokens in a chat's messages from becoming those tokens.

A template sees the messages as they are. It is then run again with a marker after the first
letter of anything in them that could begin such a name. If both texts hold the same control
tokens, the template wrote them all. If not, the second is used, where the markers say which it did.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from pipeline.errors import InputError

from .added_tokens import AS_TEXT, any_of, is_tag, looks_like_control
from .interface import Tokenizer, check_unicode
from .thinking import THINKING_TAGS

Message = dict[str, Any]
Render = Callable[[list[Message], Mapping[str, Any]], str]  # of messages and variables

# Rare letters first. Neither JSON nor `repr` escapes them.
_MARKERS = range(0x3400, 0xA000), range(0x20000, 0x2A6D0)
_BRACKETS = "<["


class Quoting:
    """Renders a chat so that only the template, and no message, can write a control token."""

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
        self._brackets = {name[0] for name in names if name[0] in _BRACKETS}
        self._others = [name for name in names if name[0] not in _BRACKETS]
        thinking = {tag for tags in THINKING_TAGS for tag in tags}  # which templates look for
        self._kept = {  # unmarked, by role
            "tool": set(),
            "assistant": printed | thinking,
            "": printed | (thinking - names),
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
        marker = next((one for one in map(chr, chain(*_MARKERS)) if one not in letters), None)
        if marker is None:
            raise InputError("the chat holds every Chinese character, and one has to be free")
        try:
            marked = [self._marked_message(message, marker) for message in messages]
            marked_variables = self._marked(variables, self._kept[""], marker)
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
        kept = self._kept.get(message["role"], self._kept[""])
        return {**self._marked(message, kept, marker), "role": message["role"]}

    def _marked(self, value: Any, kept: set[str], marker: str) -> Any:
        if isinstance(value, Mapping):
            return dict(self._marked(list(value.items()), kept, marker))
        if isinstance(value, list | tuple):
            return [self._marked(item, kept, marker) for item in value]
        if isinstance(value, str):  # `re.sub` would take tens of bytes for each bracket
            for name in self._others:
                while name in value:  # it may overlap itself
                    value = value.replace(name, name[0] + marker + name[1:])
            for bracket in self._brackets:
                value = value.replace(bracket, bracket + marker)
            for tag in kept:
                value = value.replace(tag[0] + marker + tag[1:], tag)
        return value


def _with_markers(text: str) -> str:
    """A pattern for the text, with or without a marker after each of its brackets."""
    return re.sub(r"<|\[", rf"\g<0>{AS_TEXT}?", re.escape(text))
