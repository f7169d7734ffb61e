"""From a request's messages to a prompt, the grammar of its reply, and a parser for that reply."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pipeline.engine.api.engine import Engine
from pipeline.engine.output.grammar import SPACE, Grammar, GrammarError, check_schema, json_rule
from pipeline.engine.output.tasks import Prepared
from pipeline.model.tokenizer.chat_prompt import ChatPrompt
from pipeline.model.tokenizer.fill_in import fill_in_prompt, marks_of
from pipeline.model.tokenizer.harmony import has_channels
from pipeline.server.protocol import ChatRequest, TextRequest
from pipeline.server.protocol.chat import Schema
from pipeline.server.responses import ApiError

from .dialect import Dialect, find_dialect
from .forms import ANY_TEXT, Rules, analysis_rule, either, header_rule, literal
from .reply import Expectation, ReplyParser

_dialects: weakref.WeakKeyDictionary[Engine, Dialect] = weakref.WeakKeyDictionary()


class Chat(NamedTuple):
    """A chat that is ready to run: its prompt, and a maker of parsers for its replies."""

    prompt: Prepared
    parser: Callable[[], ReplyParser]


def render(engine: Engine, request: ChatRequest) -> tuple[ChatPrompt, Dialect | None]:
    """The text of a chat's prompt, and how its tools are called if it has any."""
    chat, tools, variables = (
        request.messages,
        request.tool_policy().tools,
        request.template_variables(),
    )
    if not engine.tokenizer.has_chat_template:
        raise _refusal("the model has no chat template; use /v1/completions", "messages")
    if not (tools or any("tool_calls" in message for message in chat)):
        return engine.prompts.chats.prompt(chat, variables, list, request.continues), None
    if not (dialect := _dialects.get(engine)):
        dialect = _dialects[engine] = find_dialect(engine.tokenizer)
    if tools and dialect.lists_tools:
        variables["tools"] = [tool.for_template() for tool in tools.values()]
    elif tools:
        chat = dialect.with_tools(chat, tools)
    text = engine.prompts.chats.prompt(chat, variables, dialect.adapt, request.continues)
    return text, dialect if tools else None


def prepare(engine: Engine, request: ChatRequest) -> Chat:
    """Render and tokenise a chat, and compile its grammar. It may take a second."""
    tokenizer, prompts, policy = engine.tokenizer, engine.prompts, request.tool_policy()
    (text, dialect), schema = render(engine, request), request.content_schema
    form, is_generic = dialect.form if dialect else None, bool(dialect and dialect.is_generic)
    if is_generic:  # a model that is new to calls tends to repeat one without end
        policy = policy._replace(several=False)
    prompt = prompts.from_chat(text, form.marks if form else ())

    grammar = None
    if schema is not None and text.answering and not policy.must_call:
        with _blaming("response_format"):
            grammar = prompts.begun_value(schema, text.begun, prompt.shown)
    strict = any(tool.strict for tool in policy.callable.values())
    is_bound = policy.must_call or strict or not policy.several
    expected = Expectation(
        thinking=text.thinking,
        has_channels=has_channels(tokenizer),
        policy=policy,
        form=None if grammar else form,
        is_json=schema is not None,
        is_enforced=schema is not None or bool(form and is_bound),
        answering=text.answering,
        is_begun=bool(text.begun),
    )
    if expected.is_enforced and not grammar:
        grammar = _grammar(engine, expected, schema, prompt.shown, is_generic)
    prompt = replace(prompt, grammar=grammar, penalises_reply=True)
    return Chat(prompt, partial(ReplyParser, expected))


def prepare_text(engine: Engine, prompt: str | list[int], schema: Schema | None = None) -> Prepared:
    """Text or token ids, to be continued with no template."""
    with _blaming("response_format"):
        prepared = engine.prompts.prepare(prompt, True, schema)
    return replace(prepared, penalises_reply=True)


