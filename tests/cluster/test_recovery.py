"""What recovery does besides keeping the tokens: whom it takes in, and when it gives up."""

import signal
import threading

import pytest
import torch

from pipeline import Ring, RingError
from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.plan import DoesNotFit, Planner
from pipeline.model.embedding_and_lm_head import EmbeddingAndLmHead
from tests import tiny_models
from tests.processes import PATIENCE, eventually, free_peers
from tests.trace.traces import load

PROMPT = "the user is in the room " * 9
SAMPLED = {"temp": 1, "seed": 3, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def start(launch, tiny):
    """Workers for a ring of three, and the options of its head."""
    peers = free_peers(3)

    def worker(rank, *flags, **settings):
        return launch.rank(tiny, rank, peers, *flags, **settings)

    worker.peers = peers
    worker.options = {"peers": peers, "layer_split": "1/3/3", "threads": 1}
    return worker


def struck(blow, monkeypatch, submit):
    """What `submit` returns, with `blow` dealt from the engine's thread at the tenth logits."""
    logits, calls, done = EmbeddingAndLmHead.logits, iter(range(1 << 30)), threading.Event()

    def counted(self, x):
        if next(calls) == 10:
            blow()
            done.set()
        return logits(self, x)

    with monkeypatch.context() as patch:
        patch.setattr(EmbeddingAndLmHead, "logits", counted)
        submitted = submit()
        assert done.wait(PATIENCE)
    return submitted


def test_open_requests_go_on_and_a_worker_that_returns_is_taken_in(start, tiny, alone, monkeypatch):
    first, second = start(1), start(2, "--once")
    with Ring(tiny, **start.options, parallel=3) as ring, ring.conversation() as chat:
        turn = chat.generate(PROMPT, **SAMPLED)
        asks = [(PROMPT[: 5 + 40 * i], SAMPLED | {"seed": i}) for i in range(5)]
        running = struck(first.kill, monkeypatch, lambda: [ring.stream(p, **o) for p, o in asks])
        for generation, (prompt, options) in zip(running, asks, strict=True):
            text, expected = "".join(generation), alone.generate(prompt, **options)
            assert (text, generation.result().logprobs) == (expected.text, expected.logprobs)
        assert (ring.recoveries, len(ring.ranks())) == (1, 2)
        lost = ring._engine.status().members[-1]
        assert (lost.address, lost.state, lost.layers) == (start.peers[1], "lost", [[1, 4]])
        assert "is lost" in lost.reason

        longer = turn.prompt_tokens + turn.tokens + [5]
        again = chat.generate(longer, **SAMPLED)
        assert again.cached_tokens == 0
        assert again.logprobs == alone.generate(longer, **SAMPLED).logprobs

        start(1)
        eventually(lambda: len(ring.ranks()) == 3, lambda: ring._engine.status())
        assert chat.generate(longer, **SAMPLED).logprobs == again.logprobs
        assert [rank.layers for rank in ring.ranks()] == [[[0, 1]], [[1, 4]], [[4, 7]]]
        assert ring.recoveries == 1
    second.ends(0)
    assert ring._engine.status().state == "closed"


@pytest.mark.slow
def test_links_keep_their_types_and_each_ring_has_its_trace(start, tiny, tmp_path, monkeypatch):
    frozen, _ = start(1, "--once"), start(2)
    options = {"comm_datatype": "auto/bf16/f16", "peer_timeout": 2, "trace": tmp_path / "t.json"}
    with Ring(tiny, **start.options, **options) as ring:
        sent = struck(
            lambda: frozen.send_signal(signal.SIGSTOP),
            monkeypatch,
            lambda: ring.stream(PROMPT, **SAMPLED),
        ).result()
        ranks = ring.ranks()
        assert (len(sent.tokens), [rank.datatype for rank in ranks]) == (60, ["auto", "f16"])
        assert ranks[0].activation_values_sent > 2 * 64 * len(sent.prompt_tokens)  # with the replay
        frozen.send_signal(signal.SIGCONT)
        eventually(lambda: len(ring.ranks()) == 3, lambda: ring._engine.status())
        assert [rank.datatype for rank in ring.ranks()] == ["auto", "bf16", "f16"]
    frozen.ends(0)
    before, after = load(tmp_path / "t.json")[0], load(tmp_path / "t.epoch2.json")[0]
    assert (before["state"], len(before["ranks"])) == ("failed", 3)
    assert (after["state"], len(after["ranks"])) == ("closed", 2)


def test_with_too_little_left_requests_fail_until_a_worker_returns(start, tiny, alone, monkeypatch):
    def plan(self, members, check, real=Planner.plan):
        if len(members) < 3:
            raise DoesNotFit("1 GiB is missing", 1 << 30)
        return real(self, members, check)

    monkeypatch.setattr(Planner, "plan", plan)
    _, second = start(1), start(2)
    with Ring(tiny, **start.options, peer_timeout=2) as ring:
        doomed = struck(second.kill, monkeypatch, lambda: ring.stream(PROMPT, **SAMPLED))
        for use in (doomed.result, lambda: ring.generate(PROMPT), ring.ranks):
            with pytest.raises(RingError, match=r"too little is left.*1 GiB is missing.*is lost"):
                use()
        assert ring._engine.status().state == "broken"
        start(2)
        eventually(lambda: ring._engine.status().state == "serving", lambda: ring._engine.status())
        assert ring.generate(PROMPT, **SAMPLED).tokens == alone.generate(PROMPT, **SAMPLED).tokens
        assert ring.recoveries == 1


def test_a_request_that_brings_every_ring_down_is_given_up(tiny, monkeypatch):
    def fail(self, x):
        raise RingFailure("the head is lost", Fault.LEFT)

    with Ring(tiny, threads=1) as ring:
        with monkeypatch.context() as patch:
            patch.setattr(EmbeddingAndLmHead, "embed", fail)
            with pytest.raises(RingError, match="failed 9 times in a row"):
                ring.generate(PROMPT)
        assert len(ring.generate(PROMPT, **SAMPLED).tokens) == 60


def test_a_report_that_is_always_malformed_is_an_error(start, tiny):
    start(1, setup="from pipeline.system import memory; memory.peak_rss = lambda: -1")
    start(2)
    with Ring(tiny, **start.options) as ring, pytest.raises(RingError, match=r"rank 1.*peak_rss"):
        ring.ranks()


def test_a_nan_fails_its_request_and_not_the_ring(tmp_path):
    model = tiny_models.build("llama", tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[7] = torch.nan
    with Ring(tiny_models.save_safetensors(model, tmp_path), local=2) as ring:
        before = ring.generate([1, 2], temp=0, max_tokens=1)
        with pytest.raises(RingError, match="NaN"):
            ring.generate([1, 7])
        assert ring.generate([1, 2], temp=0, max_tokens=1).logprobs == before.logprobs
        assert (ring.recoveries, len(ring.ranks())) == (0, 2)
