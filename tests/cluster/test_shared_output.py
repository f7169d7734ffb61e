"""A ring whose last rank computes half of the logits gives one rank's bits."""

import pytest

from pipeline import Ring
from pipeline.cluster.plan import shared_output
from pipeline.engine.core import EngineCore
from tests.in_process import TOKENS, saved

SAMPLED = {"max_tokens": 12, "temp": 0.8, "seed": 3, "ignore_eos": True}
PROMPTS = [TOKENS[:9], TOKENS[:70], TOKENS[:1], TOKENS[3:20]]


def replies(ring):
    streams = [ring.stream(prompt, **SAMPLED) for prompt in PROMPTS]
    return [(done.tokens, done.logprobs) for done in (stream.result() for stream in streams)]


@pytest.mark.parametrize(("variant", "ranks"), [("granite4", 2), ("mixtral", 3)])  # tied, and not
@pytest.mark.slow_unless(ranks=[2])
def test_streams_equal_one_rank(monkeypatch, variant, ranks):
    path, shared, sample = saved(variant), [], EngineCore._sample
    with Ring(path, threads=1) as alone:
        expected = replies(alone)
    monkeypatch.setattr(shared_output, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr("pipeline.cluster.plan.planner.output_in_layers", lambda config: 1)
    monkeypatch.setattr(EngineCore, "_sample", lambda *a: shared.append(a[2].logits) or sample(*a))
    with Ring(path, local=ranks, threads=1, draft="none") as ring:
        assert replies(ring) == expected
        assert any(shared)
        shared.clear()
        done = ring.generate(PROMPTS[0], **SAMPLED)
        assert (done.tokens, done.logprobs) == expected[0]
        assert not any(shared)
