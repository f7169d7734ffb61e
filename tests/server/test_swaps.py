"""Swapping the model of a ring of real processes."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import openai
import pytest

from pipeline import Ring
from pipeline.cluster.launch import local
from pipeline.cluster.protocol import ControlTag
from pipeline.cluster.rank.admin import ask
from pipeline.params.serve import PresetParams
from pipeline.server import models as models_module
from pipeline.server.models import Models
from pipeline.server.monitoring import cluster_status
from pipeline.server.responses import ApiError
from tests.processes import PATIENCE, eventually, free_peers
from tests.server.serving import served

PROMPT, GREEDY = "Why is the sky blue?", {"temp": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    from tests import tiny_models

    model = tiny_models.build("llama3", seed=1, num_hidden_layers=4)
    return str(tiny_models.save_safetensors(model, tmp_path_factory.mktemp("other")))


@pytest.fixture(scope="module")
def expected(alone, other):
    with Ring(other, threads=1) as ring:
        replies = {"one": alone.generate(PROMPT, **GREEDY), "two": ring.generate(PROMPT, **GREEDY)}
    assert replies["one"].text != replies["two"].text
    return replies


@pytest.fixture
def presets(tmp_path, tiny, other):
    cut = Path(shutil.copytree(other, tmp_path / "cut")) / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    (tmp_path / "models.ini").write_text(
        f"[*]\nignore-eos = true\n[one]\nm = {tiny}\n[two]\nm = {other}\n"
        f"[brief]\nm = {tiny}\nn = 2\n[absent]\nm = absent.gguf\n[cut]\nm = cut\n"
        f"[huge]\nm = {other}\nmax-memory = 1KiB\nlocal = 1\n"
    )
    return str(tmp_path / "models.ini")


@asynccontextmanager
async def serving(presets, **options):
    models = Models({"threads": 1, **options}, PresetParams(models_preset=presets))
    try:
        async with asyncio.timeout(2 * PATIENCE):
            yield models
    finally:
        await models.close()


async def tokens(models, name):
    async with models.use(name) as lease:
        return (await lease.engine.stream(PROMPT, **GREEDY).aresult()).tokens


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def test_clients_swap_a_local_ring_and_a_failed_swap_leaves_it_serving(tmp_path, presets, expected):
    (port,) = free_peers(1)
    with served(tmp_path, "--models-preset", presets, "--local", 2, "--listen", port) as server:

        def chat(model, **more):
            messages = [{"role": "user", "content": PROMPT}]
            create = server.client.chat.completions.create
            return create(model=model, messages=messages, temperature=0, **more)

        def say(model):
            reply = chat(model, max_tokens=6)
            assert (reply.model, reply.choices[0].message.content) == (model, expected[model].text)

        aliases = ["one", "two", "brief", "absent", "cut", "huge"]
        assert [model.id for model in server.client.models.list()] == aliases
        workers = server.workers()
        assert chat("brief").usage.completion_tokens == 2
        for name in "absent", "cut":
            with pytest.raises(openai.InternalServerError, match="one still serves"):
                chat(name)
        with pytest.raises(openai.NotFoundError):
            chat("three")
        assert server.workers() == workers  # none of that stopped the ring

        with chat("one", stream=True) as endless, ThreadPoolExecutor() as pool:
            next(endless)
            swap = pool.submit(say, "two")
            cluster = lambda: server.http.get("/v1/cluster").json()  # noqa: E731
            eventually(lambda: cluster()["requests"]["waiting"] == 1, cluster)
            assert (cluster()["model_alias"], server.workers()) == ("one", workers)
            endless.close()
            swap.result()
        assert not any(worker.is_running() for worker in workers)
        info = ask(port, None, PATIENCE, ControlTag.ENGINE_INFO, {})
        assert (info["model_alias"], info["preset_aliases"]) == ("two", aliases)

        for _ in range(2):  # the second does not stop the ring again
            with pytest.raises(openai.InternalServerError, match="two still serves"):
                chat("huge")
        say("two")
        metrics = server.http.get("/metrics").text
        for outcome, count in {"done": 1, "refused": 2, "failed": 1}.items():
            assert f'pipeline_swaps_total{{outcome="{outcome}"}} {count}.0' in metrics


async def test_workers_follow_with_no_model_or_another_and_a_lost_one_is_not_awaited(
    launch, tmp_path, tiny, other, expected
):
    peers = free_peers(3)
    (tmp_path / "two.ini").write_text(f"[one]\nm = {tiny}\n[two]\nm = {other}")
    place = ("-t", 1, "--peers", ",".join(peers))
    bare = launch(*place, "--rank", 1, "--cache-dir", tmp_path / "bare")
    launch(*place, "--rank", 2, "--cache-dir", tmp_path / "own", "-m", tiny)
    async with serving(str(tmp_path / "two.ini"), peers=peers, layer_split="1/1/1") as models:
        for name in "one", "two":
            assert await tokens(models, name) == expected[name].tokens
            assert [one.state for one in models.status().members] == ["in_ring"] * 3
        bare.kill()
        await until(lambda: models.status().recoveries)
        assert await tokens(models, "one") == expected["one"].tokens
        status = models.status()
        assert [one.state for one in status.members] == ["in_ring", "in_ring", "lost"]
        assert status.recoveries == 1
        launch(*place, "--rank", 1, "--cache-dir", tmp_path / "bare")
        await until(lambda: len(cluster_status(models)["links"]) == 3)
        assert await tokens(models, "one") == expected["one"].tokens


@pytest.mark.parametrize("blow", ["kill", "local"])
@pytest.mark.slow
async def test_a_worker_that_is_lost_in_a_swap_is_done_without(
    launch, tmp_path, tiny, other, expected, monkeypatch, blow
):
    def strike(*args):
        ring = real(*args)
        if blow == "local":
            monkeypatch.setattr(
                local.WorkerProcess, "_instruct", lambda self, process: process.kill()
            )
        else:
            worker.kill()
        return ring

    real, place = models_module.successor, {"local": 2}
    monkeypatch.setattr(models_module, "successor", strike)
    (tmp_path / "two.ini").write_text(f"[one]\nm = {tiny}\n[two]\nm = {other}")
    if blow != "local":
        place = {"peers": free_peers(2), "layer_split": "1/1"}
        worker = launch.rank(tiny, 1, place["peers"])
    async with serving(str(tmp_path / "two.ini"), peer_timeout=2, **place) as models:
        for name in "one", "two":
            assert await tokens(models, name) == expected[name].tokens
        status = models.status()
        assert (status.state, status.recoveries, models.swaps) == ("serving", 1, {"done": 1})
        assert ("signal 9" if blow == "local" else "--peer-timeout") in status.members[1].reason


async def test_a_ring_whose_workers_would_exit_is_kept(launch, tmp_path, tiny, other, expected):
    peers = free_peers(2)
    (tmp_path / "two.ini").write_text(f"[one]\nm = {tiny}\n[two]\nm = {other}")
    launch.rank(tiny, 1, peers, "--once")
    async with serving(str(tmp_path / "two.ini"), peers=peers, layer_split="1/1") as models:
        await tokens(models, "one")
        with pytest.raises(ApiError, match="--once"):
            await tokens(models, "two")
        assert await tokens(models, "one") == expected["one"].tokens


async def test_a_server_that_has_lost_both_models_says_so_and_heals(
    tmp_path, other, expected, monkeypatch
):
    monkeypatch.setattr(models_module, "RETRY_AFTER_S", 0.2)
    copy = Path(shutil.copytree(other, tmp_path / "copy"))
    (tmp_path / "two.ini").write_text(f"[two]\nm = copy\n[huge]\nm = {other}\nmax-memory = 1KiB")
    async with serving(str(tmp_path / "two.ini")) as models:
        await tokens(models, None)
        copy.rename(tmp_path / "moved")
        with pytest.raises(ApiError, match=r"cannot load huge.*cannot load two"):
            await tokens(models, "huge")
        assert models.status().state == "broken"
        (tmp_path / "moved").rename(copy)
        await until(lambda: models.status().state == "serving")
        assert await tokens(models, None) == expected["two"].tokens


async def test_a_first_model_that_fails_to_load_ends_the_run(presets):
    async with serving(presets, model="huge") as models:
        with pytest.raises(ApiError, match="memory"):
            await tokens(models, None)
        assert "memory" in str(await models.failure())
