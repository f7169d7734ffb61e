"""Rings of real processes, for models whose layers share state or go by the tokens' ids."""

import numpy as np
import pytest

from pipeline import InputError, Ring
from pipeline.batch import Batch, Span
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.errors import StateError
from tests.cluster.test_recovery import struck
from tests.in_process import TOKENS, Model, saved
from tests.processes import free_peers

SAMPLED = {"temp": 1, "seed": 3, "max_tokens": 30, "ignore_eos": True}


@pytest.mark.parametrize("variant", ["gemma4-e", "glm5", "nemotron3-latent"])
@pytest.mark.slow_unless(variant=["gemma4-e"])
def test_a_ring_that_loses_a_worker_cuts_legally_and_keeps_the_tokens(launch, monkeypatch, variant):
    path, peers = saved(variant), free_peers(3)
    with Ring(path, threads=1) as alone:
        wanted, illegal = alone.generate(TOKENS[:90], **SAMPLED), alone._engine.config.illegal_cuts
    first = launch.rank(path, 1, peers)
    launch("-t", 1, "--rank", 2, "--peers", ",".join(peers))  # which is sent its weights
    with Ring(path, peers=peers, layer_split="1/2/1.5", threads=1) as ring:
        done = struck(first.kill, monkeypatch, lambda: ring.generate(TOKENS[:90], **SAMPLED))
        assert done.logprobs == wanted.logprobs
        assert ring.recoveries == 1
        assert not {rank.layers[0][0] for rank in ring.ranks()} & illegal


@pytest.mark.parametrize(("variant", "sent"), [("gemma4-e", TOKENS[:9]), ("gemma4", [])])
def test_only_a_model_that_needs_the_ids_sends_them(monkeypatch, variant, sent):
    seen, send = [], StageLink.send
    monkeypatch.setattr(StageLink, "send", lambda *a: seen.extend(a[1].ids) or send(*a))
    with Ring(saved(variant), local=2, threads=1) as ring:
        ring.generate(TOKENS[:9], max_tokens=1)
    assert seen == sent


def test_an_illegal_split_is_refused_with_the_nearest_legal_one():
    with pytest.raises(InputError, match=r"before layer 5.* The nearest --layer-split is 3/4"):
        Ring(saved("gemma4-e"), local=2, layer_split="5/2").generate([1], max_tokens=1)
    with pytest.raises(InputError, match="layers 3 to 6 share state"):
        Model(saved("gemma4-e"), [4])


@pytest.mark.parametrize("ids", [(), (1,), (1, 288)])
def test_a_batch_without_its_ids_is_refused(ids):
    model = Model(saved("gemma4-e"))
    with pytest.raises(StateError, match="id of each"):
        model.forward(Batch(0, (Span(0, 0, 2, 1),), ids=ids), np.zeros((2, 128), np.float32))
