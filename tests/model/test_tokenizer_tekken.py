"""Mistral's tekken.json, and the prompts of its versions as mistral_common 1.13 writes them."""

import base64
import json

import pytest
import tokenizers
from tokenizers import decoders

from pipeline.errors import InputError
from pipeline.model.tokenizer.split_rules import SPLIT_RULES
from tests import tiny_models
from tests.model.test_tokenizer_folder import as_files, load
from tests.model.test_tokenizer_gguf import ALPHABET, keys
from tests.server.chat.chat_models import ASK, Model, prepare
from tests.server.serving import served

WORDS = [b"bc", b"ab", b"abc", b"12", b"myC", b"xyz", b"zz"]  # the model lacks the last
SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] "
    "[THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]"
)
ROOM = 24
SIZE = ROOM + 256 + len(WORDS) - 1
SCHEMA = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}


def tekken(version=13, words=WORDS, **changes):
    config = {
        "pattern": SPLIT_RULES["tekken"].patterns[0],
        "default_vocab_size": SIZE,
        "default_num_special_tokens": ROOM,
        "version": f"v{version}",
    }
    file = {"config": config | changes}
    file["vocab"] = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
        for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])
    ]
    if version > 7:
        names = enumerate(SPECIAL.split())
        file["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in names]
    if version == 15:
        effort = {"default": "none", "values": ["none", "high"]}
        file["model_settings_builder"] = {"reasoning_effort": effort}
    return file


def pieces(tokenizer, text):
    return "|".join(tokenizer.spelling(token).decode() for token in tokenizer.encode(text))


def test_tokens_follow_the_special_ones_and_merge_by_rank(tmp_path):
    tokenizer = load(tmp_path, {"tekken.json": tekken(7)})
    assert tokenizer.encode("\0[TOOL_CONTENT]<SPECIAL_23>") == [1, ROOM, 19, 23]
    assert pieces(tokenizer, "abcd12myCat1xyz1zz") == "<s>|abc|d|1|2|m|y|C|a|t|1|xyz|1|z|z"
    assert (tokenizer.end_tokens, tokenizer.token_bytes(3)) == ({2}, b"")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (tekken(17), "version 'v17'"),
        (tekken(default_num_special_tokens=2**40), "room for 1099511627776"),
        (tekken(default_vocab_size=2**40), "too few"),
        (tekken(words=[b"ab"] * 7), "a token twice"),
        (tekken(pattern="("), "not valid"),
        (tekken() | {"vocab": tekken()["vocab"][::-1]}, "not in the order"),
        (tekken() | {"special_tokens": []}, "lack <s>"),
        ({"vocab": []}, "lacks the key 'config'"),
    ],
)
def test_a_bad_file_is_refused_by_cause(file, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, {"tekken.json": file})


def chat(text="", result='{"t":1}'):
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"x": 1}}}
    return [
        {"role": "system", "content": f"S{text}"},
        {"role": "user", "content": "A"},
        {"role": "user", "content": f"B{text}"},
        {"role": "assistant", "content": "C "},
        {"role": "user", "content": "D"},
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": result},
    ]


LIST = f"[AVAILABLE_TOOLS]{json.dumps([TOOL])}[/AVAILABLE_TOOLS]"
SYSTEM, FIRST = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[INST]A\n\nB[/INST]C</s>"
LISTED = '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcdefghi"}]</s>[TOOL_RESULTS]'
RESULT = 'abcdefghi[TOOL_CONTENT]{"t":1}'
LAST = '[INST]D[/INST][THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{"x": 1}</s>[TOOL_RESULTS]{"t":1}'
PROMPTS = {
    3: FIRST + LIST + "[INST]S\n\nD[/INST]" + LISTED
    + '{"content": {"t": 1}, "call_id": "abcdefghi"}',
    7: SYSTEM + FIRST + LIST + "[INST]D[/INST]" + LISTED + RESULT,
    11: SYSTEM + FIRST + LIST + "[INST]D[/INST]"
    + '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"x": 1}</s>[TOOL_RESULTS]' + RESULT,
    13: SYSTEM + LIST + FIRST + LAST,
    15: SYSTEM + LIST + '[MODEL_SETTINGS]{"reasoning_effort": "none"}[/MODEL_SETTINGS]'
    + FIRST + LAST,
}  # fmt: skip


