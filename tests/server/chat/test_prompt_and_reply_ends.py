"""Where a prompt leaves off, what reaches it, and where the reply ends."""

import json

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipeline.server.chat import prepare_text
from pipeline.server.responses import ApiError
from tests.server.chat.chat_models import ASK, CHANNEL_MARKS, built, model, parsed, prepare, tools
from tests.server.chat.test_enforcing import FORMAT
from tests.server.chat.test_preparing import ROUND
from tests.server.chat.test_replies import ANALYSIS


def turns(content="m.content", last="", before=""):
    return (
        "{% for m in messages %}" + before + "<|start|>{{ m.role }}:{{ " + content + " }}<eos>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant:" + last + "{% endif %}"
    )


def chatml(*parts, **named):
    return built(turns(*parts, **named), "<|start|>", "<think> </think>")


SWITCHED = "{% if enable_thinking is false %}<think></think>{% endif %}"
# As gpt-oss's, it writes only a first system message.
GPT_OSS = built(
    "{{ reasoning_effort }}{% for m in messages if m == messages[0] or m.role != 'system' %}"
    "<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    CHANNEL_MARKS,
    "",
)  # fmt: skip


def said(content, **more):
    return [*ASK, {"role": "assistant", "content": content, **more}]


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("begun", ["The sky", "The sky \n", "Go."])
def test_an_unfinished_turn_is_continued_as_in_transformers(content, begun):
    one = chatml(content, last="<think>")
    (expected,), _ = render_jinja_template(
        [said(begun)], chat_template=turns(content), continue_final_message=True
    )
    chat = prepare(one, said(begun))
    assert one.text(chat) == expected
    assert one.prompts.prepare(said(begun), raw=False).tokens == chat.prompt.tokens
    assert parsed(chat, " is <think>") == ("", " is <think>", [])


def test_a_turn_that_is_empty_or_said_to_be_finished_is_followed_by_a_new_one():
    one = chatml()
    assert one.text(prepare(one, said(""))) == one.text(prepare(one, ASK))
    assert one.text(prepare(one, said("A"), add_generation_prompt=True)).endswith(
        "A<eos><|start|>assistant:"
    )


@pytest.mark.parametrize(
    ("one", "messages", "end", "reply"),
    [
        (chatml(), said("<think>Let me"), ":<think>Let me", " see.</think>Yes."),
        (chatml(last="<think>\n"), said("", reasoning="Let me"), ":<think>\nLet me",
         " see.</think>Yes."),
        (GPT_OSS, said("", reasoning="Let me"), "assistant<|channel|>analysis<|message|>Let me",
         " see.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
    ],
)  # fmt: skip
def test_unfinished_reasoning_is_continued(one, messages, end, reply):
    chat = prepare(one, messages)
    assert one.text(chat).endswith(end)
    assert parsed(chat, reply) == (" see.", "Yes.", [])


@pytest.mark.parametrize("one", [chatml(), GPT_OSS])
@pytest.mark.parametrize("begun", ['{"name": "é', "Here it is:"])
def test_a_schema_holds_for_the_whole_of_a_value_that_was_begun(one, begun):
    chat = prepare(one, said(begun), response_format=FORMAT)
    _, content, _ = parsed(chat, one.babble(chat.prompt, 0).text)
    assert list(json.loads(begun.removeprefix("Here it is:") + content)) == ["name", "ok"]
    whole = prepare(one, said('{"name": "", "ok": 1}'), response_format=FORMAT)
    assert one.babble(whole.prompt, 0).text == ""
    with pytest.raises(ApiError, match="begins no value"):
        prepare(one, said('{"other"'), response_format=FORMAT)


@pytest.mark.parametrize(
    ("one", "effort", "end"),
    [
        (chatml(last=SWITCHED), "none", ":<think></think>"),
        (chatml(last=SWITCHED), "low", "assistant:"),
        (chatml(last="{% if thinking %}<think>{% endif %}"), "high", ":<think>"),
        (chatml(last="<think>"), "none", ":<think>\n</think>\n\n"),
        (chatml(last="{#</think>#}"), "none", ":<think>\n\n</think>\n\n"),
        (chatml(), "none", "assistant:"),
        (GPT_OSS, "none", "low<|start|>user<|message|>Go.<|end|><|start|>assistant<|channel|>final"
         "<|message|>"),
    ],
)  # fmt: skip
def test_the_effort_switches_thinking(one, effort, end):
    chat = prepare(one, ASK, chat_template_kwargs={"reasoning_effort": effort})
    assert one.text(chat).endswith(end)
    assert effort != "none" or parsed(chat, "Yes.") == ("", "Yes.", [])


def test_gpt_oss_can_call_with_no_effort():
    one = model("harmony")
    chat = prepare(
        one, ROUND, tools(), "required", chat_template_kwargs={"reasoning_effort": "none"}
    )
    assert one.text(chat).endswith(ANALYSIS.replace("Hm.", ""))
    reasoning, _, calls = parsed(chat, one.babble(chat.prompt, 0).text)
    assert (reasoning, len(calls)) == ("", 1)


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_earlier_thinking_reaches_the_template(given, read):
    one = chatml(f"m.{read} ~ m.content")
    assert ":Hm.Yes." in one.text(prepare(one, [*said("Yes.", **{given: "Hm."}), *ASK]))


LATER = [*said("Yes."), {"role": "system", "content": "Be brief."}, *ASK]
REFUSES = "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(
    ("one", "part"),
    [
        (chatml(), "<|start|>system:Be brief.<eos><|start|>user:Go."),
        (chatml(before=REFUSES), "Yes.<eos><|start|>user:Be brief.\n\nGo."),
        (chatml(before="{% if m.role == 'system' %}{% continue %}{% endif %}"), "Be brief.\n\nGo."),
        (GPT_OSS, "Yes.<|end|><|start|>developer<|message|>Be brief.<|end|><|start|>user"),
    ],
)
def test_a_later_system_message_counts_in_its_place(one, part):
    assert part in one.text(prepare(one, LATER))


