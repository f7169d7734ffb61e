"""A request's prompt, the grammar of its reply, and what a parser should expect."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

from ...engine.grammar import SPACE, Grammar, GrammarError, check_schema, json_rule
from ...engine.prompts import Prepared
from ...engine.ring import Ring, prompts_of, tokenizer_of
from ...model.tokenizer import Tokenizer
from ...model.tokenizer.harmony import has_channels
from ...model.tokenizer.thinking import Thinking
from . import channels
from .checks import ChatError, optional
from .dialect import Dialect, find_dialect
from .messages import read_messages
from .reply import Expectation, ReplyParser
from .rules import ANY_TEXT, Rules, either, literal, moved
from .tools import Schema, read_format, read_offer

_OURS = ("messages", "tools", "add_generation_prompt")  # of a template's variables

_dialects: weakref.WeakKeyDictionary[Ring, Dialect | str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Chat:
    prompt: Prepared
    expected: Expectation

    def parser(self) -> ReplyParser:
        return ReplyParser(self.expected)


def prepare(
    ring: Ring,
    messages: Any,
    tools: Any = None,
    tool_choice: Any = None,
    response_format: Any = None,
    *,
    parallel_tool_calls: Any = None,
    template_kwargs: Any = None,
) -> Chat:
    """From the values of a request's body, unchecked. It may take a second, and starts no rank."""
    tokenizer, chat = tokenizer_of(ring), read_messages(messages)
    offer = read_offer(tools, tool_choice, parallel_tool_calls)
    schema, variables = read_format(response_format), _read_variables(template_kwargs)
    if not tokenizer.has_chat_template:
        raise ChatError("the model has no chat template; use /v1/completions", "messages")
    form = None
    if offer.tools or any("tool_calls" in message for message in chat):
        dialect = _dialect_of(ring, "tools" if offer.tools else "messages")
        chat, form = dialect.adapt(chat), dialect.form if offer.tools else None
    if offer.tools:
        variables["tools"] = [tool.for_template() for tool in offer.tools.values()]
    text = tokenizer.render_chat(chat, variables=variables)
    tokens = prompts_of(ring).encode_rendered(text)

    thinking = None if has_channels(tokenizer) else Thinking.after(tokenizer, text)
    expected = Expectation(thinking, offer, form, is_json=schema is not None)
    shown = _shown(tokenizer, expected)
    grammar = _grammar(ring, expected, schema, shown)
    return Chat(Prepared(tokens, True, grammar, shown, penalises_reply=True), expected)


def prepare_text(ring: Ring, prompt: Any, *, response_format: Any = None) -> Prepared:
    """Text or token ids, to be continued with no template."""
    try:
        prepared = prompts_of(ring).prepare(prompt, True, read_format(response_format))
    except GrammarError as error:
        raise ChatError(str(error), "response_format") from None
    return replace(prepared, penalises_reply=True)


def _read_variables(value: Any) -> dict[str, Any]:
    variables: dict[str, Any] = dict(optional(value, {}, "chat_template_kwargs"))
    for name in _OURS:
        if name in variables:
            raise ChatError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    return variables


def _dialect_of(ring: Ring, param: str) -> Dialect:
    if ring not in _dialects:
        _dialects[ring] = find_dialect(tokenizer_of(ring))
    if isinstance(dialect := _dialects[ring], str):
        raise ChatError(dialect, param)
    return dialect


def _shown(tokenizer: Tokenizer, expected: Expectation) -> frozenset[int]:
    """The control tokens that the parser has to see."""
    thinking, form = expected.thinking, expected.form
    names = [thinking.opener, thinking.closer] if thinking else []
    names += [*form.openers, *form.inner_marks] if form else []
    tokens = [tokenizer.vocabulary.added_id(name) for name in names]
    return frozenset(one for one in tokens if one is not None and not tokenizer.token_bytes(one))


def _grammar(
    ring: Ring, expected: Expectation, schema: Schema | None, shown: frozenset[int]
) -> Grammar | None:
    offer, grammars = expected.offer, prompts_of(ring).grammars
    strict = any(tool.strict for tool in offer.callable.values())
    if schema is None and not (expected.form and (offer.must_call or strict or not offer.several)):
        return None
    param = "response_format"
    try:
        if schema is not None and expected.form:  # alone first, to tell which is at fault
            grammars.compile(f"start: {json_rule(schema)}", shown)
        param = "tools" if expected.form else param
        for tool in offer.callable.values():
            check_schema(tool.parameters)
        rules = Rules(tokenizer_of(ring), offer.must_call or schema is not None)
        return grammars.compile(rules.lark(_reply(rules, expected, schema)), shown)
    except GrammarError as error:
        raise ChatError(f"{param}: {error}", param) from None


def _reply(rules: Rules, expected: Expectation, schema: Schema | None) -> str:
    thinking, offer, form = expected.thinking, expected.offer, expected.form
    free = schema is None and not offer.must_call  # the answer may be any text
    answers = []
    if form and form.bare and schema is not None and not offer.must_call:
        schema = _or_a_bare_call(rules, expected, schema)
    elif form:
        write = form.calls_after_text if free and thinking else form.calls
        answers.append(write(rules, offer.callable, offer.several))
    if not offer.must_call:
        content = ANY_TEXT if schema is None else rules.add(json_rule(schema))
        answers.append(content if thinking else f"{channels.header(rules, 'final')} {content}")
    answer = rules.add(either(answers))
    if not thinking:
        return f"{channels.analysis(rules)} {answer}"

    space = "" if free else f"{SPACE}? "  # free text has its own
    direct = answer if offer.must_call else space + answer
    if not thinking.opened and not thinking.expected:
        return direct
    thought = rules.add(f"{ANY_TEXT} {literal(thinking.closer)}", lazy=True)
    if thinking.opened:
        return f"{thought} {space}{answer}"
    opener = space + rules.mark(thinking.opener)
    if free:
        opener = rules.add(f"{SPACE}? {literal(thinking.opener)}", lazy=True)
    return f"{opener} {thought} {space}{answer} | {direct}"


def _or_a_bare_call(rules: Rules, expected: Expectation, schema: Schema) -> Schema:
    """Both begin with a brace, so one schema has to hold them."""
    choices = [moved(schema, "#/anyOf/0")]
    for tool in expected.offer.callable.values():
        arguments = moved(rules.schema(tool), f"#/anyOf/{len(choices)}/properties/parameters")
        parts = {"name": {"const": tool.name}, "parameters": arguments}
        closed = {"type": "object", "additionalProperties": False}
        choices.append(closed | {"properties": parts, "required": list(parts)})
    return {"anyOf": choices}