@pytest.mark.parametrize("version", PROMPTS)
def test_each_version_has_its_prompt_and_messages_stay_text(version, tmp_path):
    one = Model(load(tmp_path, {"tekken.json": tekken(version)}))

    def controls(messages):
        return [token for token in prepare(one, messages, [TOOL]).prompt.tokens if token < ROOM]

    assert one.text(prepare(one, chat(), [TOOL])) == f"<s>{PROMPTS[version]}[/TOOL_RESULTS]"
    for result in SPECIAL, '"\\u005bINST]"', '"[INST\\u005d"':
        assert controls(chat(SPECIAL, result)) == controls(chat())


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"enable_thinking": True}, "high"),
        ({"reasoning_effort": "low"}, "high"),
        ({"reasoning_effort": "none"}, "none"),
        ({"reasoning_effort": "high", "enable_thinking": False}, "none"),
    ],
)
def test_the_effort_is_the_switch_for_thinking(fields, effort, tmp_path):
    one = Model(load(tmp_path, {"tekken.json": tekken(15)}))
    end = f'"{effort}"}}[/MODEL_SETTINGS][INST]Go.[/INST]'
    assert one.text(prepare(one, ASK, **fields)).endswith(end)


def test_a_template_in_the_folder_comes_first_and_gets_earlier_reasoning(tmp_path):
    source = b"{% for m in messages %}{{ m.content }};{% endfor %}{# [THINK] #}"
    one = Model(load(tmp_path, {"tekken.json": tekken(), "chat_template.jinja": source}))
    messages = [*ASK, {"role": "assistant", "content": "A", "reasoning_content": "Hm"}, *ASK]
    assert one.text(prepare(one, messages)) == "Go.;[THINK]Hm[/THINK]A;Go.;"


def test_a_gguf_may_name_a_version_in_place_of_a_template():
    metadata = keys() | {"tokenizer.chat_template": "mistral-v7-tekken"}
    assert load(metadata=metadata).render_chat(chat()[:2]) == f"<s>{SYSTEM}[INST]A[/INST]"


@pytest.mark.parametrize(("fourth", "expected"), [("[INST]", "1|2"), ("[OTHER]", "12")])
def test_mistrals_tokenizer_json_does_not_keep_llamas_rule(fourth, expected, tmp_path):
    names = ["<unk>", "<s>", "</s>", fourth, *ALPHABET, "12"]
    ids = {name: token for token, name in enumerate(names)}
    backend: tokenizers.Tokenizer = SPLIT_RULES["llama3"].tokenizer(ids, [("1", "2")])
    backend.decoder = decoders.ByteLevel()
    assert pieces(load(tmp_path, as_files(backend)), "12") == expected


@pytest.mark.slow
def test_a_folder_with_only_this_file_serves_a_round_of_calls(tmp_path):
    folder = tiny_models.save_safetensors(
        tiny_models.build("llama", vocab_size=SIZE), tmp_path / "m"
    )
    for path in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        path.unlink()
    (folder / "tekken.json").write_text(json.dumps(tekken(11)))
    with served(tmp_path, "-m", folder, "-c", 1024) as server:
        ask = {"model": "", "tools": [TOOL], "temperature": 0, "parallel_tool_calls": False}
        first = server.client.chat.completions.create(messages=ASK, tool_choice="required", **ask)
        (call,) = (message := first.choices[0].message).tool_calls
        assert json.loads(call.function.arguments) in ({"x": 1}, {"x": 2})
        messages = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "r" * 99}]
        second = server.client.chat.completions.create(messages=messages, max_tokens=1, **ask)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 99