def stopped(one, prompt, text, stop):
    """What comes out of a model that writes this text, and whether it was stopped."""
    wanted = one.tokenizer.encode(text)
    rows = np.eye(one.tokenizer.embeddings, dtype=np.float32)
    done = one.run(
        prompt, lambda reply: rows[wanted[len(reply)]], temp=0, max_tokens=len(wanted), stop=stop
    )
    return done.text, done.finish_reason == "stop"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["<|start|>"], ("a\n", True)),
        (["\n<|start|>user"], ("a", True)),
        (["<|start|>x", "\n<|start|>usa"], ("a\nuser", False)),
        (["start", ">"], ("a\nuser", False)),
    ],
)
def test_a_stop_string_may_name_a_control_token(stop, expected):
    one = chatml()
    for prompt in (prepare(one, ASK).prompt, prepare_text(one, "a")):
        assert stopped(one, prompt, "a\n<|start|>user", stop) == expected


@pytest.mark.parametrize(
    ("one", "reasoning"),
    [
        (model("hermes"), "\n<think>A.\nHm.</think>\n\n"),
        (model("xml"), "A.\n</think>\n\n"),
        (model("mistral"), "[THINK]A.\n[/THINK]"),
        (model("hermes"), ""),
        (GPT_OSS, f"{ANALYSIS}<|channel|>final<|message|>"),
    ],
)
def test_stop_strings_apply_to_the_answer_alone(one, reasoning):
    stop = [".", "\n", "<", "assistant"]
    for prompt in (prepare(one, ASK).prompt, one.prompts.prepare(ASK, raw=False)):
        assert stopped(one, prompt, f"{reasoning}Yes. No", stop) == (f"{reasoning}Yes", True)


def test_a_stop_string_may_end_the_reasoning_or_what_only_looked_like_some():
    one = model("hermes")
    prompt = one.prompts.prepare("Go.", raw=False)
    assert stopped(one, prompt, "<think>A.</think>B", ["</think>", "."]) == ("<think>A.", True)
    assert stopped(one, prompt, " <thin ice", ["<"]) == (" ", True)
    assert stopped(one, prompt, " \n", ["\n"]) == (" ", True)
