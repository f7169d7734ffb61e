"""shaped on rings of real processes: its statistics, their cache, and who gets them."""

import logging

import pytest

from pipeline import CommParams, Ring
from pipeline.engine.lifecycle import link_statistics
from tests import tiny_models
from tests.processes import free_peers

pytestmark = pytest.mark.slow

PROMPTS = [list(range(1, 11)), list(range(20, 27))]
OPTIONS = {"temp": 0, "max_tokens": 4, "ignore_eos": True}
SHAPED = {"threads": 1, "comm_datatype": "shaped:bits=6"}


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(link_statistics, "TOKENS", 8)
    monkeypatch.setattr(link_statistics.StatisticsSource, "_rounds", 2)


def logprobs(ring, prompt=PROMPTS[0]):
    return ring.generate(prompt, **OPTIONS).logprobs


def is_near(lossy, exact):
    return lossy != exact and lossy[0] == pytest.approx(exact[0], abs=0.25)


def test_the_fit_repeats_is_cached_and_leaves_batching_exact(tiny, alone, tmp_path, caplog):
    def start():
        caplog.clear()
        with Ring(tiny, local=3, layer_split="2/3/2", cache_dir=str(tmp_path), **SHAPED) as ring:
            solo = [logprobs(ring, prompt) for prompt in PROMPTS]
            assert [one.activation_bytes_sent for one in ring.ranks()[:2]] == [23 * 48] * 2
            ring._engine.start().set_comm(CommParams(datatype="f32"))  # which drops the prefixes
            assert logprobs(ring) == logprobs(alone)
            ring._engine.start().set_comm(CommParams(datatype="shaped:bits=6"))
            together = [ring.stream(prompt, **OPTIONS) for prompt in PROMPTS]
            assert [one.result().logprobs for one in together] == solo
        return solo, caplog.text.count("fitting shaped") > 0

    caplog.set_level(logging.INFO, "pipeline")
    first, fits = start()
    assert fits
    assert is_near(first[0], logprobs(alone))
    assert start() == (first, False)
    files = {path: path.read_bytes() for path in (tmp_path / "v1" / "statistics").iterdir()}
    for path, content in files.items():
        path.write_bytes(content[:-1])
    assert start() == (first, True)
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize(
    "options",
    [
        {"local": 2, "n_layer_window": 2, "comm_datatype": "shaped:bits=6/shaped:bits=5.5"},
        {"local": 4, "tensor_parallel": 2},
    ],
    ids=["laps", "groups"],
)
def test_every_lap_and_a_groups_link_have_statistics(tiny, alone, options):
    with Ring(tiny, **SHAPED | options) as ring:
        assert is_near(logprobs(ring), logprobs(alone))


def test_a_recurrent_model_is_fitted_and_keeps_nothing_of_it(tmp_path):
    model = str(tiny_models.save_safetensors(tiny_models.build("qwen3.5-moe"), tmp_path))
    with Ring(model, local=2, **SHAPED) as ring:
        engine = ring._engine.start()
        assert engine._builder.runner.cache_bytes == 0
        lossy = logprobs(ring)
        engine.set_comm(CommParams(datatype="f32"))
        assert is_near(lossy, logprobs(ring))


def test_workers_with_no_model_get_the_statistics_of_the_cuts_after_a_loss(launch, tiny, tmp_path):
    peers = free_peers(3)
    workers = [
        launch("--rank", rank, "--peers", ",".join(peers), "-t", 1, "--cache-dir", tmp_path / "own")
        for rank in (1, 2)
    ]
    with Ring(tiny, peers=peers, layer_split="2/3/2", **SHAPED) as ring:
        before = logprobs(ring)
        workers[0].kill()
        logprobs(ring, PROMPTS[1])
        after, ranks = logprobs(ring), ring.ranks()
    split = "/".join(str(one.layers[0][1] - one.layers[0][0]) for one in ranks)
    with Ring(tiny, local=2, layer_split=split, cache_dir=str(tmp_path), **SHAPED) as ring:
        assert logprobs(ring) == after != before
