"""Responses, Messages and Ollama's API through their official clients, and routes for editors."""

import json
import re
import shutil
from pathlib import Path

import anthropic
import ollama
import openai
import pytest

from pipeline import Ring
from tests.processes import eventually
from tests.server.serving import samples, served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
both_ways = pytest.mark.parametrize("streamed", [False, True])

ASK = [{"role": "user", "content": "Why is the sky blue?"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": SCHEMA}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{{ opening or '' }}"
    "{% if enable_thinking %}{{ '<thi' + 'nk>' }}{% endif %}"
)
GREEDY, ENDLESS, OSLO = {"temperature": 0}, {"ignore_eos": True}, {"city": "Oslo"}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("apis")
    model = Path(shutil.copytree(tiny, folder / "toy"))
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    flags = "-c", 4096, "--api-key", "other", "--session-dir", folder / "sessions"
    with served(folder, "-m", model, *flags, "--system", "Be brief.", key="mine") as server:
        server.folder, direct = model, anthropic.DefaultHttpxClient(trust_env=False)
        server.claude = anthropic.Anthropic(
            base_url=server.url, api_key="mine", max_retries=0, http_client=direct
        )
        server.ollama = ollama.Client(
            server.url, headers={"authorization": "Bearer mine"}, trust_env=False
        )
        yield server
        server.claude.close()
        server.ollama._client.close()
        assert "Traceback" not in server.process.err


def respond(server, streamed, **fields):
    fields = {"model": "toy", "input": ASK, **GREEDY} | fields
    if not streamed:
        return server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == final.output_text
    )
    return final


def message(server, streamed, extra=None, **fields):
    fields = {
        "model": "toy",
        "messages": ASK,
        "max_tokens": 200,
        "extra_body": GREEDY | (extra or {}),
    } | fields
    if not streamed:
        return server.claude.messages.create(**fields)
    with server.claude.messages.stream(**fields) as stream:
        return stream.get_final_message()


def chat(server, streamed, messages=ASK, options=None, **fields):
    reply = server.ollama.chat(
        "toy:latest", messages, stream=streamed, options=GREEDY | (options or {}), **fields
    )
    parts = list(reply) if streamed else [reply]
    last = parts[-1].model_copy(deep=True)
    for key in "content", "thinking":
        last.message[key] = "".join(getattr(part.message, key) or "" for part in parts)
    last.message.tool_calls = [call for part in parts for call in part.message.tool_calls or ()]
    return last


