"""Adapters on rings of real processes, and in the files that set options."""

import argparse

import numpy as np
import pytest

from cli.config_file import ConfigFile
from pipeline import InputError, Ring, RingError
from pipeline.params.serve import PresetParams
from pipeline.server.catalogue import Catalogue
from tests import adapters
from tests.in_process import TOKENS, built, reference_logits, saved
from tests.processes import free_peers
from tests.server.serving import Served

PROMPT = TOKENS[:30]
SAMPLED = {"max_tokens": 8, "temp": 0.8, "seed": 3, "ignore_eos": True}
VARIANT = "deepseek-v3"  # which has both kinds of adapted matrix


@pytest.fixture(scope="module")
def model():
    return str(saved(VARIANT, "gguf"))


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return adapters.save_peft(tmp_path_factory.mktemp("lora"), adapters.factors(built(VARIANT)))


def reply(model, **options):
    with Ring(model, threads=1, quant="q8_0", **options) as ring:
        done = ring.generate(PROMPT, **SAMPLED)
        return (done.tokens, done.logprobs), ring.ranks()[-1].weight_bytes_received


def worker(launch, peers, cache, *flags):
    return launch("--rank", 1, "--peers", ",".join(peers), "--cache-dir", cache, "-t", 1, *flags)


def test_a_ring_scores_as_the_merged_model_does(model, lora):
    merged = adapters.merged(built(VARIANT), adapters.factors(built(VARIANT)), lambda name: 1)
    logits = reference_logits(merged, PROMPT)[:-1]
    wanted = logits[range(29), PROMPT[1:]] - np.log(np.exp(logits).sum(1))
    with Ring(model, lora=f"{lora}:0.5", local=2, threads=1, cache_type="f32") as ring:
        np.testing.assert_allclose(ring.score(PROMPT), wanted, atol=1e-3)
        assert ring.ranks()[1].weight_bytes_received == 0


@pytest.mark.slow
@pytest.mark.parametrize("has_model", [False, True])
def test_a_worker_is_sent_each_adapter_once_and_keeps_its_base(
    launch, tmp_path, model, lora, has_model
):
    peers, said, received = free_peers(2), [], [0]
    worker(launch, peers, tmp_path, *(["-m", model] if has_model else []))
    for own in (), lora, f"{lora}:2", lora, ():
        got, count = reply(model, lora=own, peers=peers, layer_split="1/2")
        assert got == reply(model, lora=own)[0]
        said.append(str(got))
        received.append(count)
    base, first, scaled, *again = np.diff(received)
    assert len(set(said)) == 3
    assert (base == 0, 0 < scaled < first, again) == (has_model, True, [0, 0])
    in_group = reply(model, lora=lora, peers=peers, layer_split="1/1", tensor_parallel=2)
    assert str(in_group[0]) == said[1]


@pytest.mark.slow
def test_a_worker_that_names_another_adapter_refuses(launch, tmp_path, model, lora):
    peers = free_peers(2)
    worker(launch, peers, tmp_path, "-m", model, "--lora", f"{lora}:2")
    with pytest.raises(RingError, match="--lora differs from the head's"):
        reply(model, lora=lora, peers=peers, layer_split="1/2", on_failure="fail")


@pytest.mark.slow
def test_the_head_adapts_the_layers_of_a_lost_worker(launch, tmp_path, model, lora):
    peers = free_peers(2)
    process = worker(launch, peers, tmp_path)
    with Ring(model, lora=lora, peers=peers, layer_split="1/2", threads=1) as ring:
        before = ring.generate(PROMPT, **SAMPLED)
        process.kill()
        assert ring.generate(PROMPT, **SAMPLED).logprobs == before.logprobs
        assert len(ring.ranks()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("has_it", [True, False])
def test_a_standby_needs_the_same_adapter(launch, model, lora, has_it):
    peers, ask = free_peers(2), {"prompt": "Why?", "max_tokens": 8, "seed": 1}
    head = launch.rank(model, 0, peers, "--serve", 0, "--lora", lora, "--peer-timeout", 1)
    standby = launch.rank(model, 1, peers, "--standby", "--serve", 0, *["--lora", lora] * has_it)
    before = Served(head).await_health().http.post("/v1/completions", json=ask).json()
    if not has_it:
        head.await_log("and the same --lora")
        return
    standby.await_log("standing by")
    head.kill()
    after = Served(standby).await_health().http.post("/v1/completions", json=ask).json()
    assert after["choices"] == before["choices"]


def test_a_session_opens_only_with_its_adapter(model, lora, tmp_path):
    with Ring(model, lora=lora, threads=1) as ring:
        (chat := ring.conversation()).generate(PROMPT, **SAMPLED)
        chat.save(tmp_path / "session")
        ring.conversation().restore(tmp_path / "session")
    with Ring(model, threads=1) as ring, pytest.raises(InputError, match="another model"):
        ring.conversation().restore(tmp_path / "session")


def test_an_adapter_may_lie_beside_a_file_of_options_and_is_for_one_model(tmp_path, model, lora):
    (tmp_path / "a").mkdir()
    (tmp_path / "x.toml").write_text('lora = ["a:0.5", "org/name:2"]')
    with ConfigFile(str(tmp_path / "x.toml")).applied(flags := argparse.Namespace()):
        assert flags.lora == [f"{tmp_path / 'a'}:0.5", "org/name:2"]
    (tmp_path / "x.ini").write_text("[tuned]\nm = m\nlora = a:0.5\nlora = org/name\n[plain]\nm = m")
    files = PresetParams(models_preset=tmp_path / "x.ini")
    presets = Catalogue({"model": model, "lora": [lora]}, files, {}).presets.values()
    wanted = [(lora,), (f"{tmp_path / 'a'}:0.5", "org/name"), ()]
    assert [preset.params.lora for preset in presets] == wanted
    for options in {"lora": [lora]}, {"lora": [lora], "model": "plain"}:
        with pytest.raises(InputError, match="lora = FILE"):
            Catalogue(options, files, {})
