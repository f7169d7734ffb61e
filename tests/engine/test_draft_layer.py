"""A model's own draft layer: its logits are transformers', and it changes no reply."""

import logging
import signal
from functools import cache

import numpy as np
import pytest

from pipeline import ContextParams, InputError, Ring
from pipeline.cluster.plan import DoesNotFit, Planner
from pipeline.engine.speculative import drafters, layer_drafter
from pipeline.engine.speculative.layer_drafter import LayerProposer
from pipeline.engine.speculative.policy import Policy
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.draft_layer import DraftLayer
from pipeline.model.manifest import model_hash
from tests import draft_layers, gguf_pins, tiny_models
from tests.engine.oracles import be_eager
from tests.in_process import TOKENS, saved
from tests.processes import free_peers

PROMPT = TOKENS[:80]
GREEDY = {"temp": 0, "max_tokens": 6, "ignore_eos": True}
LONG = GREEDY | {"max_tokens": 40}
SAMPLED = LONG | {"temp": 1.5, "seed": 5, "top_logprobs": 2}
VARIANTS = (
    *("qwen3.5", "qwen3.5-moe", "qwen3-next", "deepseek-v3", "deepseek-v3.2"),
    *("glm4-moe", "glm4-moe-lite", "glm5"),
)
built = cache(draft_layers.build)


@pytest.fixture
def eager(monkeypatch):
    be_eager(monkeypatch)


