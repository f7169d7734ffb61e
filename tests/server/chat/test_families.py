"""What single families need of a chat: Gemma 4, Hy3, DeepSeek V3.2 and V4, LFM2 and Nemotron."""

import json
import os
import re
from functools import cache
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from pipeline.engine.output.sampling import LogitOptions
from pipeline.errors import InputError
from pipeline.server.responses import ApiError
from tests.server.chat.chat_models import (
    ASK,
    built,
    each,
    from_keys,
    model,
    parsed,
    prepare,
    template,
    tool,
)
from tests.server.chat.test_other_forms import CALLS, DSML, NAME, RAW, B, G, Q, keyed
from tests.tiny_models import read_gguf

GEMMA_MARKS = (
    f"<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> {Q}"
)
RESPONSE = "<|tool_response>{{ r }}"
# Like the real ones, these write a message's text after its results, and then end the turn.
GEMMA = (
    "{{ tools | tojson if tools }}{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or m.role != 'assistant' or loop.previtem.role != 'assistant' %}"
    "<|turn>{{ m.role }}:{% endif %}{% if m.tool_calls %}" + CALLS["gemma"]
    + "{% for r in messages | selectattr('role', 'eq', 'tool') | map(attribute='content') %}"
    + RESPONSE + "{% endfor %}{% endif %}{{ m.content }}"
    "{{ '<turn|>\\n' if m.content }}{% endfor %}"
    "{% if messages[-1].role != 'tool' %}<|turn>model:"
    "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"
)  # fmt: skip
FIRST_GEMMA = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn>{{ m.role }}:"
    "{% if m.tool_calls %}" + CALLS["gemma"] + "{% endif %}"
    "{% for r in (m.tool_responses or ()) | map(attribute='response') %}" + RESPONSE
    + "{% endfor %}{{ m.content }}{% endfor %}"
)  # fmt: skip


def hy(text):
    """Hy3's template builds each of its tags with `format`."""
    return re.sub(r"<(/?\w+)>", r"{{ '<\1{}>'.format(':opensource') }}", text)


