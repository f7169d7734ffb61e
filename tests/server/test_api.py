"""The official client against a ring of two processes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.server.serving import samples, served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

ASK = [{"role": "user", "content": "Why is the sky blue?"}]
FIXED = {"temperature": 0, "extra_body": {"ignore_eos": True}}
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{{ opening or '' }}"
)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    model = Path(shutil.copytree(tiny, folder / "toy"))
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["chat_template"] = WITH_TOOLS
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    flags = "--local", 2, "-c", 1024, "--seed", 5, "--draft", "lookup"
    with served(folder, "-m", model, *flags) as server:
        yield server
        assert "Traceback" not in server.process.err


def chat(server, messages=ASK, **fields):
    return server.client.chat.completions.create(model="toy", messages=messages, **fields)


def complete(server, prompt="the sky is", **fields):
    return server.client.completions.create(model="toy", prompt=prompt, **fields)


def texts(chunks):
    found = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        part = getattr(choice, "delta", None) or getattr(choice, "message", None)
        text = part.content if part else choice.text
        found[choice.index] = found.get(choice.index, "") + (text or "")
    return [found[index] for index in sorted(found)]


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["toy"]
    assert server.client.models.retrieve("toy").id == "toy"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other/one")
    assert server.http.get("/health").json() == {"status": "ok"}


def test_a_chat_equals_the_python_api_streamed_or_not(server, alone):
    expected = alone.generate(ASK, temp=0, max_tokens=20, ignore_eos=True)
    reply = chat(server, max_completion_tokens=20, **FIXED)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (reply.model, reply.object, reply.expert_mode) == ("toy", "chat.completion", "solo")
    count = len(expected.prompt_tokens)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (count, count + 20)

    options = {"include_usage": True}
    *chunks, last = chat(server, max_tokens=20, stream=True, stream_options=options, **FIXED)
    assert texts(chunks) == [expected.text]
    assert [one.choices[0].delta.role for one in chunks] == ["assistant"] + [None] * len(chunks[1:])
    assert [one.choices[0].finish_reason for one in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 20)
    assert {one.id for one in chunks} == {last.id}


def test_a_streams_first_chunk_holds_its_first_token(server, alone):
    (a,) = alone.tokenize("a", raw=True)
    fields = {"logit_bias": {a: 100}, "max_tokens": 2, "temperature": 0, "stream": True}
    first, *_ = chat(server, **fields)
    assert (first.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", "a")
    for echo, expected in ((False, "a"), (True, "the sky isa")):
        chunks = complete(server, echo=echo, **fields)
        assert [one.choices[0].text for one in chunks] == [expected, "a", ""]
    (only,) = chat(server, **fields | {"max_tokens": 0})
    assert (only.choices[0].delta.role, only.choices[0].finish_reason) == ("assistant", "length")


def test_completions_take_text_ids_and_lists_of_them(server, alone):
    prompts = ["the sky is", "a user"]
    expected = [
        alone.generate(p, raw=True, temp=0, max_tokens=16, ignore_eos=True) for p in prompts
    ]
    wanted = [done.text for done in expected]
    ids = [done.prompt_tokens for done in expected]
    assert texts([complete(server, ids[0], **FIXED)]) == wanted[:1]  # 16 tokens by default
    assert texts(complete(server, ids, stream=True, **FIXED)) == wanted
    reply = complete(server, prompts, n=2, echo=True, **FIXED)
    assert texts([reply]) == [
        p + text for p, text in zip(prompts, wanted, strict=True) for _ in "12"
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 64)


def test_sampling_has_the_defaults_of_openai_and_of_the_flags(server, alone):
    def sampled(seed):
        plain = {"temp": 1, "top_k": 0, "top_p": 1, "min_p": 0}
        return alone.generate(ASK, seed=seed, max_tokens=12, **plain).text

    assert texts([chat(server, max_tokens=12)]) == [sampled(5)]
    expected = [sampled(seed) for seed in (7, 8, 9)]
    assert len(set(expected)) == 3
    assert texts([chat(server, max_tokens=12, seed=7, n=3)]) == expected
    assert texts(chat(server, max_tokens=12, seed=7, n=3, stream=True)) == expected


def test_bias_penalties_and_stops(server, alone):
    a, b = (alone.tokenize(letter, raw=True)[0] for letter in "ab")
    fields = {"logit_bias": {a: 100, b: 80}, "max_tokens": 40, "temperature": 0}
    assert texts([chat(server, **fields)]) == ["a" * 40]
    (mixed,) = texts([chat(server, frequency_penalty=2, **fields)])
    assert set(mixed) == {"a", "b"}
    fields |= {"frequency_penalty": 2, "stop": ["zz", "ab"]}
    *_, last = chunks = list(chat(server, stream=True, **fields))
    assert texts(chunks) == texts([chat(server, **fields)]) == [mixed.partition("ab")[0]]
    assert last.choices[0].finish_reason == "stop"


def test_logprobs_of_a_chat(server, alone):
    fields = {"max_tokens": 12, "logprobs": True, "top_logprobs": 3, **FIXED}
    entries = chat(server, **fields).choices[0].logprobs.content
    expected = alone.generate(ASK, temp=0, max_tokens=12, ignore_eos=True)
    assert [entry.logprob for entry in entries] == expected.logprobs
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert (len(values), values) == (3, sorted(values, reverse=True))
        assert entry.bytes in [other.bytes for other in entry.top_logprobs]
    parts = [chunk.choices[0].logprobs for chunk in chat(server, stream=True, **fields)]
    assert [entry for part in parts if part for entry in part.content] == entries


def test_logprobs_of_a_completion(server, alone):
    (token,) = alone.tokenize(" the", raw=True)
    fields = {"logit_bias": {token: 100}, "logprobs": 2, "max_tokens": 3, "temperature": 0}
    found = complete(server, "héllo", **fields).choices[0].logprobs
    assert (found.tokens, found.text_offset) == ([" the"] * 3, [5, 9, 13])
    assert [top[" the"] for top in found.top_logprobs] == found.token_logprobs
    assert all(len(top) in (2, 3) for top in found.top_logprobs)
    parts = [one.choices[0].logprobs for one in complete(server, "héllo", stream=True, **fields)]
    assert [offset for part in parts if part for offset in part.text_offset] == [5, 9, 13]


def test_emoji_split_across_tokens_come_whole(server):
    text = "👩‍🚀 é\u2028🎉"
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": text}}}
    chunks = chat(server, response_format=shape, stream=True, logprobs=True, temperature=0)
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].delta.content]
    assert json.loads("".join(choice.delta.content for choice in choices)) == text
    assert max(len(choice.logprobs.content) for choice in choices) >= 4
    for choice in choices[1:]:  # white space before the first is left out of the content
        data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert data.decode() == choice.delta.content


def test_thinking_comes_apart(server, alone):
    (a,) = alone.tokenize("a", raw=True)
    fields = {"logit_bias": {a: 100}, "max_tokens": 5, "temperature": 0}
    fields["extra_body"] = {"chat_template_kwargs": {"opening": "<think>\n"}}
    message = chat(server, **fields).choices[0].message
    assert (message.reasoning_content, message.content or "") == ("aaaaa", "")
    deltas = [chunk.choices[0].delta for chunk in chat(server, stream=True, **fields)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "aaaaa"
    assert not any(delta.content for delta in deltas)


def test_json_cannot_stall_on_white_space(server, alone):
    (space,) = alone.tokenize(" ", raw=True)
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1]}}}
    reply = chat(server, response_format=shape, logit_bias={space: 100}, temperature=0)
    assert texts([reply]) == ["[ 1 ]"]


def test_drafts_and_cached_tokens_are_counted(server, alone):
    def totals():
        found = samples(server)
        return [found[f"{kind}_tokens_total", "toy"] for kind in ("cached", "accepted", "drafted")]

    (token,), before = alone.tokenize(" the", raw=True), totals()
    fields = {"logit_bias": {token: 100}, "max_tokens": 40, "temperature": 0}
    usages = [complete(server, [token] * 200, **fields).usage for _ in range(2)]
    cached, accepted, drafted = (now - then for now, then in zip(totals(), before, strict=True))
    assert cached == sum(usage.prompt_tokens_details.cached_tokens for usage in usages) > 150
    assert 0 < accepted <= drafted


def test_a_streamed_tool_round_trip(server, alone):
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    function = {"name": "weather", "parameters": parameters, "strict": True}
    fields = {"model": "toy", "tools": [{"type": "function", "function": function}]}
    fields |= {"temperature": 0}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with server.client.chat.completions.stream(messages=ASK, **fields, **forced) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )

    def answer(result):
        messages = [
            *ASK,
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
        *chunks, last = server.client.chat.completions.create(
            messages=messages,
            max_tokens=8,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
            **fields,
        )
        assert chunks[-1].choices[0].finish_reason == "length"
        return last.usage.prompt_tokens

    assert answer("7 °C") - answer("") == len(alone.tokenize("7 °C", raw=True))


def test_requests_at_once_equal_those_alone(server, alone):
    prompts = [f"{'the ' * count}sky" for count in range(8)]
    with ThreadPoolExecutor(8) as threads:
        got = threads.map(lambda p: texts(complete(server, p, stream=True, **FIXED))[0], prompts)
    options = {"raw": True, "temp": 0, "max_tokens": 16, "ignore_eos": True}
    assert list(got) == [alone.generate(prompt, **options).text for prompt in prompts]


def test_a_reply_ends_where_the_context_does(server):
    reply = complete(server, [1] * 1020, max_tokens=5000, **FIXED)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1024)
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            complete(server, ["fits", [1] * 1024], stream=stream)
        assert refusal.value.code == "context_length_exceeded"


def test_the_reply_says_which_expert_mode_was_applied(server):
    wish = {"extra_body": {"expert_mode": "combined"}, "max_tokens": 1}
    assert chat(server, **wish).expert_mode == "solo"  # this ring has no peer for experts
    assert list(chat(server, stream=True, **wish))[-1].expert_mode == "solo"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ("chat/completions", {"messages": None}, "messages is required"),
        ("chat/completions", {"temperature": 3}, "temperature must be a number from 0 to 2"),
        ("chat/completions", {"n": True}, "n must be"),
        ("chat/completions", {"max_tokens": 10**400}, "max_tokens must be"),
        ("chat/completions", {"stream": "yes"}, "stream must be true or false"),
        ("chat/completions", {"top_logprobs": 2}, "needs logprobs"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"logit_bias": {"x": 1}}, "logit_bias"),
        ("chat/completions", {"logit_bias": {"99999": 1}, "stream": True}, "logit_bias"),
        ("chat/completions", {"expert_mode": "best"}, "expert_mode"),
        ("completions", {"prompt": [1, "a"]}, "prompt must be"),
        ("completions", {"prompt": [99999]}, "not a token id"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "130 choices"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"best_of": 3}, "best_of"),
        ("moderations", {}, "/v1/moderations is not supported"),
        ("embeddings", {"input": "a"}, "makes no embeddings"),
    ],
)
def test_a_bad_or_unsupported_request_is_named(server, route, fields, named):
    base = {"messages": ASK} if "chat" in route else {"prompt": "a"}
    response = server.http.post(f"/v1/{route}", json=base | fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert named in error["message"]
    assert (set(error), error["type"]) == (
        {"message", "type", "param", "code"},
        "invalid_request_error",
    )


def test_fields_that_ask_for_nothing_pass(server):
    harmless = {"user": "me", "store": False, "modalities": ["text"], "audio": None, "stop": None}
    assert chat(server, max_tokens=1, **harmless).usage.completion_tokens == 1