@pytest.fixture
def guesses(monkeypatch, eager):
    """What the draft layer is asked and what it answers, with its weights as they are stored."""
    seen, logits = [], LayerProposer.logits

    def recording(self, tokens, draft_tokens):
        if (found := logits(self, tokens, draft_tokens)) is not None:
            seen.append((list(tokens), list(draft_tokens), found.copy()))
        return found

    monkeypatch.setattr(LayerProposer, "logits", recording)
    monkeypatch.setattr(drafters, "_quant", lambda *_: None)
    monkeypatch.setattr(layer_drafter, "_CACHE_TYPE", "f32")
    return seen


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return draft_layers.save_safetensors(*built("qwen3.5"), tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    both = draft_layers.make_it_count(*draft_layers.build("deepseek-v3"))
    return draft_layers.save_safetensors(*both, tmp_path_factory.mktemp("counter"))


@pytest.fixture(scope="module")
def plain(counter):
    with Ring(counter, threads=1, draft="none") as ring:
        yield ring


def exact_ring(model, **options):
    return Ring(model, threads=1, cache_type="f32", draft_length=2, draft_depth=1, **options)


def assert_as_transformers(variant, guesses, first=0):
    assert {len(draft_tokens) for _, draft_tokens, _ in guesses} >= {0, 1}
    for tokens, draft_tokens, logits in guesses[:2] + guesses[-2:]:
        wanted = draft_layers.reference_logits(*built(variant), tokens, draft_tokens, first)
        np.testing.assert_allclose(logits, wanted, atol=1e-3)


def said(done):
    return done.tokens, done.logprobs, done.top_logprobs


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow_unless(variant=["deepseek-v3"])
def test_its_logits_are_those_of_transformers(tmp_path, guesses, variant, form):
    if form == "gguf":
        model = draft_layers.save_gguf(variant, *built(variant), tmp_path / "model.gguf")
    else:
        model = draft_layers.save_safetensors(*built(variant), tmp_path)
    with exact_ring(model, chunk_size=32) as ring:
        ring.generate(PROMPT, **GREEDY)
    assert_as_transformers(variant, guesses)
    assert model_hash(open_checkpoint(model)) == model_hash(
        open_checkpoint(str(saved(variant, form)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_a_side_file_is_found_beside_its_model_or_named(tmp_path, guesses, named):
    both = built("qwen3.5")
    side = tmp_path / ("elsewhere/x.gguf" if named else "mtp-Tiny-F32.gguf")
    draft_layers.save_gguf("qwen3.5", *both, side, only_drafts=True)
    (tmp_path / "mtp-Tiny-Q8_0.gguf").write_bytes(b"GGUF, but cut short")
    draft_layers.save_gguf("glm4-moe", *built("glm4-moe"), tmp_path / "mtp-Other.gguf", True)
    model = gguf_pins.save("qwen3.5", both[0], tmp_path / "Tiny-Q4_0.gguf")
    with exact_ring(model, draft=side if named else "auto") as ring:
        ring.generate(PROMPT, **GREEDY)
    assert_as_transformers("qwen3.5", guesses)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"local": 3}, {"local": 2, "tensor_parallel": 2}, {"backend": "torch"}], ids=str
)
def test_the_rows_reach_it_on_any_ring(qwen, guesses, options):
    with exact_ring(qwen, chunk_size=24, **options) as ring:
        for stream in [ring.stream(prompt, **GREEDY) for prompt in (PROMPT, TOKENS[90:])]:
            stream.result()
    assert_as_transformers("qwen3.5", guesses)


def test_a_chat_goes_on_from_what_it_read_and_a_session_from_the_new_rows(qwen, guesses, tmp_path):
    with exact_ring(qwen) as ring:
        chat = ring.conversation()
        turn = [*PROMPT, *chat.generate(PROMPT, **GREEDY).tokens, *TOKENS[100:110]]
        chat.save(tmp_path / "session")
        guesses.clear()
        assert chat.generate(turn, **GREEDY).cached_tokens > len(PROMPT)
    assert_as_transformers("qwen3.5", guesses)
    guesses.clear()
    with exact_ring(qwen) as ring:
        (chat := ring.conversation()).restore(tmp_path / "session")
        cached = chat.generate(turn, **GREEDY).cached_tokens
    assert cached > len(PROMPT)
    assert_as_transformers("qwen3.5", guesses, first=cached)


@pytest.mark.slow
def test_it_reads_only_the_end_of_a_prompt_and_starts_again_past_its_window(
    qwen, guesses, monkeypatch
):
    monkeypatch.setattr("pipeline.engine.speculative.speculator.PROMPT_ROWS", 30)
    with exact_ring(qwen, chunk_size=24) as ring:
        ring.generate(PROMPT, **GREEDY)
        assert_as_transformers("qwen3.5", guesses, first=len(PROMPT) - 30)
        monkeypatch.setattr(layer_drafter, "WINDOW", 32)
        monkeypatch.setattr(layer_drafter, "KEPT", 10)
        ring.generate(PROMPT, **GREEDY | {"max_tokens": 9})
    assert_as_transformers("qwen3.5", guesses[-2:], first=len(PROMPT) + 3 - 10)


@pytest.mark.parametrize("options", [{}, {"local": 3}], ids=str)
@pytest.mark.slow_unless(options=[{}])
def test_its_drafts_are_accepted_and_change_no_reply(counter, plain, eager, options):
    with Ring(counter, threads=1, **options) as ring:
        done = ring.generate([1, 2, 3], **LONG)
        assert done.tokens == list(range(4, 44))  # which lookup could not know
        assert done.drafted_tokens == done.accepted_tokens >= 28
        prompts = [PROMPT, [7], TOKENS[:9] * 8, [9, 100]]
        streams = [ring.stream(prompt, **SAMPLED) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert said(stream.result()) == said(plain.generate(prompt, **SAMPLED))


@pytest.mark.slow
def test_lossy_links_give_the_reply_that_they_give_without_it(counter, eager):
    replies = []
    for draft in "none", "auto":
        with Ring(counter, local=2, threads=1, comm_datatype="rot4", draft=draft) as ring:
            replies.append(ring.generate(PROMPT, **SAMPLED))
    assert said(replies[0]) == said(replies[1])
    assert replies[1].accepted_tokens > 10


@pytest.mark.slow
def test_it_drafts_on_after_a_rank_is_lost(launch, counter, plain, eager):
    peers, options = free_peers(2), LONG | {"max_tokens": 270}
    worker = launch.rank(counter, 1, peers)
    with Ring(counter, peers=peers, layer_split="1/2", threads=1) as ring:
        ring.generate([1], **GREEDY)
        worker.send_signal(signal.SIGSTOP)  # so that the next request's batch is in flight
        stream = ring.stream([1, 2], **options)
        worker.kill()
        assert said(done := stream.result()) == said(plain.generate([1, 2], **options))
        assert len(ring.ranks()) == 1
    assert done.accepted_tokens > 150


def test_a_layer_that_does_not_pay_is_seldom_run_and_lookup_goes_on(qwen, monkeypatch):
    """Only a token that costs nothing to propose is worth sending, by this policy."""
    monkeypatch.setattr(Policy, "lengthens", lambda self, run, chance, cost_s, _: not cost_s)
    calls, forward = [], DraftLayer.forward
    monkeypatch.setattr(DraftLayer, "forward", lambda *given: calls.append(1) or forward(*given))
    with Ring(qwen, threads=1) as ring:
        done = ring.generate(TOKENS[:9] * 8, **GREEDY | {"max_tokens": 128})
    assert 0 < len(calls) <= 12
    assert done.drafted_tokens > 40


def test_it_gives_way_to_a_model_that_needs_its_memory(counter, eager, monkeypatch, caplog):
    plan, reserved = Planner.plan, []

    def tight(self, *given):
        reserved.append(self.reserved)
        if self.reserved:
            raise DoesNotFit("no room", 1)
        return plan(self, *given)

    monkeypatch.setattr(Planner, "plan", tight)
    with Ring(counter, threads=1) as ring:
        assert ring.generate([1, 2, 3], **LONG).drafted_tokens == 0
    assert reserved == [drafters.draft_memory(ContextParams(model=counter)), 0]
    assert "the model's other layers need its" in caplog.text


def test_a_layer_that_cannot_run_is_named(tmp_path, caplog):
    model, drafts = draft_layers.build("glm4-moe")
    del drafts.mtp_block.self_attn.k_proj
    with caplog.at_level(logging.WARNING):
        Ring(draft_layers.save_safetensors(model, drafts, tmp_path), threads=1).close()
    assert (
        "draft layer is not used, and drafts come from lookup: it lacks blk.3.attn_k" in caplog.text
    )
    side = draft_layers.save_gguf("glm4-moe", *built("glm4-moe"), tmp_path / "x/mtp.gguf", True)
    wider = tiny_models.build("llama3", hidden_size=32)
    with pytest.raises(InputError, match=r"--draft: .*a model of another shape"):
        Ring(tiny_models.save_safetensors(wider, tmp_path / "y"), draft=side)
