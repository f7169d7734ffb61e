"""Chat templates render as transformers renders them, and fail with a cause."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipeline.errors import InputError
from pipeline.model.tokenizer.chat_template import ChatTemplate

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
CHAT = [
    {"role": "system", "content": 'Be <brief> & "précis".'},
    {"role": "user", "content": " Hello {{ 1 }}\n"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Bye"},
]
TEMPLATES = {
    "whitespace": """{{ bos_token }}
{% for message in messages %}
    {% if message.role != 'system' %}
[{{ message['role'] }}] {{ message.content | trim }}{{ eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
""",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
    "{{ m.content }}{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}",
    "tojson": "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
    "generation": "{% set n = 0 %}{% for m in messages %}{% generation %}{% set n = 1 %}"
    "{{ m.content }}{% endgeneration %}{{ n }}{% endfor %}",
    "date": "{{ strftime_now('%Y') }}",
    "absent names": "{{ tools is none }}{{ documents is none }}{{ pad_token is defined }}{{ x }}",
}


def render(source, messages=CHAT, add_generation_prompt=True):
    return ChatTemplate({"default": source}, SPECIAL).render(messages, add_generation_prompt)


@pytest.mark.parametrize("prompt", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_renders_as_transformers_does(name, prompt):
    expected, _ = render_jinja_template(
        [CHAT], chat_template=TEMPLATES[name], add_generation_prompt=prompt, **SPECIAL
    )
    assert render(TEMPLATES[name], CHAT, prompt) == expected[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refuses this chat: roles must"),
        ("a\n{% endfor %}", "line 2"),
        ("{% break %}", "SyntaxError"),
        ("{{ 1 + messages[0].content }}", "TypeError"),
        ("{{ messages[9].content }}", "UndefinedError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{% set own = [] %}{{ own.append(messages) }}{{ own[0].pop() }}", "SecurityError"),
        ("chatml-v2", "only a name, 'chatml-v2'"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        (b"\xff", "UnicodeDecodeError"),
        (7, "not text"),
    ],
)
def test_a_failing_template_names_the_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        render(source)


def test_a_template_may_keep_a_queue_in_a_list_of_its_own():
    source = (
        "{% set all = namespace(roles=[]) %}"
        "{% for m in messages %}{% set _ = all.roles.append(m.role) %}{% endfor %}"
        "{{ all.roles.pop(0) }} {{ all.roles | tojson }} {{ [] }}"
    )
    template = ChatTemplate({"default": source}, SPECIAL)
    assert {template.render(CHAT[:2], True) for _ in range(2)} == {'system ["user"] []'}


def test_named_templates_need_a_default():
    with pytest.raises(InputError, match="among rag, tool_use"):
        ChatTemplate({"rag": "a", "tool_use": "b"}, SPECIAL).render(CHAT, True)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one or more"),
        ("hello", "one or more"),
        (["hello"], "message 0 needs a 'role'"),
        ([CHAT[0], {"role": "user", "content": None}], "message 1 needs a 'content'"),
    ],
)
def test_malformed_messages_are_refused(messages, cause):
    with pytest.raises(InputError, match=cause):
        render("{{ messages }}", messages)