@both_ways
def test_one_chat_gives_the_same_tokens_through_all_four(server, streamed):
    usual = server.client.chat.completions.create(
        model="toy", messages=ASK, max_tokens=12, **GREEDY, extra_body=ENDLESS
    )
    expected = usual.choices[0].message.content, usual.usage.prompt_tokens, 12
    one = respond(server, streamed, max_output_tokens=12, extra_body=ENDLESS)
    assert (one.output_text, one.usage.input_tokens, one.usage.output_tokens) == expected
    assert (one.status, one.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    two = message(server, streamed, ENDLESS, max_tokens=12)
    read = two.usage.input_tokens + two.usage.cache_read_input_tokens
    assert (two.content[0].text, read, two.usage.output_tokens) == expected
    assert two.stop_reason == "max_tokens"
    assert server.claude.messages.count_tokens(model="toy", messages=ASK).input_tokens == read
    three = chat(server, streamed, options={"num_predict": 12, "num_keep": 4, **ENDLESS})
    assert (three.message.content, three.prompt_eval_count, three.eval_count) == expected
    plain = server.ollama.generate(
        "toy", ASK[0]["content"], options=GREEDY | ENDLESS | {"num_predict": 12}
    )
    assert (plain.response, plain.done_reason) == (expected[0], "length")
    stop = re.findall("[ -~]+", expected[0])[-1]
    assert message(server, streamed, ENDLESS, stop_sequences=["\0\0", stop]).stop_sequence == stop


@both_ways
def test_a_tool_loop_in_responses_with_and_without_the_store(server, streamed):
    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
    asked = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    first = respond(server, streamed, **asked)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments), first.status) == ("weather", OSLO, "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    stored = respond(server, streamed, input=[result], previous_response_id=first.id, **asked)
    resent = respond(server, streamed, input=[*ASK, call.to_dict(), result], store=False, **asked)
    assert stored.usage.input_tokens == resent.usage.input_tokens > first.usage.input_tokens
    assert server.client.responses.retrieve(stored.id).output[0].call_id == stored.output[0].call_id
    server.client.responses.delete(stored.id)
    for gone in stored, resent:
        with pytest.raises(openai.NotFoundError):
            respond(server, streamed, previous_response_id=gone.id)
    assert server.process.err.count('tools of type "web_search" cannot be run') == 1


def test_a_request_in_the_shape_of_codex(server):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [
        *(
            said("developer", "Sandboxed."),
            said("user", "<environment_context>"),
            said("user", "Fix."),
        ),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
    ]
    tools = [
        {"type": "function", "strict": False, **FUNCTION},
        {"type": "custom"},
        {"type": "namespace"},
    ]
    body = {
        "instructions": "Code.",
        "input": items,
        "tools": tools,
        "tool_choice": "auto",
        "store": False,
    }
    body |= {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "stream": True,
    }
    body |= {
        "client_metadata": {},
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
        "max_output_tokens": 2,
    }
    names = re.findall(
        "^event: response.(.*)",
        server.http.post("/v1/responses", json=body | ENDLESS | GREEDY).text,
        re.MULTILINE,
    )
    assert (names[:2], names[-2:]) == (
        ["created", "in_progress"],
        ["output_item.done", "incomplete"],
    )


@both_ways
def test_a_coding_agents_tool_loop_in_messages_hits_the_prefix_cache(server, streamed):
    def turn(messages, stamp):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}
        ]
        system.append(
            {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}}
        )
        tools, choice = (
            [{"name": "weather", "input_schema": SCHEMA}],
            {"type": "tool", "name": "weather"},
        )
        extra = {"context_management": {"edits": []}, "metadata": {"user_id": "u"}}
        return message(
            server,
            streamed,
            extra,
            system=system,
            messages=messages,
            tools=tools,
            tool_choice=choice,
        )

    first = turn(ASK, "1a")
    (call,) = first.content
    assert (call.name, call.input, first.stop_reason) == ("weather", OSLO, "tool_use")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Rain."}],
    }
    later = [
        {"role": "assistant", "content": [call.to_dict()]},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    cached = turn([*ASK, *later], "2b").usage.cache_read_input_tokens
    assert cached >= first.usage.input_tokens + first.usage.cache_read_input_tokens


@both_ways
def test_a_tool_loop_and_a_format_in_ollama(server, streamed):
    forced = {"tool_choice": "required", "parallel_tool_calls": False}  # for random weights
    tools = [{"type": "function", "function": FUNCTION}]
    first = chat(server, streamed, options=forced, tools=tools)
    (call,) = first.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", OSLO)
    result = {"role": "tool", "tool_name": "weather", "content": "Rain."}
    second = chat(server, streamed, [*ASK, first.message, result], forced, tools=tools)
    assert second.prompt_eval_count > first.prompt_eval_count
    assert json.loads(chat(server, streamed, format=SCHEMA).message.content) == OSLO


@both_ways
def test_thinking_and_structured_output(server, streamed):
    thought = chat(
        server, streamed, options={"num_predict": 4, **ENDLESS}, think=True
    ).message.thinking
    assert thought
    reply = respond(
        server, streamed, reasoning={"effort": "low"}, max_output_tokens=4, extra_body=ENDLESS
    )
    assert (
        reply.output[0].content[0].text,
        reply.usage.output_tokens_details.reasoning_tokens,
    ) == (thought, 4)
    blocks = message(
        server, streamed, ENDLESS, thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=20
    ).content
    assert ([block.type for block in blocks], blocks[0].thinking) == (["thinking", "text"], thought)
    wanted = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    assert json.loads(respond(server, streamed, text=wanted).output_text) == OSLO


def test_the_older_functions(server):
    asked = {"model": "toy", "functions": [FUNCTION], "function_call": {"name": "weather"}}
    (first,) = server.client.chat.completions.create(messages=ASK, **asked).choices
    assert (first.finish_reason, first.message.function_call.name) == ("function_call", "weather")
    later = [first.message.to_dict(), {"role": "function", "name": "weather", "content": "Rain."}]
    chunks = server.client.chat.completions.create(messages=[*ASK, *later], stream=True, **asked)
    calls = [call for chunk in chunks if (call := chunk.choices[0].delta.function_call)]
    assert json.loads("".join(call.arguments for call in calls)) == OSLO


@both_ways
def test_each_client_understands_an_error(server, streamed):
    long = [{"role": "user", "content": "sky " * 5000}]
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        respond(server, streamed, input=long)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        message(server, streamed, messages=long)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    with pytest.raises(ollama.ResponseError, match=r"^the prompt is too long"):
        chat(server, streamed, long)
    with pytest.raises(anthropic.BadRequestError, match=r"content\[0\] is of type .document"):
        message(server, streamed, messages=[{"role": "user", "content": [{"type": "document"}]}])
    assert server.claude.messages.count_tokens(model="toy", messages=long).input_tokens > 4096


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages", "/api/chat"])
def test_leaving_a_stream_cancels_it(server, route):
    endless = {"model": "toy", "stream": True, "extra_body": ENDLESS}
    stream = {
        "/v1/responses": lambda: server.client.responses.create(input=ASK, **endless),
        "/v1/messages": lambda: server.claude.messages.create(
            messages=ASK, max_tokens=4000, **endless
        ),
        "/api/chat": lambda: server.ollama.chat("toy", ASK, stream=True, options=ENDLESS),
    }[route]()
    next(iter(stream))
    stream.close()
    eventually(
        lambda: ("requests_total", route, "499") in samples(server), lambda: server.process.err
    )


def test_users_share_no_cache_response_session_or_request(server):
    def post(key, route, **body):
        return server.http.post(route, json=body, headers={"authorization": f"Bearer {key}"})

    def cached(key):
        usage = post(key, "/completions", prompt="a secret " * 40, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("mine"), cached("other")] == [0, 0]
    assert cached("other") > 40
    id = post("mine", "/responses", input="a", max_output_tokens=1).json()["id"]
    assert post("other", "/responses", input="a", previous_response_id=id).status_code == 404
    assert post("mine", "/v1/sessions/s/save", prompt="a b c").is_success
    assert [post(key, "/v1/sessions/s/restore").status_code for key in ("other", "mine")] == [
        404,
        200,
    ]
    body = {"prompt": "a", "max_tokens": -1, "stream": True, "request_id": "r", **ENDLESS}
    with server.http.stream("POST", "/v1/completions", json=body):
        assert [post(key, "/v1/cancel", id="r").status_code for key in ("other", "mine")] == [
            404,
            200,
        ]


def test_each_request_is_logged_without_its_text(server):
    server.http.post("/chat/completions", json={"messages": [{"role": "private words"}]})
    server.http.post(
        "/chat/completions",
        json={
            "messages": [{"role": "user", "content": "private words"}],
            "max_tokens": 3,
            **ENDLESS,
        },
    )
    line = r"POST /chat/completions 200 in .* s: \d+ tokens in, \d+ cached, 3 out, the first after"
    eventually(lambda: re.search(line, server.process.err), lambda: server.process.err)
    assert re.search(r"POST /chat/completions 400 .*messages\[0\].role", server.process.err)
    assert "private" not in server.process.err


def test_prompt_logprobs_equal_the_score_and_those_of_a_reply(server):
    def complete(prompt, **fields):
        return server.client.completions.create(
            model="toy", prompt=prompt, logprobs=2, **GREEDY, **fields
        )

    tokens = server.http.post("/tokenize", json={"content": "the sky is " * 30}).json()["tokens"]
    (echoed,) = complete(tokens, echo=True, max_tokens=0).choices
    with Ring(server.folder, threads=1) as ring:
        assert echoed.logprobs.token_logprobs == [None, *ring.score(tokens)]
        reply = ring.generate(tokens, temp=0, max_tokens=3, ignore_eos=True)
        assert ring.score(tokens + reply.tokens)[-3:] == reply.logprobs
    assert echoed.text == server.http.post("/detokenize", json={"tokens": tokens}).json()["content"]
    chunks = complete(tokens, echo=True, max_tokens=3, stream=True, extra_body=ENDLESS)
    streamed = [
        one for c in chunks if c.choices[0].logprobs for one in c.choices[0].logprobs.token_logprobs
    ]
    assert streamed == echoed.logprobs.token_logprobs + reply.logprobs
    assert complete(tokens[:1], echo=True, max_tokens=0).choices[0].logprobs.top_logprobs == [None]


def test_min_tokens_holds_back_the_end(server):
    (end,) = server.http.post("/tokenize", json={"content": "<|im_end|>"}).json()["tokens"]
    body = {"messages": ASK, "logit_bias": {str(end): 100}}
    replies = [
        server.http.post("/v1/chat/completions", json=body | {"min_tokens": n}) for n in (0, 5)
    ]
    assert [reply.json()["usage"]["completion_tokens"] for reply in replies] == [1, 6]


def test_what_editors_ask_about_the_model(server):
    assert server.http.get("/models").json()["data"][0]["context_length"] == 4096
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 4096
    assert re.fullmatch(r"[\d.]+", server.http.get("/api/version").json()["version"])
    assert [one.model for one in (*server.ollama.list().models, *server.ollama.ps().models)] == [
        "toy"
    ] * 2
    shown = server.ollama.show("toy")
    assert "tools" in shown.capabilities
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert server.ollama.generate("toy").done_reason == "load"
    assert "fill-in tokens" in server.http.post("/infill", json={"input_prefix": "a"}).text


def test_filling_in(tiny, tmp_path):
    model = Path(shutil.copytree(tiny, tmp_path / "toy"))
    described = json.loads((model / "tokenizer.json").read_text())
    vocabulary, names = (
        described["model"]["vocab"],
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    )
    last = sorted(vocabulary, key=vocabulary.get)[-3:]
    described["model"]["merges"] = described["model"]["merges"][:-3]
    for old, name in zip(last, names, strict=True):
        vocabulary[name] = vocabulary.pop(old)
        described["added_tokens"].append(
            described["added_tokens"][0] | {"id": vocabulary[name], "content": name}
        )
    (model / "tokenizer.json").write_text(json.dumps(described))
    with served(tmp_path, "-m", model) as server:

        def post(route, **body):
            return server.http.post(route, json=body | GREEDY | {"n_predict": 6}).json()

        raw = post(
            "/v1/completions",
            prompt="<|fim_prefix|>a = <|fim_suffix|> + 1<|fim_middle|>",
            stop=names,
        )
        text = raw["choices"][0]["text"]
        assert post("/v1/completions", prompt="a = ", suffix=" + 1")["choices"][0]["text"] == text
        filled = post("/infill", input_prefix="a ", prompt="= ", input_suffix=" + 1")
        assert (filled["content"], filled["tokens_evaluated"]) == (
            text,
            raw["usage"]["prompt_tokens"],
        )
        assert post("/infill", input_prefix="<|fim_middle|>")["tokens_evaluated"] > 6  # it is text
