"""Whatever a model would like to write, a grammar leaves it only what the parser takes."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

from pipeline.engine.ring import prompts_of
from pipeline.server.chat import prepare, prepare_text
from tests.server.chat.chat_models import (
    ASK,
    FAMILIES,
    WITH_TOOLS,
    built,
    from_keys,
    model,
    parsed,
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
def test_random_tokens_make_valid_replies(family):
    check_all(model(family), 6)


HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
VALUE = '{\n  "name": "<tool_call></think><|end|>",\n  "ok": 1\n}'


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"{HERMES}\n{HERMES}"),
        ("hermes", f"<think>\nA <tool_call>?\n</think>\n\n{HERMES}"),
        ("xml", f"A <tool_call>?\n</think>\n\n{XML}\n{XML}"),
        ("llama", BARE),
        ("llama", f"<|python_tag|>{BARE}"),
        ("mistral-list", f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "abcdefghi"}}, {EMPTY}]'),
        ("mistral", "[THINK]Hm.[/THINK][TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[ARGS]{}"),
        ("granite", f"<tool_call>[{EMPTY}]"),
        ("harmony", f"{ANALYSIS}<|channel|>commentary to=functions.now <|constrain|>json"
         "<|message|>{}"),
    ],
)  # fmt: skip
def test_a_model_that_calls_well_is_left_alone(family, text, choice):
    chat = prepare(model(family), ASK, tools(strict=True), choice)
    assert model(family).recite(chat.prompt, text) == text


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
    prompt = prepare_text(model("plain"), "Go.", response_format=FORMAT)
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
    prompt = prompts_of(one).prepare("Go.", raw=False, json_schema=SCHEMA)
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
