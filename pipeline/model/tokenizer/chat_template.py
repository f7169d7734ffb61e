"""Renders a model's chat template in Jinja's sandbox, with the names that transformers offers."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pipeline.errors import InputError

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]  # as a caller gives them
Variables = Mapping[str, Any]  # for the template to read: `tools`, `enable_thinking` and the like


class ChatTemplate:
    """A model's Jinja chat template.

    Nothing is checked before the first chat, so a broken template leaves raw text usable.
    """

    def __init__(self, sources: Mapping[str, object], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources  # by name, as the model's files hold them; "default" is for chat
        self._special_tokens = special_tokens  # such as {"bos_token": "<s>"}
        self._compiled: dict[str, jinja2.Template] = {}

    @cached_property
    def source(self) -> str:
        """The default template's text, or none if it is not text."""
        source = self._sources.get("default")
        return _text(source, "replace") if isinstance(source, str | bytes) else ""

    def mentions(self, name: str) -> bool:
        """Whether it may write this token. Hy3's makes `<think:opensource>` of `<think{}>`."""
        return name in self.source or re.sub(r":\w+", "{}", name) in self.source

    def render(
        self, messages: Messages, add_generation_prompt: bool, variables: Variables | None = None
    ) -> str:
        copies, variables = copy_messages(messages, has_parts=True), variables or {}
        uses_tools = variables.get("tools") or any(one.get("tool_calls") for one in copies)
        name = "tool_use" if uses_tools and "tool_use" in self._sources else "default"
        if name not in self._compiled:
            self._compiled[name] = self._compile(name)
        no_tools: list[Any] | None = [] if name == "tool_use" else None
        defaults = {"tools": no_tools, "documents": None}
        try:
            return self._compiled[name].render(
                {**defaults, **variables, **self._special_tokens},
                messages=copies,
                add_generation_prompt=add_generation_prompt,
            )
        except _RefusalError as error:
            raise InputError(f"the model's chat template refuses this chat: {error}") from error
        except Exception as error:  # a template is a program, and can raise anything
            raise _broken(f"{type(error).__name__}: {error}") from error

    def _compile(self, name: str) -> jinja2.Template:
        if name not in self._sources:
            raise _broken(f"none is named 'default' among {', '.join(self._sources)}")
        source = self._sources[name]
        if not isinstance(source, str | bytes):
            raise _broken(f"it is a {type(source).__name__}, not text")
        if re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", text := _text(source, "replace")):
            raise _broken(f"it is only a name, {text!r:.40}, for a format built into llama.cpp")
        try:
            environment = _environment()
            return environment.from_string(_OwnLists().visit(environment.parse(_text(source))))
        except jinja2.TemplateSyntaxError as error:
            raise _broken(f"line {error.lineno}: {error.message}") from error
        except Exception as error:  # not UTF-8, or more than Python's own compiler takes
            raise _broken(f"{type(error).__name__}: {error}") from error


def _text(source: str | bytes, errors: str = "strict") -> str:
    """A converter that copies a template's file into a GGUF copies its byte-order mark too."""
    data = source.encode(errors=errors) if isinstance(source, str) else source
    return data.decode(json.detect_encoding(data), errors)


def _broken(cause: str) -> InputError:
    return InputError(f"the model's chat template failed ({cause}); --raw runs without it")


def copy_messages(messages: Messages, has_parts: bool = False) -> list[Message]:
    """Plain dictionaries, so that a template reaches no method of the caller's objects."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("a chat must be a list of one or more messages")
    for index, message in enumerate(messages):
        for key in ("role", "content"):
            kinds = (str, list) if has_parts and key == "content" else str
            if not isinstance(message, Mapping) or not isinstance(message.get(key), kinds):
                raise InputError(f"chat message {index} needs a '{key}' that is a string")
    return [dict(message) for message in messages]


class _OwnList(list[Any]):
    """A template's own `[]`. Some written for llama.cpp, as Kimi's are, keep a queue in it."""


class _OwnLists(NodeTransformer):
    """Makes an `_OwnList` of each `[]` in a template."""

    def visit_List(self, node: nodes.List) -> nodes.Node:
        if node.items:
            return self.generic_visit(node)
        return nodes.Filter(node, "own_list", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template may change none of its caller's values."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue = type(obj) is _OwnList and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["own_list"] = _OwnList
    environment.filters["tojson"] = _to_json
    environment.filters["json_or_text"] = _json_or_text
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training; here it just renders them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _RefusalError(Exception):
    """The template itself objects, for instance to roles that do not alternate."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _json_or_text(text: str) -> Any:
    """The value that the text denotes, unless an escape in it could begin a token's name."""
    try:
        return text if re.search(r"\\u00(5b|3c)", text, re.IGNORECASE) else json.loads(text)
    except (ValueError, RecursionError):
        return text
