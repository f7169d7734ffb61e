"""From a chat's messages to the text of its prompt, and where in a reply that text ends."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import Any

from pipeline.errors import InputError

from . import harmony
from .chat_template import Message, Messages, Variables, copy_messages
from .efforts import Efforts
from .image_parts import ImageError, ImageMarks, has_images, placed, render_with_parts, with_marks
from .interface import Tokenizer, check_unicode
from .thinking import THINKING_TAGS, Thinking
from .vocabulary import AS_TEXT, any_of, is_tag, looks_like_control

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # of clients, and of templates
_PLACE = secrets.token_hex(16)  # goes through a template, to find a place in what it writes
Check = Callable[[str], object]  # may refuse a text that is too long
Adapt = Callable[[list[Message]], list[Message]]
Render = Callable[[list[Message], Variables], str]
# Rare letters first. Neither JSON nor `repr` escapes them.
_MARKERS = range(0x3400, 0xA000), range(0x20000, 0x2A6D0)
_BRACKETS = "<["
# Most of Gemma 4's templates end the model's turn after a text, and go on with it all the same.
_EARLY_END = re.compile(r"<turn\|>\n(?=<\|tool_call>|<\|channel>)")


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered chat, and the part of the reply in which its text ends."""

    text: str  # for `Tokenizer.encode_chat`
    thinking: Thinking
    answering: bool = False  # the reply begins inside the answer, after any reasoning
    begun: str = ""  # what the prompt already holds of the answer, or else of the reasoning
    images: tuple[tuple[int, Any], ...] = ()  # each after the offset of its placeholder in `text`


