"""Tools for every other family: each form's own calls, its grammar, and agents' histories."""

import json
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from pipeline.engine.output.sampling import LogitOptions
from pipeline.server.chat import prepare
from pipeline.server.protocol import ChatRequest
from tests.server.chat.chat_models import ASK, FAMILIES, each, model, template

B, G, Q = "\uff5c", "\u2581", '<|"|>'
ARGUMENTS = {"city": "Oslo, 'N' (1)", "days": [1, 2], "warm": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f"]},
        "city": {"type": "string", "maxLength": 20},
        "days": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
        "warm": {"type": "boolean"},
    },
    "required": ["city"],
}
TOOLS = [{"function": {"name": "get-weather", "parameters": SCHEMA}}]
NAME, JSON, DSML = "{{ f.name }}", "{{ f.arguments | tojson }}", f"{B}DSML{B}"
RAW, TYPE = "{{ v if v is string else v | tojson }}", "{{ (v is string) | tojson }}"
QUOTED = "{% if v is string %}" + Q + "{{ v }}" + Q + "{% else %}{{ v | tojson }}{% endif %}"


def joined(text, between):
    return text + "{{ '' if loop.last else " + repr(between) + " }}"


def keyed(text, between=""):
    return "{% for k, v in f.arguments.items() %}" + joined(text, between) + "{% endfor %}"


def section(opener, call, closer="", between=""):
    return opener + each(joined(call, between)) + closer


