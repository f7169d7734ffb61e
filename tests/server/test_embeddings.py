"""Embeddings and reranking through the APIs, beside a chat model."""

import asyncio
import base64
import hashlib
import threading
from types import SimpleNamespace

import numpy as np
import ollama
import pytest

from pipeline import InputError, Ring
from pipeline.model.encoder.bert import Bert
from pipeline.model.pull import pull
from pipeline.server import cl100k
from tests import encoder_models
from tests.encoder_models import TEXTS, unit
from tests.model import mock_hub
from tests.server.serving import served
from tests.server.test_on_demand import offered, serving, who_answers

ADA = "text-embedding-ada-002"
ASKED = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    prompts = {"config_sentence_transformers": {"prompts": {"query": "ask "}}}
    encoder_models.encoder(folder / "vectors", **prompts)
    encoder_models.encoder(folder / "scores", scores=True)
    encoder_models.decoder(folder / "decoder")
    with Ring(folder / "vectors", encoder=folder / "scores", threads=1) as ring:
        yield SimpleNamespace(folder=folder, embed=ring.embed, rerank=ring.rerank)


@pytest.fixture(scope="module")
def server(models, tiny):
    flags = "--encoder", models.folder / "vectors", "--encoder", models.folder / "scores"
    with served(models.folder, "-m", tiny, *flags) as server:
        yield server


def test_openais_client_gets_the_rings_vectors(server, models):
    create, expected = server.client.embeddings.create, models.embed(TEXTS)
    for format in {}, {"encoding_format": "float"}:  # it asks for base64 unless it is told
        reply = create(model="vectors", input=TEXTS, **format)
        np.testing.assert_array_equal(np.float32([one.embedding for one in reply.data]), expected)
    for given in "a cat", [0, 4, 56, 2], [[0, 4, 56, 2]]:
        reply = create(model="vectors", input=given, dimensions=8)
        np.testing.assert_allclose(reply.data[0].embedding, unit(expected[0, :8]), atol=1e-6)
        assert (reply.model, reply.usage.prompt_tokens) == ("vectors", 4)
    for given, more, text in [
        ([4, 56], {"add_special_tokens": True}, "a cat"),
        ("a", {"input_type": "query"}, "ask a"),
        ("a " * 99, {"truncate": True}, "a " * 46),
    ]:
        reply = create(model=ADA, input=given, extra_body=more)
        np.testing.assert_array_equal(np.float32(reply.data[0].embedding), models.embed(text))
    assert {"vectors", "scores"} < {one.id for one in server.client.models.list()}


def test_ollamas_client_does_too(server, models):
    client = ollama.Client(server.url, trust_env=False)
    vectors = client.embed("vectors:latest", TEXTS).embeddings
    np.testing.assert_array_equal(np.float32(vectors), models.embed(TEXTS))
    assert client.embeddings("vectors", TEXTS[0]).embedding == vectors[0]
    assert client.embed("vectors").embeddings == []
    assert client.show("vectors").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed("vectors", "a " * 99)


def test_documents_come_back_best_first(server, models):
    body = {"query": "a cat", "documents": [*TEXTS[:-1], {"text": TEXTS[-1]}], "top_n": 3}
    scores = models.rerank("a cat", TEXTS)
    assert server.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": at, "relevance_score": scores[at], "document": {"text": TEXTS[at]}}
        for at in np.argsort(scores)[:-4:-1]
    ]


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("embeddings", {}, "input is required"),
        ("embeddings", {"input": []}, "1 to 2048"),
        ("embeddings", {"input": ["a"] * 2049}, "1 to 2048"),
        ("embeddings", {"input": ["a", [1]]}, "input must be"),
        ("embeddings", {"input": [[0, True, 2]]}, "input must be"),
        ("embeddings", {"input": [0, 99, 2]}, "99 is not a token id"),
        ("embeddings", {"input": [4, 56], "model": "vectors"}, "check_embedding_ctx_length"),
        ("embeddings", {"input": ["a", "a " * 99]}, "input 1 is too long"),
        ("embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format must be"),
        ("embeddings", {"input": "a", "model": "scores"}, "is a reranker"),
        ("rerank", {"query": "a", "documents": [1]}, "documents must be"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "vectors"}, "is no reranker"),
        ("completions", {"prompt": "a", "model": "vectors"}, "writes no text"),
        ("chat/completions", {"messages": [{**ASKED, "images": ["AAAA"]}]}, "type image_url"),
    ],
)
def test_a_bad_request_is_named(server, route, body, named):
    response = server.http.post(f"/v1/{route}", json=body)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


async def vector(http, given, model=None, **more):
    body = {"input": given, "model": model} | more
    reply = (await http.post("/v1/embeddings", json=body)).json()
    return (
        np.float32(reply["data"][0]["embedding"]) if "data" in reply else reply["error"]["message"]
    )


