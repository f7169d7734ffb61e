"""A server with no model of its own, beside a hub on loopback."""

import asyncio
import contextlib
import shutil

import httpx
import pytest

from pipeline.cluster.protocol import ControlTag
from pipeline.cluster.rank.admin import ask
from pipeline.model.files.pulled import pulled_models, remove_pulled
from pipeline.model.pull import pull
from pipeline.params.serve import PresetParams, ServeParams
from pipeline.server.app import make_app
from pipeline.server.models import Models
from tests import tiny_models
from tests.model import mock_hub
from tests.processes import PATIENCE, eventually, free_peers


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    tiny_models.save_gguf(tiny_models.build("qwen2"), tmp_path / "two/two-Q8_0.gguf", "Q8_0")
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos = {
            "org/one": shutil.copytree(tiny, tmp_path / "one"),
            "org/two": tmp_path / "two",
        }
        yield hub


@contextlib.asynccontextmanager
async def serving(options=(), **settings):
    models = Models({"threads": 1, **dict(options)}, PresetParams(**settings))
    models.start()
    transport = httpx.ASGITransport(make_app(models, ServeParams()))
    try:
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            async with asyncio.timeout(PATIENCE):
                yield http
    finally:
        await models.close()


async def who_answers(http, name=None, **more):
    body = {"prompt": "a", "max_tokens": 2, "ignore_eos": True, "model": name} | more
    reply = (await http.post("/v1/completions", json=body)).json()
    return reply.get("model") or reply["error"]["code"]


async def offered(http):
    return [one["id"] for one in (await http.get("/v1/models")).json()["data"]]


async def state(http):
    return (await http.get("/v1/cluster")).json()["state"]


async def test_it_serves_what_has_been_pulled_and_downloads_nothing(hub):
    async with serving() as http:
        assert (await offered(http), await state(http)) == ([], "idle")
        for path in "/health", "/metrics", "/api/tags", "/api/ps":
            assert (await http.get(path)).status_code == 200
        assert [await who_answers(http, name) for name in (None, "org/one")] == [
            "model_not_found"
        ] * 2
        assert (await http.post("/api/pull", json={"model": "org/one"})).status_code == 403
        assert hub.requests == []
        pull("org/one")
        assert await who_answers(http) == "org/one"
        pull("org/two")
        hub.requests.clear()
        for name in "two", "org/two:Q8_0", "ORG/two", None:
            assert await who_answers(http, name) == "org/two:Q8_0"
        assert [one["size"] > 0 for one in (await http.get("/api/tags")).json()["models"]] == [
            True
        ] * 2
        remove_pulled(pulled_models()[0])
        assert (await who_answers(http, "org/one"), hub.requests) == ("model_not_found", [])


async def test_a_server_of_one_model_offers_no_other_unless_told_to(hub, tiny):
    pull("org/two")
    async with serving({"model": tiny}) as http:
        assert len(await offered(http)) == 1
    async with serving({"model": tiny}, serve_pulled=True) as http:
        assert await who_answers(http, "two") == "org/two:Q8_0"


async def test_with_the_owners_leave_a_client_pulls_but_names_no_file(hub, tiny):
    async with serving(allow_pull=True) as http:
        assert await who_answers(http, "org/one") == "org/one"
        assert (await http.post("/api/pull", json={"model": "org/two"})).json() == {
            "status": "success"
        }
        assert await offered(http) == ["org/one", "org/two:Q8_0"]
        for name in "org/absent", tiny:
            assert await who_answers(http, name) == "model_not_found"


async def test_a_model_that_fails_to_load_leaves_the_server_idle(hub):
    pull("org/one")
    async with serving({"max_memory": "64MiB", "context": 1 << 17}) as http:
        assert await who_answers(http, "one") == "model_load_failed"
        assert await state(http) == "idle"


async def test_presets_change_without_a_restart(tiny, tmp_path, caplog):
    (file := tmp_path / "models.ini").write_text(f"[a]\nm = {tiny}\n")
    async with serving(models_preset=str(file)) as http:
        assert await who_answers(http, "b") == "model_not_found"
        file.write_text(f"[a]\nm = {tiny}\n[b]\nm = {tiny}\nc = 64\n")
        assert await who_answers(http, "b") == "b"
        file.write_text("[b]\nnonsense\n")
        assert (await offered(http), "models.ini:2" in caplog.text) == (["a", "b"], True)
        file.write_text(f"[b]\nm = {tiny}\nc = 4\n")
        assert await who_answers(http, "b", prompt="x" * 9) == "context_length_exceeded"
        assert await offered(http) == ["b"]


async def test_an_idle_model_is_unloaded_on_every_rank_and_comes_back(tiny, launch):
    launch.rank(tiny, 1, peers := free_peers(2)).await_log("waiting for the head")

    def held():
        return ask(peers[1], None, PATIENCE, ControlTag.STATUS, {})["machines"][0]["weight_bytes"]

    options = {"model": tiny, "peers": peers, "layer_split": "3/4"}
    async with serving(options, unload_after=0.3) as http:
        for _ in range(2):
            assert (await who_answers(http), held() > 0) == (tiny.rpartition("/")[2], True)
            while await state(http) != "idle":
                await asyncio.sleep(0.02)
            await asyncio.to_thread(eventually, lambda: not held(), held)
            assert (await http.get("/api/ps")).json() == {"models": []}
