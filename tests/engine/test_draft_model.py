"""A small model as the drafter. A model that drafts for itself must always be right."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

from pipeline import ContextParams, InputError, Ring
from pipeline.engine.speculative import drafters
from pipeline.engine.speculative.drafters import LookupDrafter, open_drafter
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.embedding_and_lm_head import EmbeddingAndLmHead
from pipeline.model.tokenizer import load_tokenizer
from pipeline.params import SamplingParams
from tests import tiny_models

PROMPT = list(range(10, 70))
GREEDY = {"temp": 0, "max_tokens": 24, "ignore_eos": True}
SAMPLED = GREEDY | {"temp": 1, "seed": 5, "repeat_penalty": 1.3}
VOCABULARY = len(tiny_models.TOKENS)


def save(folder, variant="llama3", **config):
    return str(tiny_models.save_safetensors(tiny_models.build(variant, **config), folder))


def loader(model, draft, **options):
    params = ContextParams(model=model, draft=draft, threads=1, **options)
    checkpoint = open_checkpoint(model)
    return open_drafter(params, checkpoint, load_tokenizer(checkpoint), 512)


def ready(drafter, tokens, sampling=GREEDY):
    proposer = drafter.begin(SamplingParams(**sampling))
    assert any(proposer.catch_up(tokens) for _ in range(len(tokens)))
    return proposer


def run_on(proposer, tokens, count):
    draft_tokens = []
    for _ in range(count):
        draft_tokens.append(proposer.propose(tokens, draft_tokens).token)
    return draft_tokens


@pytest.fixture
def drafter(tiny):
    with closing(loader(tiny, tiny)()) as drafter:
        yield drafter


@pytest.mark.parametrize("variant", ["llama3", "gemma3", "qwen3-next"])
def test_it_draws_as_the_request_does_and_forgets_wrong_turns(tmp_path, variant):
    model = save(tmp_path, variant)
    with (
        Ring(model, threads=1, quant="q8_0", draft="none") as ring,
        closing(loader(model, model)()) as drafter,
    ):
        for sampling in GREEDY, SAMPLED:
            reply = ring.generate(PROMPT, **sampling).tokens
            proposer = ready(drafter, PROMPT, sampling)
            for done in 0, 1, 2, 9, 20:
                tokens = PROMPT + reply[:done]
                assert run_on(proposer, tokens, 4) == reply[done : done + 4]
                assert 0 < proposer.propose(tokens, [reply[done], 3, 4]).confidence <= 1
            proposer.close()
        assert drafter.shard.cache_bytes == 0


def test_past_its_window_it_starts_again_from_the_latest_half(tiny, monkeypatch):
    monkeypatch.setattr(drafters, "WINDOW", 64)
    with closing(loader(tiny, tiny)()) as drafter:
        proposer, tokens = ready(drafter, PROMPT), [*PROMPT, *range(70, 80)]
        assert any(proposer.catch_up(tokens) for _ in range(3))
        assert run_on(proposer, tokens, 3) == run_on(ready(drafter, tokens[-32:]), tokens[-32:], 3)


def test_a_third_request_gets_no_draft_until_another_ends(drafter):
    first, _, third = (ready(drafter, PROMPT) for _ in range(3))
    wanted = first.propose(PROMPT, [])
    assert third.propose(PROMPT, []) is None
    first.close()
    assert any(third.catch_up(PROMPT) for _ in range(3))
    assert third.propose(PROMPT, []) == wanted


def test_a_draft_model_that_fails_is_dropped_with_a_warning(drafter, monkeypatch, caplog):
    proposer = ready(drafter, PROMPT)
    monkeypatch.setattr(
        EmbeddingAndLmHead, "logits", lambda self, x: np.full((1, VOCABULARY), np.nan, "f4")
    )
    assert [proposer.propose(PROMPT, []) for _ in range(2)] == [None, None]
    assert caplog.text.count("going on without drafts") == 1
    proposer.close()


def test_either_model_may_pad_its_vocabulary(tiny, tmp_path):
    padded = save(tmp_path, vocab_size=4 * VOCABULARY)
    with closing(loader(tiny, padded)()) as drafter:
        assert max(run_on(ready(drafter, PROMPT, SAMPLED), PROMPT, 20)) < VOCABULARY
    with closing(loader(padded, tiny)()) as drafter:
        assert drafter.begin(SamplingParams()).propose([5, 2 * VOCABULARY], [VOCABULARY])


def test_a_ring_says_the_same_with_a_draft_model_in_another_format(tiny, alone, tmp_path):
    small = tiny_models.save_gguf(tiny_models.build("llama3", 1), tmp_path / "small.gguf")
    with Ring(tiny, threads=1, draft=small) as ring:
        assert ring.generate(PROMPT, **SAMPLED).tokens == alone.generate(PROMPT, **SAMPLED).tokens


def test_the_words_choose_lookup_or_nothing(tiny):
    assert [loader(tiny, word) for word in ("auto", "Lookup", "none")] == [
        LookupDrafter,
        LookupDrafter,
        None,
    ]


def _swap(model):
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]


def _shrink(model):
    for pair in tiny_models.MERGES[-8:]:
        del model["vocab"]["".join(pair)]
    del model["merges"][-8:]


@pytest.mark.parametrize(
    ("change", "cause"), [(_swap, "its token 64 is 'b', not 'a'"), (_shrink, r"\d+ tokens are in")]
)
def test_another_vocabulary_is_refused_before_the_ring_starts(tiny, tmp_path, change, cause):
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    change(tokenizer["model"])
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=f"does not have the vocabulary of .*: {cause}"):
        Ring(tiny, draft=other)


def test_a_draft_that_is_no_model_or_too_large_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="--draft is not auto, lookup, none or a usable model"):
        Ring(tiny, draft=tmp_path / "absent.gguf")
    with pytest.raises(InputError, match="leaves nothing of --max-memory"):
        Ring(tiny, draft=tiny, max_memory="1MiB")
