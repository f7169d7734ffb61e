"""Adapters and draft layers on PoCL."""

import pytest

from pipeline import Ring
from tests import adapters, draft_layers
from tests.engine.oracles import be_eager

pytestmark = pytest.mark.slow


def test_an_adapted_model_that_drafts_gives_the_cpus_bits(tmp_path, on_pocl, monkeypatch):
    be_eager(monkeypatch)
    model, drafts = draft_layers.make_it_count(*draft_layers.build("deepseek-v3"))
    path = draft_layers.save_safetensors(model, drafts, tmp_path / "model")
    lora, replies = adapters.save_peft(tmp_path, adapters.factors(model)), []
    for device in on_pocl, "cpu":
        with Ring(path, lora=lora, device=device, quant="q8_0", threads=1) as ring:
            replies.append(ring.generate([1, 2, 3], temp=0, max_tokens=16, ignore_eos=True))
    assert replies[0].logprobs == replies[1].logprobs
    assert replies[0].accepted_tokens == replies[1].accepted_tokens > 8
