"""Ropes that depend on a sequence's length, held to transformers on both sides of the change."""

import copy

import numpy as np
import pytest
import torch

from pipeline import Ring
from tests import tiny_models
from tests.engine.oracles import KINDS, Oracle, be_eager, draft_with
from tests.in_process import TOKENS, built, saved

ORIGINAL, REPLY = 64, 12
PROMPTS = [20, ORIGINAL - 6, ORIGINAL - 1, ORIGINAL, ORIGINAL + 1, 100]
GREEDY = {"temp": 0, "max_tokens": REPLY}
EXACT = {"threads": 1, "cache_type": "f32"}


@pytest.fixture(scope="module", params=["longrope", "longrope in a GGUF", "dynamic"])
def case(request, tmp_path_factory):
    """transformers' model, its file, and the reply to each prompt when it runs alone."""
    if request.param == "dynamic":
        model = tiny_models.build("llama-dynamic", max_position_embeddings=ORIGINAL)
        path = tiny_models.save_safetensors(model, tmp_path_factory.mktemp("dynamic"))
    else:
        model = built("phi3-longrope")
        path = saved("phi3-longrope", "gguf" if "GGUF" in request.param else "safetensors")
    with Ring(path, **EXACT, draft="none", prefix_cache=False) as ring:
        return model, path, [ring.generate(TOKENS[:n], **GREEDY) for n in PROMPTS]


def said(done):
    return done.tokens, done.logprobs


def test_short_crossing_and_long_sequences_agree_with_transformers(case):
    model, _, replies = case
    assert len(replies[1].tokens) == REPLY  # so it passes the original context
    for done in replies:
        out = copy.deepcopy(model).generate(  # a dynamic rope remembers the longest sequence
            torch.tensor([done.prompt_tokens]),
            max_new_tokens=REPLY,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert done.tokens == out.sequences[0, len(done.prompt_tokens) :].tolist()
        logprobs = torch.cat(out.logits).log_softmax(-1).amax(-1)
        np.testing.assert_allclose(done.logprobs, logprobs, atol=5e-4)


def test_neighbours_chunks_kept_prefixes_and_drafts_change_no_bit(case, monkeypatch):
    _, path, replies = case
    be_eager(monkeypatch)
    with Ring(path, **EXACT, local=2, parallel=4, chunk_size=7, prefix_cache=True) as ring:
        for _ in range(2):
            streams = [ring.stream(TOKENS[:n], **GREEDY) for n in PROMPTS]
            again = [stream.result() for stream in streams]
            assert list(map(said, again)) == list(map(said, replies))
        assert all(done.cached_tokens for done in again)
        for kind in KINDS:
            draft_with(ring, Oracle(kind, replies[1:2]))
            done = ring.generate(replies[1].prompt_tokens, **GREEDY)
            assert said(done) == said(replies[1])
            assert done.drafted_tokens


@pytest.mark.parametrize("at", [3, 9], ids=["before the change", "after it"])
def test_a_replay_changes_no_bit(case, monkeypatch, at):
    _, path, replies = case
    with Ring(path, **EXACT, draft="none") as ring:
        scheduler, steps = ring._engine.start()._scheduler, iter(range(1 << 30))
        next_work = scheduler.next_work

        def forgetful(drafts):
            if scheduler.running and not scheduler.runs(*scheduler.running) and next(steps) == at:
                scheduler.reset()  # as a recovery does
            return next_work(drafts)

        monkeypatch.setattr(scheduler, "next_work", forgetful)
        assert said(ring.generate(replies[1].prompt_tokens, **GREEDY)) == said(replies[1])
        assert next(steps) > at


def test_a_session_serves_only_prompts_that_have_its_rope(case, tmp_path):
    _, path, replies = case
    short, long = replies[0], replies[-1]
    with Ring(path, **EXACT, prefix_cache=False) as ring, ring.conversation() as chat:
        for before, after in (short, short), (short, long), (long, short), (long, long):
            chat.generate(before.prompt_tokens, max_tokens=1)
            chat.save(tmp_path / "saved")
            chat.restore(tmp_path / "saved")
            done = chat.generate(after.prompt_tokens, **GREEDY)
            assert said(done) == said(after)
            assert bool(done.cached_tokens) == (before is after)
