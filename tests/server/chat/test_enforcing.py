"""Whatever a model would like to write, a grammar leaves it only what the parser takes."""

import json
import os
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from pipeline.server.chat import prepare_text
from pipeline.server.responses import ApiError
from tests.server.chat.chat_models import (
    ASK,
    FAMILIES,
    WITH_TOOLS,
    built,
    from_keys,
    model,
    parsed,
    prepare,
    tool,
    tools,
)
from tests.server.chat.test_preparing import ROUND
from tests.server.chat.test_replies import ANALYSIS, BARE, EMPTY, OBJECT, XML
from tests.tiny_models import read_gguf

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "ok": {"enum": ["né 🦙", 1]}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "get_more"}}
SCHEMAS = {one["function"]["name"]: one["function"].get("parameters") for one in tools()}


def replies(one, count, *request, **options):
    chat = prepare(one, ASK, *request, **options)
    for seed in range(count):
        done = one.babble(chat.prompt, seed)
        assert done.finish_reason == "stop", done.text
        _, content, calls = parsed(chat, done.text)
        for name, arguments in calls:
            jsonschema.Draft202012Validator(SCHEMAS[name] or {"const": {}}).validate(
                json.loads(arguments)
            )
        yield content, [name for name, _ in calls]


def check_all(one, count):
    for content, names in replies(one, count, tools(), "required"):
        assert names
        assert not content
    assert list(replies(one, count, tools(), NAMED)) == [("", ["get_more"])] * count
    for content, names in replies(one, count, tools(), "required", parallel_tool_calls=False):
        assert (content, len(names)) == ("", 1)
    for offered in (None, tools()):
        for content, names in replies(one, count, offered, None, FORMAT):
            assert bool(content) != bool(names)
            assert names or jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(content))
    for content, _ in replies(one, count, tools(strict=True)):
        assert "tool_call>" not in content.replace("</tool_call>", "")


@pytest.mark.parametrize("family", WITH_TOOLS)
@pytest.mark.slow_unless(family=WITH_TOOLS[::3])
def test_random_tokens_make_valid_replies(family):
    check_all(model(family), 6)


HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
VALUE = '{\n  "name": "<tool_call></think><|end|>",\n  "ok": 1\n}'


@pytest.mark.parametrize(
    "asked", [["required"], ["auto"], ["auto", FORMAT]], ids=["must", "may", "or JSON"]
)
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"{HERMES}\n{HERMES}"),
        ("hermes", f"<think>\nA <tool_call>?\n</think>\n\n{HERMES}"),
        ("xml", f"A <tool_call>?\n</think>\n\n{XML}\n{XML}"),
        ("hermes", f"<think>\nHm.\n{HERMES}\n</think>"),
        ("xml", f"Hm.\n{XML}\n{XML}"),
        ("llama", BARE),
        ("llama", f"<|python_tag|>{BARE}"),
        ("mistral-list", f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "abcdefghi"}}, {EMPTY}]'),
        ("mistral", "[THINK]Hm.[/THINK][TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[ARGS]{}"),
        ("granite", f"<tool_call>[{EMPTY}]"),
        ("harmony", f"{ANALYSIS} to=functions.now<|channel|>commentary json<|message|>{{}}"),
        ("harmony", f"{ANALYSIS}<|channel|>commentary to=functions.now <|constrain|>json"
         "<|message|>{}"),
    ],
)  # fmt: skip
def test_a_model_that_calls_well_is_left_alone(family, text, asked):
    chat = prepare(model(family), ASK, tools(strict=True), *asked)
    assert model(family).recite(chat.prompt, text) == text
    assert parsed(chat, text)[2]


@pytest.mark.parametrize(
    ("family", "call"),
    [("granite", f"<|tool_call|>[{EMPTY}]"), ("hermes-text", HERMES), ("llama", BARE)],
)
def test_a_model_that_wants_prose_writes_the_value_though_it_likes_a_call_better(family, call):
    one = model(family)
    shape = {"type": "json_object", "schema": {"const": {"ok": 1}}}
    chat, second_best = prepare(one, ROUND, tools(), None, shape), one.tokenizer.encode(call)

    def logits(reply):
        row = np.zeros(one.tokenizer.embeddings, np.float32)
        row[second_best[min(len(reply), len(second_best) - 1)]] = 1
        row[one.tokenizer.encode("T")] = 2 * (not reply)
        return row

    _, content, calls = parsed(chat, one.run(chat.prompt, logits, temp=0).text)
    assert (json.loads(content), calls) == ({"ok": 1}, [])


def an_object(name, **more):
    return {"type": "object", "properties": {name: {"const": 1}}, "required": [name]} | more


def tagged(tag, name):
    properties = {"t": {"const": tag}, name: {"const": 1}}
    return {"type": "object", "properties": properties, "required": ["t", name]}


A, B, REF = an_object("a"), an_object("b"), {"$ref": "#/$defs/A"}
TREE = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"const": 1}]}}}


