"""Request bodies: what passes, what is refused under which name, and the memory that takes."""

import json
import tracemalloc

import pytest
from pydantic import ValidationError

from pipeline.server import admission
from pipeline.server.protocol import CancelRequest, ChatRequest, RestoreRequest, TextRequest
from pipeline.server.responses import ApiError

USER = {"role": "user", "content": "a"}
MANY = 20_000


def chat(**fields):
    return ChatRequest, {"messages": [USER]} | fields


def text(**fields):
    return TextRequest, {"prompt": "a"} | fields


@pytest.mark.parametrize(
    ("case", "code", "param"),
    [
        (chat(n="1"), "invalid_value", "n"),
        (chat(seed=1.5), "invalid_value", "seed"),
        (chat(top_p=True), "invalid_value", "top_p"),
        (chat(top_p="1"), "invalid_value", "top_p"),
        (chat(stream=1), "invalid_value", "stream"),
        (chat(request_id="a\n"), "invalid_value", "request_id"),
        (chat(stop=["a", 1]), "invalid_value", "stop"),
        (chat(logit_bias={"1": True}), "invalid_value", "logit_bias"),
        (chat(messages=None), "missing_required_parameter", "messages"),
        (chat(messages=[USER, 1]), "invalid_value", "messages[1]"),
        (chat(messages=[USER | {"content": [{"type": "text"}]}]),
         "invalid_value", "messages[0].content[0].text"),
        (chat(response_format={"type": "json_schema", "json_schema": {}}),
         "invalid_value", "response_format.json_schema.schema"),
        (chat(mirostat=2), "unsupported_parameter", "mirostat"),
        (chat(guided_regex="a"), "unsupported_parameter", "guided_regex"),
        (chat(continue_final_message=True), "invalid_value", "continue_final_message"),
        (text(prompt=[True]), "invalid_value", "prompt"),
        (text(logprobs=True), "invalid_value", "logprobs"),
        (text(best_of=2), "unsupported_parameter", "best_of"),
        ((CancelRequest, {"id": 1}), "invalid_value", "id"),
        ((RestoreRequest, {"model": 1}), "invalid_value", "model"),
    ],
)  # fmt: skip
def test_a_refusal_begins_with_the_fields_name(case, code, param):
    model, body = case
    with pytest.raises(ApiError) as caught:
        model.parse(body)
    error = caught.value
    assert (error.status, error.code, error.param) == (400, code, param)
    assert error.message.startswith(f"{param} ")


def test_null_is_absent_and_a_whole_float_is_an_integer():
    model, body = text(unknown=None, stream=None, logprobs=False, top_k=-1.0, max_tokens=0, seed=7)
    request = model.parse(body)
    assert (request.stream, request.alternatives) == (False, None)
    options = request.options_for(2, {"top_k": 40})
    assert (options["top_k"], options["max_tokens"], options["seed"]) == (0, 0, 9)


def test_an_unknown_field_is_logged_once_and_changes_nothing(caplog):
    model, body = chat(temprature=0, stop="", typical_p=1, n_predict=3, stream_options={"odd": 1})
    for _ in range(2):
        options = model.parse(body).options_for(0, {})
    assert (options["temp"], options["max_tokens"], "stop" in options) == (1, 3, False)
    assert len(caplog.messages) == 3
    assert caplog.messages[1].endswith("is ignored; try temperature")


@pytest.mark.parametrize(
    "fields", [{"enable_thinking": False}, {"thinking": {"type": "disabled"}}, {"reasoning": False}]
)
def test_each_way_to_turn_thinking_off(fields):
    assert ChatRequest.parse(chat(**fields)[1]).template_variables() == {"enable_thinking": False}


CALL = {"id": "a", "function": {"name": "f"}}
LARGE = {
    "messages": chat(messages=[{"role": "assistant"}] * MANY),
    "bad messages": chat(messages=[0] * MANY),
    "parts": chat(messages=[USER | {"content": [{"type": "text", "text": ""}] * MANY}]),
    "bad parts": chat(messages=[USER | {"content": [0] * MANY}]),
    "calls": chat(messages=[{"role": "assistant", "tool_calls": [CALL] * MANY}]),
    "bad calls": chat(messages=[{"role": "assistant", "tool_calls": [0] * MANY}]),
    "bad biases": chat(logit_bias={f"x{n}": "" for n in range(MANY)}),
    "unknown keys": chat(**{f"x{n}": 0 for n in range(MANY)}),
    "tokens": text(prompt=[1000] * MANY),
    "bad prompts": text(prompt=[None] * MANY),
}


@pytest.mark.parametrize("case", LARGE)
def test_validation_stays_within_the_memory_that_was_claimed(case):
    model, body = LARGE[case]
    data = bytearray(json.dumps(body, separators=",:").encode())
    errors = 0  # each takes memory that Python does not see
    tracemalloc.start()
    try:
        model.model_validate(admission._decode(data))
    except ValidationError as refusal:
        errors = refusal.error_count()
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert errors < 10
    assert peak < admission.memory_for(data)
