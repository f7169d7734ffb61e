"""Replies come apart into reasoning, content and calls, the same however they are cut."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.chat.chat_models import (
    ASK,
    WITH_TOOLS,
    built,
    model,
    parsed,
    prepare,
    tool,
    tools,
)

ARGUMENTS = '{"city": "Tōkyō \\"}</tool_call>", "days": 2}'
GET, NOW = ("get", ARGUMENTS), ("now", "{}")
OBJECT, EMPTY = f'{{"name": "get", "arguments": {ARGUMENTS}}}', '{"name": "now", "arguments": {}}'
CALL = f"<tool_call>{EMPTY}</tool_call>"
BARE = OBJECT.replace("arguments", "parameters")
XML = (
    '<tool_call>\n<function=get>\n<parameter=city>\nTōkyō "}</tool_call>\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

GOOD = [
    ("hermes", f"<tool_call>\n{OBJECT}\n</tool_call>\n<tool_call>{EMPTY}", ("", "", [GET, NOW])),
    ("hermes", f"<think>\nHm.\n</think>\n\nSo.\n<tool_call>{EMPTY}</tool_call>\nOK.\n",
     ("Hm.", "So.\nOK.", [NOW])),
    ("hermes", '<tool_call>{"arguments": "{}", "name": "now"}</tool_call>', ("", "", [NOW])),
    ("hermes", f"<think>So <tool_call>{EMPTY}", ("So", "", [NOW])),
    ("hermes", f"<think>Or {CALL}? No.</think>Hi", (f"Or {CALL}? No.", "Hi", [])),
    ("hermes", f"<think>So {CALL} then.</think>", (f"So {CALL} then.", "", [NOW])),
    ("hermes", "<think>A <tool_call>?</think>No.", ("A <tool_call>?", "No.", [])),
    ("xml", f"Hm.\n{XML}\n{XML}", ("Hm.", "", [GET, GET])),
    ("xml", f"Hm.\n{XML}\n</think>\n\n{XML}", ("Hm.", "", [GET])),
    ("xml", f"Hm.\n{XML}\n</think>\n\nSo.", ("Hm.", "So.", [GET])),
    ("xml", "Hm." + XML.replace("\n", "\n</think>\n", 1), ("Hm.", "", [GET])),
    ("xml", "</think>" + XML.replace("</parameter>\n", "", 1), ("", "", [GET])),
    ("xml", "</think>" + XML.replace("</parameter>\n", ""), ("", "", [GET])),
    ("xml", "</think>" + XML.replace("2\n</parameter>", "2") + XML, ("", "", [GET, GET])),
    ("xml", "</think><tool_call><function=get><parameter=city>a<parameter=days>2</function>",
     ("", "", [("get", '{"city": "a", "days": 2}')])),
    ("xml", "</think><tool_call><function=get><parameter=city>\na <parameter=days>\n<parameter=x>"
     "</function>\n</parameter></function>",
     ("", "", [("get", '{"city": "a <parameter=days>\\n<parameter=x></function>"}')])),
    ("hermes", '<tool_call>{"name": "get", "arguments": {"city": "\\ud83d\n"}}',
     ("", "", [("get", '{"city": "\\ud83d\\n"}')])),
    ("hermes", f'<tool_call>{{"name": </tool_call><tool_call>{EMPTY}</tool_call>',
     ("", '<tool_call>{"name": </tool_call>', [NOW])),
    ("xml", f"Hm.\n</think>\n\n{XML}\n{XML}", ("Hm.", "", [GET, GET])),
    ("xml", "Hm, and the end", ("Hm, and the end", "", [])),
    ("xml", "</think><tool_call><function=get><parameter=city>\n12\n\n</parameter></function>",
     ("", "", [("get", '{"city": "12\\n"}')])),
    ("xml", "</think><tool_call><function=get_more><parameter=unit>1</parameter>"
     '<parameter=at>[{"x": 1}]</parameter><parameter=all>True</parameter></function>',
     ("", "", [("get_more", '{"unit": "1", "at": [{"x": 1}], "all": true}')])),
    ("llama", BARE, ("", "", [GET])),
    ("llama", f"<|python_tag|>{BARE}; {BARE} Done", ("", "Done", [GET, GET])),
    ("mistral-list", f"[TOOL_CALLS] [{OBJECT}, {EMPTY}]", ("", "", [GET, NOW])),
    ("mistral-id", f"[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", ("", "", [GET])),
    ("mistral", f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]get[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
     ("Hm.", "So.", [GET, NOW])),
    ("granite", f"<|tool_call|>[{OBJECT}, {EMPTY}]", ("", "", [GET, NOW])),
    ("granite", f"<tool_call>[{EMPTY}]", ("", "", [NOW])),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Hello!", ("Hm.", "Hello!", [])),
    ("harmony", f"{ANALYSIS}<|channel|>commentary to=functions.get <|constrain|>json<|message|>"
     + ARGUMENTS, ("Hm.", "", [GET])),
    ("harmony", " to=functions.now<|channel|>commentary json<|message|>{}", ("", "", [NOW])),
    ("harmony", f"{ANALYSIS}<|channel|>fin", ("Hm.", "", [])),
]  # fmt: skip
ONLY_TEXT = [
    ("hermes", " a < b, <tool_ and <think> later \n"),
    ("hermes", f"So.\n<tool_call>\n{OBJECT[:-9]}"),
    ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "get", "city": "Oslo"}</tool_call>'),
    ("hermes", '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "get", "arguments": {"days": NaN}}</tool_call>'),
    ("hermes", f"<tool_call>{EMPTY} and more</tool_call>"),
    ("hermes", "<tool_call>" + "[" * 2000 + "]" * 2000),
    ("llama", '{"name": "now"}'),
    ("llama", '{"answer": 1} and so on'),
    ("llama", '<|python_tag|>search.call(query="x")'),
    ("mistral-list", f"[TOOL_CALLS][{EMPTY}, 3]"),
    ("mistral-list", "[TOOL_CALLS][]"),
    ("mistral", "[TOOL_CALLS]now[ARGS]{oops}"),
    ("harmony", "<|channel|>commentary to=functions.now<|message|>{oops} and on"),
    ("harmony", "No header."),
]


@cache
def chat(family, **options):
    return prepare(model(family), ASK, tools(), **options)


@pytest.mark.parametrize(("family", "text", "expected"), GOOD)
def test_each_form_is_read(family, text, expected):
    assert parsed(chat(family), text) == expected
    assert parsed(chat(family), text, range(len(text))) == expected


@pytest.mark.parametrize(("family", "text"), ONLY_TEXT, ids=range(len(ONLY_TEXT)))
def test_what_is_no_call_is_content_to_the_letter(family, text):
    assert parsed(chat(family), text) == ("", text, [])
    assert parsed(chat(family), text, range(len(text))) == ("", text, [])


STRING, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"oneOf": [STRING, NULL]}, "3.10", "3.10"),
        ({"oneOf": [STRING, NULL]}, "3", "3"),
        ({"oneOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL], "maxLength": 9}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/text"}], "minLength": 1}, "[1]", "[1]"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.1", 3.1),
        ({"type": "number"}, "3.10", 3.1),
        ({"enum": ["1", "2"]}, "3", "3"),
        ({}, "1e3", "1e3"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "array"}, "['red']", ["red"]),
        ({"type": "object"}, "{'a': (None, true), \"b\": -1,}", {"a": [None, True], "b": -1}),
        ({"type": "array"}, "[print(1)]", "[print(1)]"),
        (STRING, "['red']", "['red']"),
        (STRING, '"red"', '"red"'),
        ({"$ref": "#/properties/v"}, "1", 1),
    ],
)
def test_a_raw_argument_gets_the_type_of_its_schema(schema, text, value):
    offered = [tool("f", {"v": schema}, **{"$defs": {"text": STRING}})]
    reply = f"</think><tool_call><function=f><parameter=v>\n{text}\n</parameter></function>"
    _, _, calls = parsed(prepare(model("xml"), ASK, offered), reply)
    assert calls == [("f", json.dumps({"v": value}))]


def test_granites_tags_around_an_answer_are_no_content():
    granite = prepare(built("{# <think></think> <response></response> #}a", "", ""), ASK)
    text = "<think>Hm.</think>\n<response>Yes.</response>"
    assert parsed(granite, text, range(len(text))) == ("Hm.", "Yes.", [])


def test_an_xml_call_cut_anywhere_is_never_lost():
    for end in range(XML.index("</function>")):
        assert parsed(chat("xml"), "</think>" + XML[:end]) == ("", XML[:end], [])


@pytest.mark.parametrize("family", WITH_TOOLS)
@settings(max_examples=40)
@given(st.data())
def test_cuts_change_nothing(family, data):
    samples = [
        one[1] for one in GOOD + ONLY_TEXT if family.startswith(one[0]) and len(one[1]) < 999
    ]
    whole, place = st.sampled_from(samples), st.integers(0, 150)
    part = st.builds(lambda text, a, b: text[a : a + b], whole, place, place)
    text = "".join(data.draw(st.lists(whole | part | st.text(' \n"\\{}<', max_size=3), max_size=4)))
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=12))
    expected = parsed(chat(family), text)
    assert parsed(chat(family), text, cuts) == expected
    assert parsed(chat(family), text, range(len(text))) == expected


def test_text_is_not_held_longer_than_it_has_to_be():
    parser = chat("hermes").parser()
    assert parser.push("<think>Hm") == [{"reasoning_content": "Hm"}]
    assert parser.push("</think>So <to") == [{"content": "So"}]
    assert parser.push("p>") == [{"content": " <top>"}]
    assert len(parser.push(f"<tool_call>{EMPTY}</tool_call>")) == 2
    assert parser.finish_reason("length") == "length"


def test_without_tools_a_call_is_text():
    text = f"<tool_call>{EMPTY}</tool_call>"
    assert parsed(chat("hermes", tool_choice="none"), text) == ("", text, [])


def test_a_template_that_closes_the_thinking_leaves_content():
    closed = prepare(model("xml"), ASK, chat_template_kwargs={"enable_thinking": False})
    assert parsed(closed, "Hello") == ("", "Hello", [])