@pytest.mark.parametrize(
    ("schema", "value", "is_open"),
    [
        (A, '{"a": 1@}', False),
        ({"type": "array", "items": REF}, '[{"a": 1@}]', False),
        ({"properties": {"properties": A}}, '{"properties": {"a": 1@}}', False),
        (TREE, '{"a": {"a": 1@}}', False),
        ({"anyOf": [A, B]}, '{"b": 1@}', False),
        ({"oneOf": [tagged(1, "a"), tagged(2, "x")]}, '{"t": 1, "a": 1@}', False),
        ({"allOf": [REF, B]}, '{"a": 1, "b": 1@}', False),
        (B | REF, '{"b": 1, "a": 1@}', False),
        ({"allOf": [{"properties": {"o": one}} for one in (A, B)]},
         '{"o": {"a": 1, "b": 1@}}', False),
        (an_object("a", required=["a", "z"]), '{"a": 1, "z": 2@}', False),
        (an_object("a", additionalProperties=True), '{"a": 1@}', True),
        (an_object("a", minProperties=1), '{"a": 1@}', True),
        ({"type": "object"}, '{"a": 1@}', True),
    ],
)  # fmt: skip
def test_an_object_has_no_member_that_its_schema_does_not_invite(schema, value, is_open):
    shape = {"type": "json_object", "schema": schema | {"$defs": {"A": A}}}
    prompt = prepare(model("plain"), ASK, response_format=shape).prompt
    named, invented = value.replace("@", ""), value.replace("@", ', "x": 1')
    assert model("plain").recite(prompt, named) == named
    assert (model("plain").recite(prompt, invented) == invented) == is_open


@pytest.mark.parametrize("other", [B, {"anyOf": [B]}, {"type": "object", "required": ["b"]}])
def test_closing_hides_no_overlap_of_a_one_of(other):
    shape = {"type": "json_object", "schema": {"oneOf": [A | {"required": []}, other]}}
    with pytest.raises(ApiError, match="oneOf"):
        prepare(model("plain"), ASK, response_format=shape)


def test_a_strict_raw_argument_may_be_one_of_two_types():
    offered = [tool("f", {"v": {"oneOf": [{"type": "string"}, {"type": "null"}]}}, strict=True)]
    text = "</think><tool_call>\n<function=f>\n<parameter=v>\n3.10\n</parameter>\n</function>\n"
    chat = prepare(model("xml"), ASK, offered, "required")
    reply = model("xml").recite(chat.prompt, text + "</tool_call>")
    assert parsed(chat, reply)[2] == [("f", '{"v": "3.10"}')]


@pytest.mark.parametrize("offered", [None, tools()], ids=["alone", "with tools"])
@pytest.mark.parametrize(
    ("family", "before", "thought"),
    [
        ("hermes", "", ""),
        ("hermes", "<think>Not {JSON}</think>\n\n", "Not {JSON}"),
        ("xml", "Not {JSON}</think>\n\n", "Not {JSON}"),
        ("llama", "", ""),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>", "Hm."),
    ],
)
def test_json_comes_after_any_thinking(family, before, thought, offered):
    chat = prepare(model(family), ASK, offered, None, FORMAT)
    value = VALUE if offered else VALUE.replace("<tool_call>", "")  # no text, if a control token
    assert model(family).recite(chat.prompt, before + value) == before + value
    assert parsed(chat, before + value) == (thought, value, [])


@pytest.mark.parametrize("family", ["hermes", "hermes-text", "llama", "granite"])
def test_strict_tools_leave_text_free(family):
    chat = prepare(model(family), ASK, tools(strict=True))
    for text in ("Just <text>.", '{"answer": 1}'):
        assert model(family).recite(chat.prompt, text) == text


def test_a_reply_ends_after_one_call_unless_they_may_be_parallel():
    chat = prepare(model("hermes"), ASK, tools(), parallel_tool_calls=False)
    assert model("hermes").recite(chat.prompt, f"So.{HERMES}\n{HERMES}") == f"So.{HERMES}"


def test_a_text_completion_can_be_json():
    prompt = prepare_text(model("plain"), "Go.", SCHEMA)
    jsonschema.validate(json.loads(model("plain").babble(prompt, 0).text), SCHEMA)


@pytest.mark.parametrize(
    ("source", "end"),
    [
        (FAMILIES["xml"], "<think></think>"),
        (("<think>", "", ""), "<think>\n</think>\n\n"),
        (FAMILIES["harmony"], "<|channel|>final<|message|>"),
    ],
    ids=["switched off", "closed", "channel"],
)
def test_the_python_api_prompts_past_thinking(source, end):
    one = built(*source)
    prompt = one.prompts.prepare("Go.", raw=False, json_schema=SCHEMA)
    assert b"".join(map(one.tokenizer.spelling, prompt.tokens)).decode().endswith(end)
    jsonschema.validate(json.loads(one.babble(prompt, 0).text), SCHEMA)


PUBLIC = os.environ.get("LLAMA_CPP_VOCABS")


@pytest.mark.skipif(not PUBLIC, reason="LLAMA_CPP_VOCABS names no folder of public vocabularies")
@pytest.mark.parametrize(
    ("vocabulary", "name"),
    [
        ("qwen35", "Qwen3.5-4B"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
    ],
)
def test_public_templates_on_public_vocabularies(vocabulary, name):
    keys = dict(read_gguf(Path(PUBLIC, f"ggml-vocab-{vocabulary}.gguf")).metadata)
    keys["tokenizer.chat_template"] = Path(PUBLIC, "templates", f"{name}.jinja").read_text()
    if vocabulary == "qwen35":  # the public file has padding where the model has these
        marks = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"][:-4], *marks]
        keys["tokenizer.ggml.token_type"] = [*keys["tokenizer.ggml.token_type"][:-4], 4, 4, 4, 4]
    one = from_keys(keys)
    assert all(word in one.text(prepare(one, ROUND, tools())) for word in ("Rome", "warm"))
    check_all(one, 1)