class ChatFormat:
    """One model's template, with what it takes to make every message count."""

    def __init__(
        self, tokenizer: Tokenizer, check: Check, marks: ImageMarks | str = "the model cannot see"
    ) -> None:
        """`marks` is for a model that takes images. Any other has the reason why it does not."""
        self._marks = None if isinstance(marks, str) else marks
        self._why_blind = marks if isinstance(marks, str) else ""
        self._tokenizer = tokenizer
        self._check = check
        self._channels = harmony.has_channels(tokenizer)

    def prompt(
        self, messages: Messages, variables: Variables, adapt: Adapt = list, continues: bool = True
    ) -> ChatPrompt:
        """`continues` goes on with an assistant's last message. `adapt` may add control tokens."""
        messages, images = with_marks(messages)
        if images and not self._marks:
            raise ImageError(self._why_blind)
        chat = [self._with_thought(message) for message in copy_messages(messages)]
        wants_none = variables.get("reasoning_effort") == "none"
        variables = self._with_switches(variables)
        if continues and chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls"):
            prompt = self._continued(chat, variables, adapt)
        else:
            prompt = self._new_turn(chat, variables, adapt)
        if variables.get("enable_thinking") is False and not prompt.answering:
            prompt = self._past_thinking(prompt, variables, wants_none)
        if images and self._marks:
            text, found = placed(prompt.text, images, self._marks.placeholder)
            return replace(prompt, text=text, images=found)
        return prompt

    def _new_turn(self, chat: list[Message], variables: Variables, adapt: Adapt) -> ChatPrompt:
        def render(chat: list[Message], variables: Variables) -> str:
            return self._render(adapt(chat), True, variables)

        text = self._quoting.render(render, chat, variables, self._check)
        return ChatPrompt(text, self._thinking_after(text))

    def _continued(self, chat: list[Message], variables: Variables, adapt: Adapt) -> ChatPrompt:
        *earlier, last = chat
        content, thinking = last["content"], self._thinking_after("")
        if content.lstrip().startswith(thinking.opener) and thinking.closer not in content:
            last = last | {"content": content.lstrip().removeprefix(thinking.opener)}
        elif not content and thinking.expected and last.get("reasoning_content"):
            last = last | {"content": last["reasoning_content"]}
        elif content or not earlier:
            return self._in_answer(chat, variables, adapt)
        else:
            return self._new_turn(earlier, variables, adapt)

        def render(chat: list[Message], variables: Variables) -> str:
            text, thought = self._render(adapt(chat[:-1]), True, variables), chat[-1]["content"]
            if self._thinking_after(text).opened:
                return text + str(thought).lstrip("\n")
            return text + thinking.begin(str(thought))

        text = self._quoting.render(render, [*earlier, last], variables, self._check)
        return ChatPrompt(text, replace(thinking, opened=True), begun=last["content"].strip())

    def _in_answer(self, chat: list[Message], variables: Variables, adapt: Adapt) -> ChatPrompt:
        def render(chat: list[Message], variables: Variables) -> str:
            last = chat[-1] | {"content": f"{chat[-1]['content']}{_PLACE} "}
            return self._render(adapt([*chat[:-1], last]), False, variables)

        whole = self._quoting.render(render, chat, variables, self._check)
        text, found, rest = whole.partition(_PLACE)
        if not found:
            raise InputError("the model's chat template leaves out an assistant's last message")
        thinking, begun = self._thinking_after(""), chat[-1]["content"]
        if begun.lstrip().startswith(thinking.opener):
            begun = begun.partition(thinking.closer)[2].lstrip()
        if begun.strip() and not rest.startswith(" "):  # the template trims what it is given
            text, begun = text.rstrip(), begun.rstrip()
        return ChatPrompt(text, replace(thinking, expected=False), True, begun)

    def _past_thinking(
        self, prompt: ChatPrompt, variables: Variables, wants_none: bool
    ) -> ChatPrompt:
        """Many models that think have no switch for it, so the prompt closes the block."""
        text, thinking = prompt.text, prompt.thinking
        closed = replace(thinking, opened=False, expected=False)
        if self._channels:
            has_tools = bool(variables.get("tools"))
            if thinking.opened or has_tools:  # a call has a header of its own
                text += thinking.closer if thinking.opened else thinking.opener + thinking.closer
            ending = "" if has_tools else harmony.ANSWER_HEADER
            return ChatPrompt(text + ending, closed, answering=not has_tools)
        empty = thinking.opener + thinking.closer
        is_tight = empty in self._tokenizer.template_source  # as the model saw it in training
        if thinking.opened:
            ending = thinking.closer if is_tight else f"\n{thinking.closer}\n\n"
            return ChatPrompt(text + ending, closed)
        if wants_none and thinking.expected and self._has_no_switch:
            block = empty if is_tight else f"{thinking.opener}\n\n{thinking.closer}\n\n"
            return ChatPrompt(text + block, closed)
        return prompt

    def _thinking_after(self, text: str) -> Thinking:
        return harmony.ANALYSIS if self._channels else Thinking.after(self._tokenizer, text)

    def _with_thought(self, message: Message) -> Message:
        """Earlier reasoning, under each name that a template may read."""
        if message["role"] != "assistant":
            return message
        if self._channels:
            message = harmony.as_answer(message)
        thought = next(filter(None, map(message.get, THOUGHT_KEYS)), None)
        if not isinstance(thought, str):
            return message
        if self._channels and message.get("tool_calls") and message["content"]:
            # Its template takes either for the analysis before a call, and refuses both at once.
            message, thought = message | {"content": ""}, f"{thought}\n\n{message['content']}"
        return message | dict.fromkeys(THOUGHT_KEYS, thought)

    def _with_switches(self, variables: Variables) -> Variables:
        """An effort, or either switch, sets the switches that were not given."""
        effort = variables.get("reasoning_effort")
        given = [variables.get(name) for name in ("enable_thinking", "thinking")]
        given += [effort != "none"] if effort else []
        thinks = next((one for one in given if isinstance(one, bool)), None)
        if thinks is None:
            return variables
        if self._channels and (effort or not thinks):
            variables = {**variables, "reasoning_effort": harmony.effort(str(effort or "none"))}
        elif not self._channels and (effort := self._efforts.chosen(effort, thinks)):
            variables = {**variables, "reasoning_effort": effort}
        return {"enable_thinking": thinks, "thinking": thinks, **variables}

    def _render(self, chat: list[Message], new_turn: bool, variables: Variables) -> str:
        if any(message["role"] == "system" for message in chat):
            chat = self._with_systems_placed(chat)
        if self._wants_thought_in_content:
            chat = list(map(_with_thought_in_content, chat))
        try:
            text = self._through_template(chat, new_turn, variables)
        except InputError:
            if (alternating := _alternating(chat)) == chat:
                raise
            text = self._through_template(alternating, new_turn, variables)
        if "<turn|>" in self._tokenizer.vocabulary.added.ids:
            return _EARLY_END.sub("", text)
        return harmony.with_developers(text) if self._channels else text

    def _through_template(self, chat: list[Message], new_turn: bool, variables: Variables) -> str:
        def render(chat: list[Message]) -> str:
            return self._tokenizer.render_chat(chat, new_turn, variables)

        def in_parts(message: Message) -> bool:
            is_usual = message["role"] == "user" and has_images(message)
            return self._needs_parts or (is_usual and self._takes_image_parts)

        if not (self._marks or self._needs_parts):
            return render(chat)
        return render_with_parts(render, chat, in_parts, self._marks)

    @cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's template writes nothing of a content that is a string."""
        parts = [{"type": "text", "text": _PLACE}]
        return _PLACE not in self._user_turn(_PLACE) and _PLACE in self._user_turn(parts)

    @cached_property
    def _takes_image_parts(self) -> bool:
        text = self._user_turn([{"type": "image"}, {"type": "text", "text": _PLACE}])
        return bool(self._marks and text.count(self._marks.placeholder) == text.count(_PLACE) == 1)

    def _user_turn(self, content: object) -> str:
        try:
            return self._tokenizer.render_chat([{"role": "user", "content": content}])
        except InputError:
            return ""

    def _with_systems_placed(self, chat: list[Message]) -> list[Message]:
        """A system message that the template would drop or refuse stays in its place, as a user's.

        It joins a neighbour, since roles may have to alternate.
        """
        takes_first, takes_later = self._takes_systems
        result: list[Message] = []
        joins = False  # the last of `result` was a system message
        for index, message in enumerate(chat):
            moved = message["role"] == "system" and not (takes_later if index else takes_first)
            if moved and self._channels:
                result.append(harmony.as_developers(message))
                continue
            role = "user" if moved else message["role"]
            if (moved or joins) and result and role == result[-1]["role"] == "user":
                content = f"{result[-1]['content']}\n\n{message['content']}"
                result[-1] = result[-1] | {"content": content}
            else:
                result.append(message | {"role": role})
            joins = moved
        return result

    @cached_property
    def _takes_systems(self) -> tuple[bool, bool]:
        """Whether the template writes a system message that comes first, and one that is later."""
        first = ["system", "user"]
        later = ["system", "user", "assistant", "system", "user"]
        return self._probe(first).count(_PLACE) > 0, self._probe(later).count(_PLACE) > 1

    @cached_property
    def _has_no_switch(self) -> bool:
        """Whether the template knows of thinking, and has no switch for it."""
        on, off = (
            self._probe(["user"], enable_thinking=one, thinking=one) for one in (True, False)
        )
        knows = self._tokenizer.template_mentions(self._thinking_after("").closer)
        return on == off and knows and not self._efforts.off

    @cached_property
    def _efforts(self) -> Efforts:
        return Efforts(partial(self._probe, ["user"]))

    @cached_property
    def _wants_thought_in_content(self) -> bool:
        """Some of Mistral's templates take reasoning only as a part of a message's content."""
        source = self._tokenizer.template_source
        return "[THINK]" in source and "reasoning_content" not in source

    def _probe(self, roles: list[str], **variables: object) -> str:
        chat = [
            {"role": role, "content": f"{index} {_PLACE if role == 'system' else role}"}
            for index, role in enumerate(roles)
        ]
        try:
            return self._through_template(chat, True, variables)
        except InputError:
            return ""

    @cached_property
    def _quoting(self) -> "_Quoting":
        return _Quoting(self._tokenizer, [self._marks.placeholder] if self._marks else [])