HY3 = hy(
    "{% set effort = reasoning_effort | default('no_think') %}"
    "{% if effort not in ('no_think', 'low', 'high') %}{{ raise_exception(effort) }}{% endif %}"
    + template(
        "<tool_calls>\n"
        + each(
            f"<tool_call>{NAME}<tool_sep>\n"
            + keyed("<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW + "</arg_value>\n")
            + "</tool_call>\n"
        )
        + "</tool_calls>",
        after="{{ effort }}<think>{% if effort == 'no_think' %}</think>{% endif %}",
    )
)
HY3_TAGS = " ".join(
    f"<{slash}{name}:opensource>"
    for name in ("think", "tool_calls", "tool_call", "tool_sep", "arg_key", "arg_value")
    for slash in ("", "/")[: 1 if name == "tool_sep" else 2]
)
BOS, EOS = (f"<{B}{word}{G}of{G}sentence{B}>" for word in ("begin", "end"))
USER, ASSISTANT = f"<{B}User{B}>", f"<{B}Assistant{B}>"
PLACE = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
PROPERTIES = {"city": {"type": "string"}, "at": PLACE, "warm": {"type": "boolean"}}
ARGUMENTS = {"at": {"tags": ["a", "b"]}, "city": "Oslo", "warm": True}
TOOLS = [tool("get", dict(sorted(PROPERTIES.items())), strict=True)]


@cache
def gemma(source=GEMMA):
    return built(source, GEMMA_MARKS, "")


@cache
def hy3():
    return built(HY3, "", HY3_TAGS)


@cache
def deepseek(architecture, source=None):
    added = f"{USER} {ASSISTANT} <think> </think> {DSML}"
    return built(source, f"{BOS} {EOS}", added, {"general.architecture": architecture})


def round_of(text="", thought="", arguments=ARGUMENTS, result="result "):
    """Its results come in the wrong order."""
    calls = [{"id": id, "function": {"name": "get", "arguments": arguments}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": result + id} for id in "ba"]
    said = {"role": "assistant", "content": text, "reasoning_content": thought}
    return [said | {"tool_calls": calls}, *results]


def check_reply(one, reply, tools=TOOLS, thought="Hm.", **fields):
    """A grammar lets the model write it, and it is read as the thought and two calls."""
    chat = prepare(one, ASK, tools, **fields)
    assert one.recite(chat.prompt, reply) == reply
    for cuts in (), range(len(reply)):
        assert parsed(chat, reply, cuts) == (thought, "", [("get", json.dumps(ARGUMENTS))] * 2)


def added_in(one, messages):
    tokens = prepare(one, messages, TOOLS).prompt.tokens
    return [token for token in tokens if token in one.tokenizer.vocabulary.added.entries]


def test_gemma_thinks_and_calls_in_its_own_syntax_and_order():
    call = f"<|tool_call>call:get{{at:{{tags:[{Q}a{Q},{Q}b{Q}]}},city:{Q}Oslo{Q},warm:true}}"
    reply = "<|channel>thought\nHm.\n<channel|>" + f"{call}<tool_call|>" * 2
    for choice in "auto", "required":
        unsorted = [tool("get", PROPERTIES, strict=True)]
        check_reply(gemma(), reply, unsorted, tool_choice=choice, enable_thinking=True)
    with_none = "<|tool_call>call:get{at:None}<tool_call|>"
    assert parsed(prepare(gemma(), ASK, TOOLS), with_none)[2] == [("get", '{"at": null}')]


TREE = {
    "type": "object",
    "properties": {
        "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "pair": {"type": "array", "items": {"enum": ["x", 1]}, "minItems": 2, "maxItems": 3},
        "some": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 1},
        "odd": {"type": "object", "properties": {"a b": {"const": 1}}, "required": ["a b"]},
    },
    "required": ["code", "pair", "some", "odd"],
    "additionalProperties": False,
}


def test_gemmas_nested_values_fit_their_schema():
    trees = [tool("get", {"tree": {"$ref": "#/$defs/Tree"}}, True, **{"$defs": {"Tree": TREE}})]
    chat = prepare(gemma(), ASK, trees, "required", parallel_tool_calls=False)
    for seed in range(6):
        ((_, arguments),) = parsed(chat, gemma().babble(chat.prompt, seed).text)[2]
        jsonschema.validate(json.loads(arguments), trees[0]["function"]["parameters"])


@pytest.mark.parametrize(
    ("source", "before"), [(GEMMA, ":Well."), (FIRST_GEMMA, ":Well.<|turn>assistant:")]
)
def test_gemma_goes_on_from_its_results(source, before):
    text = gemma(source).text(prepare(gemma(source), [*ASK, *round_of("Well.")], TOOLS))
    assert f"{before}<|tool_call>call:get" in text
    assert text.endswith("<tool_call|><|tool_response>result a<|tool_response>result b")


def test_gemmas_reasoning_is_continued_and_closed_at_its_budget():
    messages = [*ASK, {"role": "assistant", "content": "", "reasoning_content": "So"}]
    chat = prepare(gemma(), messages, enable_thinking=True)
    assert gemma().text(chat).endswith("<|turn>model:<|channel>thought\nSo")
    row = np.zeros(gemma().tokenizer.embeddings, np.float32)
    row[gemma().tokenizer.encode("a", False)] = 1
    budget = LogitOptions(thinking_budget=2)
    done = gemma().run(chat.prompt, lambda _: row, budget, temp=0, max_tokens=4)
    assert parsed(chat, done.text) == ("aa", "a", [])


def test_hy3_thinks_and_calls():
    call = (
        "<tool_call>get<tool_sep>\n"
        '<arg_key>at</arg_key>\n<arg_value>{"tags": ["a", "b"]}</arg_value>\n'
        "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
        "<arg_key>warm</arg_key>\n<arg_value>true</arg_value>\n</tool_call>\n"
    )
    reply = f"Hm.</think><tool_calls>\n{call * 2}</tool_calls>".replace(">", ":opensource>")
    check_reply(hy3(), reply, enable_thinking=True)


CHECKED = (
    "{% if enable_thinking is not false %}{% set e = reasoning_effort | default('xhigh') %}"
    "{{ e if e in ('low', 'medium', 'xhigh') else raise_exception(e) }}{% endif %}"
)
UNCHECKED = "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}<think>"
ONLY_MAX = "{{ 'max' if reasoning_effort == 'max' else 'usual' }}"


@pytest.mark.parametrize(
    ("source", "fields", "end"),
    [
        (HY3, {}, "no_think<think:opensource></think:opensource>"),
        (HY3, {"reasoning_effort": "none"}, "no_think<think:opensource></think:opensource>"),
        (HY3, {"enable_thinking": True}, "high<think:opensource>"),
        (HY3, {"reasoning_effort": "minimal"}, "low<think:opensource>"),
        (HY3, {"reasoning_effort": "medium"}, "high<think:opensource>"),
        (CHECKED, {"reasoning_effort": "high"}, "xhigh"),
        (CHECKED, {"reasoning_effort": "medium"}, "medium"),
        (UNCHECKED, {"reasoning_effort": "minimal"}, "low<think>"),
        (UNCHECKED, {"enable_thinking": True}, "max<think>"),
        (UNCHECKED + "{#<think></think>#}", {"reasoning_effort": "none"}, "low<think></think>"),
        (ONLY_MAX, {"reasoning_effort": "low"}, "usual"),
    ],
    ids=range(11),
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(source, fields, end):
    one = built(source, "", HY3_TAGS)
    assert one.text(prepare(one, ASK, **fields)).endswith(end)


def test_an_unheard_of_effort_is_the_templates_to_refuse():
    with pytest.raises((ApiError, InputError), match="refuses this chat: utmost"):
        prepare(hy3(), ASK, reasoning_effort="utmost")


def test_no_mark_in_a_message_is_a_token():
    for one, typed, returned in (
        (gemma(), f"{GEMMA_MARKS} <|channel>thought", ""),
        (hy3(), "<arg_key:opensource>", HY3_TAGS),
        (deepseek("deepseek4"), f"{USER}{EOS}<{DSML}tool_calls>", "</think>"),
    ):
        messages = [{"role": "user", "content": typed}, *round_of(result=typed + returned)]
        assert added_in(one, messages) == added_in(one, [*ASK, *round_of()])


def dsml(section, arguments=ARGUMENTS):
    lines = (
        f'<{DSML}parameter name="{key}" string="{json.dumps(type(value) is str)}">'
        f"{value if type(value) is str else json.dumps(value)}</{DSML}parameter>"
        for key, value in arguments.items()
    )
    call = f'<{DSML}invoke name="get">\n' + "\n".join(lines) + f"\n</{DSML}invoke>\n"
    return f"\n\n<{DSML}{section}>\n{call * 2}</{DSML}{section}>"


EARLIER = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B", "thinking": "C"}]
DEEPSEEK = {
    "deepseek32": (
        f"</functions>\n{USER}A{ASSISTANT}</think>B{EOS}{USER}Go.{ASSISTANT}<think>Hm.</think>Well."
        f"{dsml('function_calls')}{EOS}\n\n<function_results>\n<result>result a</result>"
        "\n<result>result b</result>\n</function_results>\n\n<think>"
    ),
    "deepseek4": (
        f"tool calls.\n{USER}A{ASSISTANT}<think>C</think>B{EOS}{USER}Go.{ASSISTANT}<think>Hm."
        f"</think>Well.{dsml('tool_calls')}{EOS}{USER}<tool_result>result a</tool_result>\n\n"
        f"<tool_result>result b</tool_result>{ASSISTANT}<think>"
    ),
}


@pytest.mark.parametrize("architecture", DEEPSEEK)
def test_deepseek_needs_no_template(architecture):
    one, system = deepseek(architecture), {"role": "system", "content": "S"}
    plain = f"{BOS}S{USER}A{ASSISTANT}</think>B{EOS}{USER}Go.{ASSISTANT}"
    assert one.text(prepare(one, [system, *EARLIER, *ASK])) == f"{plain}</think>"
    late = prepare(one, [system, *EARLIER, system, *ASK], enable_thinking=True)
    assert one.text(late) == plain.replace("Go.", "S\n\nGo.") + "<think>"

    messages = [system, *EARLIER, *ASK, *round_of("Well.", "Hm.")]
    text = one.text(prepare(one, messages, TOOLS, enable_thinking=True))
    assert text.startswith(f"{BOS}S\n\n## Tools\n\n")
    assert text.endswith(DEEPSEEK[architecture])
    section = "tool_calls" if architecture == "deepseek4" else "function_calls"
    check_reply(one, f"Hm.</think>{dsml(section)}", enable_thinking=True)


def test_other_models_get_no_template_of_deepseeks():
    assert not deepseek("llama").tokenizer.has_chat_template
    assert not built(
        None, "", "", {"general.architecture": "deepseek2"}
    ).tokenizer.has_chat_template


def test_lfm2_calls_in_python_though_its_template_passes_over_calls():
    one = built(template(""), "<|tool_call_start|> <|tool_call_end|>", "")
    call = 'get(at={"tags": ["a", "b"]}, city="Oslo", warm=True)'
    written = f"<|tool_call_start|>[{call}, {call}]<|tool_call_end|>"
    assert f"{written}[tool]result a" in one.text(prepare(one, [*ASK, *round_of()], TOOLS))
    for reply in written, written.replace('"Oslo"', "'Oslo'"):
        check_reply(one, reply, thought="")
    two_lines = "<|tool_call_start|>[get(city='a\nb')]<|tool_call_end|>"
    assert parsed(prepare(one, ASK, TOOLS), two_lines)[2] == [("get", '{"city": "a\\nb"}')]


def test_nemotron_writes_pythons_true_and_a_last_line_break():
    values = {"at": json.dumps(ARGUMENTS["at"]), "city": "Oslo", "warm": True}
    inside = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    call = f"<tool_call>\n<function=get>\n{inside}</function>\n</tool_call>\n"
    chat = prepare(model("xml"), ASK, TOOLS)
    check_reply(model("xml"), reply := f"Hm.</think>{call * 2}")
    assert model("xml").recite(chat.prompt, reply + "!") == reply


PUBLIC = os.environ.get("LLAMA_CPP_VOCABS")
public = pytest.mark.skipif(not PUBLIC, reason="LLAMA_CPP_VOCABS names no folder of public files")


def public_template(name):
    return Path(PUBLIC, "templates", f"{name}.jinja").read_text()


@public
@pytest.mark.parametrize(
    ("name", "opener", "end"),
    [
        ("google-gemma-4-31B-it", "<|tool_call>", "<|tool_response>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[TOOL_CALLS]", "<eos>"),
        ("GLM-4.7-Flash", "<tool_call>", "<|observation|>"),
        ("Kimi-K2-Thinking", "<|tool_calls_section_begin|>", "<|im_end|>"),
        ("MiniMax-M2", "<minimax:tool_call>", "[e~["),
        ("tencent-Hy3", "<tool_calls:opensource>", f"<{B}hy_eos"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "<tool_call>", "<|im_end|>"),
        ("LFM2.5-8B-A1B", "<|tool_call_start|>", "<|im_end|>"),
        ("deepseek-ai-DeepSeek-V4", f"<{DSML}tool_calls>", EOS),
    ],
)
def test_a_grammar_takes_the_calls_that_a_public_template_writes(name, opener, end):
    source = public_template(name)
    one = built("{% set bos_token = '' %}" + source, "", "")
    if "gemma" in name:
        keys = read_gguf(Path(PUBLIC, "ggml-vocab-gemma-4.gguf")).metadata
        one = from_keys({**keys, "tokenizer.chat_template": source})
    text = one.text(prepare(one, [*ASK, *round_of()], TOOLS)).partition("Go.")[2]
    assert 0 < text.index("result a") < text.index("result b")
    written = text[text.index(opener) :].partition(end)[0]
    check_reply(one, written, thought="", enable_thinking=False)


@public
@pytest.mark.parametrize(("architecture", "name"), [("deepseek32", "V3.2"), ("deepseek4", "V4")])
def test_deepseeks_instructions_are_those_of_the_public_templates(architecture, name):
    source = f"{{% set bos_token = '{BOS}' %}}" + public_template(f"deepseek-ai-DeepSeek-{name}")
    messages = [{"role": "system", "content": "S"}, *EARLIER, *ASK, *round_of("Well.", "Hm.")]
    ours, theirs = (
        one.text(prepare(one, messages, TOOLS, reasoning_effort="max"))
        for one in (deepseek(architecture), deepseek(architecture, source))
    )
    assert ours == theirs