BEGINS, BEGIN, SEP, END, ENDS = (
    f"<{B}tool{G}{words.replace(' ', G)}{B}>"
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
CALLS = {
    "deepseek-v3.1": section(BEGINS, BEGIN + NAME + SEP + JSON + END, ENDS),
    "deepseek-v3": section(
        BEGINS, f"{BEGIN}function{SEP}{NAME}\n```json\n{JSON}\n```{END}", ENDS, "\n"
    ),
    "deepseek-v3.2": section(
        f"<{DSML}function_calls>\n",
        f'<{DSML}invoke name="{NAME}">\n'
        + keyed(f'<{DSML}parameter name="{{{{ k }}}}" string="{TYPE}">{RAW}</{DSML}parameter>\n')
        + f"</{DSML}invoke>\n",
        f"</{DSML}function_calls>",
    ),
    "kimi": section(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "glm": section(
        "",
        f"<tool_call>{NAME}\n"
        + keyed("<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW + "</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "glm-4.7": section(
        "",
        f"<tool_call>{NAME}"
        + keyed("<arg_key>{{ k }}</arg_key><arg_value>" + RAW + "</arg_value>")
        + "</tool_call>",
    ),
    "minimax-m1": section(
        "<tool_calls>\n", '{"name": "' + NAME + '", "arguments": ' + JSON + "}\n", "</tool_calls>"
    ),
    "minimax-m2": section(
        "<minimax:tool_call>\n",
        f'<invoke name="{NAME}">\n'
        + keyed('<parameter name="{{ k }}">' + RAW + "</parameter>\n")
        + "</invoke>\n",
        "</minimax:tool_call>",
    ),
    "gemma": section(
        "",
        "<|tool_call>call:"
        + NAME
        + "{{ '{' }}"
        + keyed("{{ k }}:" + QUOTED, ",")
        + "}<tool_call|>",
    ),
    "python": section(
        "<|tool_call_start|>[",
        NAME + "(" + keyed("{{ k }}={{ v | tojson if v is string else v }}", ", ") + ")",
        "]<|tool_call_end|>",
        ", ",
    ),
}
MARKS = {
    "gemma": f"<|tool_call> <tool_call|> {Q}",
    "python": "<|tool_call_start|> <|tool_call_end|>",
    "deepseek-v3.2": DSML,
}
OWN = {name: (template(calls), MARKS.get(name, ""), "") for name, calls in CALLS.items()}
OWN["alternating"] = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}",
    "",
    "",
)
GENERIC = ["plain", "foreign", "alternating"]


@pytest.fixture(autouse=True)
def families(monkeypatch):
    for name, family in OWN.items():
        monkeypatch.setitem(FAMILIES, name, family)


def prepared(family, messages=ASK, **fields):
    return prepare(
        model(family), ChatRequest.parse({"messages": messages, "tools": TOOLS} | fields)
    )


def calls_in(chat, text, step):
    parser = chat.parser()
    for at in range(0, len(text), step):
        parser.push(text[at : at + step])
    parser.finish()
    message = parser.message()
    assert not message["content"], text
    return [
        (c["function"]["name"], json.loads(c["function"]["arguments"]))
        for c in message["tool_calls"]
    ]


def round_of(*ids):
    calls = [{"id": id, "function": {"name": "get-weather", "arguments": ARGUMENTS}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in ids]
    return [{"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize("family", CALLS)
def test_what_the_template_writes_is_read_back_however_it_is_cut(family):
    text = model(family).text(prepared(family, [*ASK, *round_of("a", "b")]))
    written = text.partition("[assistant]")[2].partition("[tool]")[0]
    for step in 1, 7, len(written):
        assert calls_in(prepared(family), written, step) == [("get-weather", ARGUMENTS)] * 2


@pytest.mark.parametrize("family", ["deepseek-v3.2", "minimax-m1", "minimax-m2"])
def test_a_grammar_allows_a_second_call_that_begins_as_the_closer_does(family):
    arguments = {"city": "Oslo"}
    calls = [{"id": id, "function": {"name": "get-weather", "arguments": arguments}} for id in "ab"]
    messages = [*ASK, {"role": "assistant", "tool_calls": calls}, *ASK]
    text = model(family).text(prepared(family, messages))
    written = text.partition("[assistant]")[2].partition("[user]")[0]
    assert model(family).recite(prepared(family, tool_choice="required").prompt, written) == written


@pytest.mark.parametrize("family", [*CALLS, "plain"])
def test_a_forced_call_fits_its_schema(family):
    chat = prepared(family, tool_choice="required", parallel_tool_calls=False)
    for seed in range(3):
        ((name, arguments),) = calls_in(chat, model(family).babble(chat.prompt, seed).text, 5)
        assert name == "get-weather"
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("family", GENERIC)
def test_the_generic_form_is_explained_and_held_by_a_grammar(family):
    chat, call = (
        prepared(family),
        '<tool_call>\n{"name": "get-weather", "arguments": {"city": "a"}}\n</tool_call>',
    )
    assert json.dumps(SCHEMA) in model(family).text(chat)
    assert model(family).recite(chat.prompt, call) == call
    assert model(family).recite(chat.prompt, "Hello.") == "Hello."
    assert "town" not in model(family).recite(chat.prompt, call.replace("city", "town"))


@pytest.mark.parametrize("family", [*GENERIC, "llama", "mistral", "kimi", "gemma"])
def test_histories_that_agents_send_lose_nothing(family):
    def said(role, text):
        return {"role": role, "content": text}

    chat = [said("system", "(one)"), said("user", "two"), said("user", "three"), *round_of("a")]
    chat += [said("user", "four"), *round_of("b"), said("system", "five"), said("user", "six")]
    text = model(family).text(prepared(family, chat))
    words = "(one)", "two", "three", "result a", "four", "result b", "five", "six"
    places = [text.index(word) for word in words]
    assert places == sorted(places)


class Record(pydantic.BaseModel):
    tags: set[Literal["a", "b"]] = pydantic.Field(max_length=1)
    path: Path
    data: bytes = pydantic.Field(max_length=3)
    secret: pydantic.SecretStr = pydantic.Field(max_length=3)
    flags: dict[Literal["x", "y"], bool]


def test_schemas_as_pydantic_writes_them_hold_all_that_can_be_held():
    wanted = {"type": "json_schema", "json_schema": {"schema": Record.model_json_schema()}}
    chat = prepared("plain", tools=None, response_format=wanted)
    good = '{"tags": ["a"], "path": "/a", "data": "b", "secret": "c", "flags": {"y": true}}'
    assert model("plain").recite(chat.prompt, good) == good
    for old, new in ('"y"', '"z"'), ('["a"]', '["c"]'), ("true", "1"), ('"c"', '"long"'):
        assert model("plain").recite(chat.prompt, bad := good.replace(old, new)) != bad


def test_reasoning_is_closed_at_its_budget_and_counted():
    chat, thinker = prepared("xml", tools=None), model("xml")
    row = np.zeros(thinker.tokenizer.embeddings, np.float32)
    row[thinker.tokenizer.encode("a", False)] = 1
    done = thinker.run(
        chat.prompt, lambda _: row, LogitOptions(thinking_budget=4), temp=0, max_tokens=7
    )
    assert (done.text, done.reasoning_tokens) == ("aaaa</think>aa", 5)
