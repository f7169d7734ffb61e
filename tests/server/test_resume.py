"""A stream that broke off goes on from any chunk, on any head."""

import json

import httpx
import pytest

from pipeline.params.serve import ServeParams
from pipeline.server.app import make_app
from pipeline.server.models import Models

CHAT = {"messages": [{"role": "user", "content": "Why?"}], "max_tokens": 24, "ignore_eos": True}
SCHEMA = {"type": "array", "items": {"enum": ["süß", "日本"]}, "minItems": 3, "maxItems": 3}
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"type": "object", "properties": {}}},
}
CASES = {
    "penalties": CHAT | {"presence_penalty": 1.5, "repeat_penalty": 1.3, "logprobs": True},
    "stop": CHAT | {"stop": ["ab", "e "], "min_tokens": 4, "ignore_eos": False},
    "schema": CHAT | {"json_schema": SCHEMA, "max_tokens": 60, "ignore_eos": False},
    "tool": CHAT
    | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 90, "ignore_eos": False},
    "text": {"prompt": "the sky", "max_tokens": 12, "logprobs": 1},
}


@pytest.fixture
async def http(tiny):
    models = Models({"model": tiny, "threads": 1, "prefix_cache": "off"})
    transport = httpx.ASGITransport(make_app(models, ServeParams()))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        yield client
    await models.close()


async def post(http, body):
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    return await http.post(route, json={"stream": True, "return_token_ids": True} | body)


async def chunks(http, body):
    lines = (await post(http, body)).raise_for_status().text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def resumed(body, had, first):
    tokens = [token for chunk in had for token in chunk["choices"][0]["token_ids"]]
    resume = {"token_ids": tokens, "chunks": len(had), "fingerprint": first["fingerprint"]}
    return body | {"seed": first["seed"], "resume": resume}


def choices(some):
    """A call's id is drawn anew, and a client goes by its index."""
    for choice in (found := [chunk["choices"][0] for chunk in some]):
        for call in choice.get("delta", {}).get("tool_calls", ()):
            call.pop("id", None)
    return found


@pytest.mark.parametrize("case", CASES)
async def test_the_rest_is_the_same_from_every_chunk_on(http, case):
    whole = await chunks(http, body := CASES[case] | {"seed": 11})
    assert len(whole) > 2
    for count in range(len(whole) + 1):
        rest = await chunks(http, resumed(body, whole[:count], whole[0]))
        assert choices(rest) == choices(whole[count:])


async def test_a_reply_has_its_drawn_seed_and_the_servers_timings(http):
    first, second = [(await post(http, CHAT | {"stream": False})).json() for _ in range(2)]
    again = (await post(http, CHAT | {"stream": False, "seed": first["seed"]})).json()
    assert first["choices"] == again["choices"] != second["choices"]
    assert (float(first["seed"]) == first["seed"], len(first["choices"][0]["token_ids"])) == (
        True,
        24,
    )
    assert min(first["timings"].values()) > 0
    twins = (await post(http, {"prompt": ["a", "a"], "stream": False, "ignore_eos": True})).json()
    assert twins["choices"][0]["token_ids"] != twins["choices"][1]["token_ids"]


async def test_a_reply_that_cannot_be_the_same_is_refused(http):
    whole = await chunks(http, CHAT)
    sound = resumed(CHAT, whole[:3], whole[0])
    for change, status, words in (
        ({"temperature": 0.5}, 409, "another model, prompt or sampling"),
        ({"messages": [{"role": "user", "content": "How?"}]}, 409, "another model"),
        ({"seed": None}, 400, "needs the seed"),
        ({"n": 2}, 400, "one choice"),
        ({"resume": {"token_ids": [1 << 30], "chunks": 1}}, 400, "not a token id"),
        ({"resume": {"token_ids": [5] * 25, "chunks": 1}}, 400, "after its end"),
    ):
        refusal = await post(http, sound | change)
        assert (refusal.status_code, words in refusal.text) == (status, True), refusal.text
