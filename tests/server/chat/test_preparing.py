"""Messages and tools go into each template as it wants them, or are refused by name."""

import re

import pytest

from pipeline.engine.prompts import PromptTooLongError
from pipeline.server.chat import prepare_text
from pipeline.server.responses import ApiError
from tests.server.chat.chat_models import ASK, CONTEXT, WITH_TOOLS, model, prepare, tool, tools


def call(call_id, city):
    function = {"name": "get", "arguments": f'{{"city": "{city}"}}'}
    return {"id": call_id, "type": "function", "function": function}


ROUND = [
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": [call("a", "Oslo"), call("b", "Rome")]},
    {"role": "tool", "tool_call_id": "a", "content": "cold"},
    {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "warm"}]},
]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_earlier_calls_and_results_reach_the_prompt(family):
    text = model(family).text(prepare(model(family), ROUND, tools()))
    one_a_turn = family in ("llama", "harmony")
    order = ["Oslo", "cold", "Rome", "warm"] if one_a_turn else ["Oslo", "Rome", "cold", "warm"]
    assert re.findall("get_more|Oslo|Rome|cold|warm", text) == ["get_more", *order]
    assert "\\" not in text


def test_granite_gets_its_calls_as_content():
    text = model("granite").text(prepare(model("granite"), ROUND[:3]))
    assert 'assistant:<|tool_call|>[{"name": "get", "arguments": {"city": "Oslo"}}, {' in text


def test_mistral_gets_short_ids_that_still_match():
    text = model("mistral-id").text(prepare(model("mistral-id"), ROUND, tools()))
    made = re.findall(r"\[CALL_ID\](\w+)", text)
    assert made == re.findall(r"\[tool\](\w+):", text)
    assert len(set(made)) == 2


def test_roles_parts_and_variables():
    parts = [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "system", "content": "b"},
        {"role": "user", "content": parts},
    ]
    chat = prepare(model("plain"), messages, tools(), "none", chat_template_kwargs={"mood": "!"})
    assert model("plain").text(chat) == "[system]a\n\nb[user]c\nd!"


def schema(**keys):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"strict": True, "schema": keys}}
    }


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


UNIQUE = {"type": "array", "uniqueItems": True}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BROKEN = call("a", '"')


@pytest.mark.parametrize(
    ("family", "body", "param", "cause"),
    [
        ("plain", {"messages": []}, "messages", "empty"),
        ("plain", {"messages": [{"role": ["user"]}]}, "messages[0].role", "must be 'system'"),
        ("plain", {"messages": [{"role": "user"}]}, "messages[0].content", "is required"),
        ("plain", {"messages": [{"role": "user", "content": [IMAGE]}]},
         "messages[0].content[0].image_url", "base64"),
        ("hermes", {"messages": ROUND[2:]}, "messages[0].tool_call_id", "no earlier"),
        ("hermes", {"messages": [{"role": "assistant", "tool_calls": [BROKEN]}]},
         "messages[0].tool_calls[0].function.arguments", "not JSON"),
        ("hermes", {"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ("hermes", {"tools": [tool("a b", {})]}, "tools[0].function.name", "letters"),
        ("hermes", {"tools": tools() * 2}, "tools[3].function.name", "two tools"),
        ("hermes", {"tools": tools() * 43}, "tools", "128"),
        ("hermes", {"tool_choice": "required"}, "tool_choice", "no tools"),
        ("hermes", {"tool_choice": "any"}, "tool_choice", "must be"),
        ("hermes", {"tools": tools(), "tool_choice": tool("x", {})}, "tool_choice", "not in tools"),
        ("hermes", {"parallel_tool_calls": 0}, "parallel_tool_calls", "true or false"),
        ("hermes", {"tools": [tool("a", {"b": UNIQUE}, True)]}, "tools", "uniqueItems"),
        ("xml", {"tools": [tool("a", {"b": {"pattern": "x"}}, True)]}, "tools", "pattern"),
        ("plain", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set"),
        ("plain", {"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
        ("hermes", schema(**UNIQUE) | {"tools": tools()}, "response_format", "uniqueItems"),
        ("xml", schema(**UNIQUE, **{"x-guidance": {"lenient": True}}), "response_format", "unique"),
        ("plain", schema(enum=[]), "response_format", "Unsatisfiable"),
        ("plain", schema(pattern="(?=a)"), "response_format", "look-around"),
        ("plain", schema(**nested(70)), "response_format", "nested"),
        ("plain", schema(**chain(450)), "response_format", "too many references"),
        ("plain", schema(required=list(map(str, range(501)))), "response_format", "500 members"),
        ("plain", schema(enum=list(range(20_001))), "response_format", "20000 values"),
        ("plain", schema(const="x" * 300_000), "response_format", "is the most"),
    ],
)  # fmt: skip
def test_refusals_name_the_field_and_the_cause(family, body, param, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        prepare(model(family), **{"messages": ASK} | body)
    assert caught.value.param == param


def test_a_tool_that_is_not_strict_may_have_any_keyword():
    assert prepare(model("hermes"), ASK, [tool("a", {"b": UNIQUE})], "required").prompt.grammar


def test_a_long_prompt_is_told_apart():
    with pytest.raises(PromptTooLongError):
        prepare(model("plain"), [{"role": "user", "content": "x" * CONTEXT}])
    with pytest.raises(PromptTooLongError):
        prepare_text(model("plain"), [1] * CONTEXT)