async def test_openais_token_ids_are_read_as_their_text(models, tmp_path, monkeypatch):
    pieces = b"a", b" ", b"cat"  # the first and the last have the ids of [CLS] and [SEP]
    data = b"".join(b"%s %d\n" % (base64.b64encode(p), i) for i, p in enumerate(pieces))
    monkeypatch.setattr(cl100k, "_SHA256", hashlib.sha256(data).hexdigest())
    monkeypatch.setattr(cl100k, "_pieces", cl100k._pieces.__wrapped__)
    for variable in "TIKTOKEN_CACHE_DIR", "PIPELINE_CACHE_DIR":
        monkeypatch.setenv(variable, str(tmp_path))
    async with serving({"model": models.folder / "vectors"}) as http:
        (tmp_path / cl100k._FILE).write_bytes(data[:-2])
        assert "lacks their vocabulary" in await vector(http, [[1, 0]], ADA)
        (tmp_path / cl100k._FILE).write_bytes(data)
        np.testing.assert_array_equal(await vector(http, [[0, 1, 2]], ADA), models.embed("a cat"))
        assert "cl100k_base lacks" in await vector(http, [[1, -1]], ADA)


async def test_chats_go_on_while_an_encoder_computes_and_a_cancel_stops_it(
    models, tiny, monkeypatch
):
    began, may_end, batches, encode = threading.Event(), threading.Event(), [], Bert.encode

    def held(model, texts):
        batches.append(began.set())
        may_end.wait()
        return encode(model, texts)

    monkeypatch.setattr(Bert, "encode", held)
    async with serving({"model": tiny, "encoder": models.folder / "vectors"}) as http:
        asking = asyncio.create_task(vector(http, [TEXTS[-1]] * 500, request_id="mine"))
        try:
            await asyncio.to_thread(began.wait, 30)
            assert (await who_answers(http)).startswith("tiny")
            assert (await http.post("/v1/cancel", json={"id": "mine"})).is_success
        finally:
            may_end.set()
        assert (await asking, len(batches)) == ("the request was cancelled", 1)


async def test_only_a_decoder_takes_the_ring_from_the_chat_model(
    models, tiny, tmp_path, monkeypatch
):
    async def loaded():
        return (await http.get("/v1/cluster")).json()["model_alias"]

    with mock_hub.serving(monkeypatch, tmp_path) as hub:
        hub.repos = {f"org/{name}": models.folder / name for name in ("vectors", "decoder")}
        with pytest.raises(InputError, match="only makes embeddings"):  # with nothing on disk yet
            Ring("org/decoder").generate("a")
        for name in hub.repos:
            pull(name)
        hub.requests.clear()
        async with serving({"model": tiny}, serve_pulled=True) as http:
            chat, *pulled = await offered(http)
            assert pulled == ["org/decoder", "org/vectors"]
            np.testing.assert_array_equal(await vector(http, "a", "vectors"), models.embed("a"))
            assert "makes no embeddings" in await vector(http, "a", chat)
            assert "no embedding model to use by default" in await vector(http, "a", ADA)
            refusal = await http.post("/v1/completions", json={"model": "vectors", "prompt": "a"})
            assert (refusal.status_code, "is an encoder" in refusal.text) == (400, True)
            assert await loaded() == chat
            with Ring(models.folder / "decoder", threads=1) as ring:
                np.testing.assert_array_equal(await vector(http, "a", "decoder"), ring.embed("a"))
            assert await loaded() == "org/decoder"
        assert hub.requests == []


async def test_a_limit_on_memory_is_kept(models, tiny, tmp_path):
    (presets := tmp_path / "models.ini").write_text(f"[late]\nmodel = {models.folder}/vectors\n")
    options = {"model": tiny, "max_memory": "4GiB", "encoder": models.folder / "vectors"}
    async with serving(options, models_preset=presets) as http:
        assert "as --encoder" in await vector(http, "a", "late")
        http._transport.app.state.memory.limit = lambda: 900_000
        assert "for its vectors" in await vector(http, ["a"] * 2000, "vectors")


@pytest.mark.parametrize("name", ["vectors", "decoder"])
async def test_no_model_embeds_under_anothers_name_unless_its_owner_says_so(models, name):
    async with serving({"model": models.folder / name}) as http:
        assert f"no model 'e5' on this server; try {name}" in await vector(http, "a", "e5")
    async with serving({"model": models.folder / name}, model_fallback=True) as http:
        np.testing.assert_array_equal(await vector(http, "a", "e5"), await vector(http, "a", name))


@pytest.mark.parametrize(("has_chat", "options"), [(True, {}), (False, {}), (True, {"model": "e"})])
async def test_an_encoder_may_be_the_first_preset(models, tiny, tmp_path, has_chat, options):
    text = f"[e]\nmodel = {models.folder}/vectors\n" + f"[chat]\nmodel = {tiny}\n" * has_chat
    (presets := tmp_path / "models.ini").write_text(text)
    async with serving(options, models_preset=presets) as http:
        np.testing.assert_array_equal(await vector(http, "a", "e"), models.embed("a"))
        if has_chat:
            assert await who_answers(http, "chat") == "chat"