def _with_thought_in_content(message: Message) -> Message:
    if message["role"] != "assistant" or not (thought := message.get("reasoning_content")):
        return message
    return message | {"content": f"[THINK]{thought}[/THINK]{message['content']}"}


def _alternating(chat: list[Message]) -> list[Message]:
    """For a template that insists on a user's turn and then an assistant's, as agents do not.

    Some also insist that each of the assistant's has reasoning.
    """
    result: list[Message] = []
    for message in chat:
        role, before = message["role"], result[-1]["role"] if result else "system"
        if role == before and role in ("user", "assistant") and "tool_calls" not in result[-1]:
            texts = result.pop()["content"], message["content"]
            message = message | {"content": "\n\n".join(filter(None, texts))}
        elif role == "user" and before.startswith("tool"):
            result.append({"role": "assistant", "content": "..."})
        elif role == "assistant" and before == "system":
            result.append({"role": "user", "content": "..."})
        result.append({"reasoning_content": ""} | message if role == "assistant" else message)
    return result


class _Quoting:
    """Renders a chat so that only the template, and no message, can write a control token.

    A template sees the messages as they are. It is then run again with a marker after the first
    letter of anything in them that could begin such a token's name. If both texts hold the same
    control tokens, the template wrote them all. If not, the second is used, where the markers say
    which it did.
    """

    def __init__(self, tokenizer: Tokenizer, placeholders: list[str]) -> None:
        control = set(placeholders)
        printed: set[str] = set()  # tags that are tokens too, but in a tool's result
        for token, entry in tokenizer.vocabulary.added.entries.items():
            name = entry.content
            if entry.special or token in tokenizer.end_tokens or looks_like_control(name):
                control.add(name)
            elif is_tag(name) and tokenizer.template_mentions(name):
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
            "": printed | {tag for tag in thinking if not self._names.search(tag)},
        }
        rests = "|".join(_with_markers(name[1:]) for name in names)
        self._needless = re.compile(f"{AS_TEXT}(?!{rests})")

    def render(
        self, render: Render, messages: list[Message], variables: Variables, check: Check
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