def prepare_fill_in(engine: Engine, request: TextRequest, prefix: object) -> Prepared:
    """The text between `prefix` and the request's suffix. Its stops gain the model's own marks."""
    if not (marks := marks_of(engine.tokenizer)):
        raise ApiError(
            400,
            "suffix needs a model with fill-in tokens, and this one has none",
            "unsupported_parameter",
            "suffix",
        )
    if not isinstance(prefix, str):
        raise _refusal("prompt must be text, to go with a suffix", "prompt")
    request.stop = list(dict.fromkeys([*(request.stop or ()), *marks.ends]))
    text = fill_in_prompt(engine.tokenizer, marks, prefix, request.suffix, request.other_files)
    return prepare_text(engine, engine.prompts.from_quoted(text), request.content_schema)


def _refusal(message: str, param: str) -> ApiError:
    return ApiError(400, message, "invalid_value", param)


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise _refusal(f"{param}: {error}", param) from None


def _grammar(
    engine: Engine,
    expected: Expectation,
    schema: Schema | None,
    shown: frozenset[int],
    is_generic: bool,
) -> Grammar:
    policy = expected.policy

    def compiled(calls: bool, content: Schema | bool) -> Grammar:
        with _blaming("tools" if calls else "response_format"):
            for tool in policy.callable.values() if calls else ():
                check_schema(tool.parameters)
            rules = Rules(engine.tokenizer, policy.must_call or schema is not None or is_generic)
            write = _channels if expected.has_channels else _reply
            lark = rules.lark(write(rules, expected, calls, content))
            return engine.prompts.grammars.compile(lark, shown)

    if schema is None:
        return compiled(calls=True, content=not policy.must_call)
    value = compiled(calls=False, content=schema)
    if not expected.form:
        return value
    calls = compiled(calls=True, content=False)
    return calls if policy.must_call else value.or_unforced(calls)


def _reply(rules: Rules, expected: Expectation, calls: bool, content: Schema | bool) -> str:
    """The answer may be calls, and the content a value of this schema, or any text if True."""
    thinking, policy, form = expected.thinking, expected.policy, expected.form
    free = content is True
    answers = [] if content is False else [_content(rules, content)]
    if form and calls:
        write = form.calls_after_text if free else form.calls
        answers.insert(0, write(rules, policy.callable, policy.several))
    answer = rules.add(either(answers))

    space = "" if free else f"{SPACE}? "  # free text has its own
    direct = answer if policy.must_call else space + answer
    if not thinking.opened and not thinking.expected:
        return direct
    thought = f"{ANY_TEXT} {literal(thinking.closer)}"
    early = ""
    if form and not form.bare:  # a call may begin before the closer
        thought = f"({thought}) & ~({ANY_TEXT} {form.start} {ANY_TEXT})"
        if calls:
            head = rules.add(f"{ANY_TEXT} {form.start}", lazy=True)
            closer = f'("\\n"? {rules.mark(thinking.closer)})?'
            early = f" | {head} {form.rest(rules, policy.callable, policy.several)} {closer}"
    rest = f"({rules.add(thought, lazy=True)} {space}{answer}{early})"
    if thinking.opened:
        return rest
    opener = space + rules.mark(thinking.opener)
    if free:
        opener = rules.add(f"{SPACE}? {literal(thinking.opener)}", lazy=True)
    return f"{opener} {rest} | {direct}"


def _channels(rules: Rules, expected: Expectation, calls: bool, content: Schema | bool) -> str:
    """As `_reply`, for gpt-oss."""
    policy, form, answering = expected.policy, expected.form, expected.answering
    answers = []
    if form and calls:
        next_message = f'{rules.mark("<|end|>")} {rules.mark("<|start|>")} "assistant"'
        before = next_message if answering else ""
        answers.append(f"{before} {form.calls(rules, policy.callable, policy.several)}")
    if content is not False:
        before = "" if answering else header_rule(rules, "final")
        answers.append(f"{before} {_content(rules, content)}")
    thinks = expected.thinking.expected and not answering
    analysis = analysis_rule(rules, expected.thinking.opened) if thinks else ""
    return f"{analysis} {rules.add(either(answers))}"


def _content(rules: Rules, content: Schema | bool) -> str:
    return ANY_TEXT if content is True else rules.add(json_rule(content))
