"""Drafts on real ranks change no token and no logprob, whatever the drafter says."""

import json

import pytest

from pipeline import Ring
from pipeline.bench.trace.read import read_trace
from pipeline.cluster.plan import Planner
from pipeline.model.embedding_and_lm_head import EmbeddingAndLmHead
from pipeline.trace.recorder import Kind
from tests.engine.oracles import KINDS, Oracle, be_eager, draft_with
from tests.in_process import TOKENS, saved
from tests.model.test_streaming import dense_bytes
from tests.processes import eventually, free_peers

PROMPT = TOKENS[:30]
GREEDY = {"temp": 0, "max_tokens": 40, "ignore_eos": True}
SAMPLED = GREEDY | {"temp": 1, "seed": 5}
PENALISED = SAMPLED | {"repeat_penalty": 1.4, "frequency_penalty": 0.5, "top_logprobs": 2}
SCHEMA = {"type": "array", "items": {"enum": ["left", "right", 17]}, "minItems": 4, "maxItems": 4}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    be_eager(monkeypatch)


@pytest.fixture(scope="module")
def plain(tiny):
    with Ring(tiny, threads=1, draft="none") as ring:
        yield ring


@pytest.fixture(scope="module")
def three(tiny):
    with Ring(tiny, local=3, threads=1, parallel=8) as ring:
        yield ring


def said(done):
    return done.text, done.tokens, done.logprobs, done.top_logprobs, done.finish_reason


def check(ring, plain, kind, prompt=PROMPT, drafting=None, **options):
    wanted = plain.generate(prompt, **options)
    draft_with(ring, Oracle(kind, [wanted]), **drafting or {})
    done = ring.generate(prompt, **options)
    assert said(done) == said(wanted)
    assert 0 < done.drafted_tokens >= done.accepted_tokens + done.cancelled_tokens
    assert bool(done.accepted_tokens) == (kind != "wrong")
    return done


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [GREEDY, SAMPLED, PENALISED])
def test_three_ranks_say_what_one_says_without_drafts(three, plain, kind, options):
    done = check(three, plain, kind, **options)
    if kind == "right":
        assert done.drafted_tokens == done.accepted_tokens >= 28
    assert bool(done.cancelled_tokens) == (kind != "right")


@pytest.mark.parametrize("kind", KINDS)
def test_a_schema_and_a_stop_string_end_the_reply_where_they_would(three, plain, kind):
    done = check(three, plain, kind, "hi", temp=1, seed=2, json_schema=SCHEMA)
    assert len(json.loads(done.text)) == 4
    text = plain.generate(PROMPT, **SAMPLED).text
    stop = next(text[at : at + 2] for at in range(len(text)) if text.find(text[at : at + 2]) > 15)
    assert check(three, plain, kind, stop=[stop], **SAMPLED).finish_reason == "stop"


def test_ranks_skip_useless_runs_and_the_head_counts_every_draft(three, plain):
    totals = three._engine.start().speculator.totals
    before = totals.drafted, totals.cancelled, sum(one.skipped_tokens for one in three.ranks())
    done = check(three, plain, "wrong", **GREEDY | {"max_tokens": 100})
    assert (totals.drafted, totals.cancelled) == (
        before[0] + done.drafted_tokens,
        before[1] + done.cancelled_tokens,
    )
    assert 0 < sum(one.skipped_tokens for one in three.ranks()) - before[2] <= done.cancelled_tokens


def test_a_depth_of_one_waits_for_each_run(three, plain):
    done = check(three, plain, "wrong", drafting={"draft_depth": 1, "draft_length": 3}, **GREEDY)
    assert 2 * 40 < done.drafted_tokens < 3 * 40
    assert done.cancelled_tokens == 0


@pytest.mark.parametrize("streams", [3, 8])
def test_a_few_streams_draft_side_by_side_and_many_do_not(three, plain, streams):
    prompts = [TOKENS[index : index + 9] for index in range(streams)]
    wanted = [plain.generate(prompt, **SAMPLED) for prompt in prompts]
    draft_with(three, oracle := Oracle("mixed", wanted))
    engine = three._engine.start()
    running = engine._with_a_ring(lambda: [three.stream(one, **SAMPLED) for one in prompts])
    done = [one.result() for one in running]
    assert list(map(said, done)) == list(map(said, wanted))
    drafted = sum(one.drafted_tokens for one in done)
    assert drafted > 40 if streams == 3 else drafted < 20  # the last to end are few
    eventually(lambda: oracle.open == 0, lambda: oracle.open)


def test_a_conversation_goes_on_from_a_turn_that_was_cut_short(three, plain):
    wanted = plain.generate(PROMPT, **SAMPLED | {"max_tokens": 300})
    draft_with(three, Oracle("mixed", [wanted]))
    with three.conversation() as chat:
        for pieces in (3, 11, 20):
            turn = chat.stream(PROMPT, **SAMPLED | {"max_tokens": 300})
            for _ in zip(range(pieces), turn, strict=False):
                pass
            turn.cancel()
            longer = PROMPT + turn.result().tokens + [7]
            assert said(chat.generate(longer, **GREEDY)) == said(plain.generate(longer, **GREEDY))


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3.5", {"local": 3, "layer_split": "1/1/1", "expert_slots": 2}),
        ("mistral", {"local": 2}),
        ("qwen3.5", {}),
    ],
)
def test_layers_that_forget_and_experts_from_disk(variant, options):
    with (
        Ring(saved(variant), threads=1, **options) as ring,
        Ring(saved(variant), threads=1, draft="none") as plain,
    ):
        for kind in KINDS:
            check(ring, plain, kind, **SAMPLED | {"max_tokens": 30 if kind == "wrong" else 90})


def test_recurrent_state_stays_bounded_while_every_draft_is_right():
    options = {"context": 1024, "threads": 1, "draft": "none"}
    with (
        Ring(saved("qwen3.5"), local=2, layer_split="2/1", **options) as ring,
        Ring(saved("qwen3.5"), **options) as plain,
    ):
        check(ring, plain, "right", **SAMPLED | {"max_tokens": 900})
        every_row = 900 * 4 * ring._engine.config.hidden
        assert ring.ranks()[1].peak_cache_bytes < every_row / 2


def test_laps_of_streamed_layers_and_the_trace(tiny, plain, tmp_path, monkeypatch):
    def streamed(*arguments, real=Planner.plan):
        plan = real(*arguments)
        parts = [one._replace(weight_budget=dense_bytes(tiny) // 3) for one in plan.assignments]
        return plan._replace(assignments=tuple(parts))

    monkeypatch.setattr(Planner, "plan", streamed)
    path = tmp_path / "trace.json"
    with Ring(tiny, local=2, threads=1, n_layer_window=2, trace=path) as ring:
        done = [check(ring, plain, kind, **SAMPLED) for kind in KINDS]
        assert all(rank.streaming and len(rank.layers) > 1 for rank in ring.ranks())
        skipped = sum(rank.skipped_tokens for rank in ring.ranks())
    trace = read_trace(path)
    names = ("drafted", "accepted", "cancelled")
    assert trace.drafts == {n: sum(getattr(one, f"{n}_tokens") for one in done) for n in names}
    assert sum(one.tokens for one in trace.events if one.kind == Kind.SKIP) == skipped > 0
    prefill = {one.batch: one.tokens for one in trace.events if one.phase == "prefill"}
    assert 0 < sum(prefill.values()) <= 3 * len(PROMPT)
    counters = [one for one in json.loads(path.read_text())["traceEvents"] if one["ph"] == "C"]
    assert counters[-1]["args"] == trace.drafts


def test_a_rank_is_lost_while_drafts_are_out(tiny, plain, launch, monkeypatch):
    peers = free_peers(3)
    doomed, _ = launch.rank(tiny, 1, peers), launch.rank(tiny, 2, peers)
    options = SAMPLED | {"max_tokens": 150}
    wanted, calls, logits = (
        plain.generate(PROMPT, **options),
        iter(range(999)),
        EmbeddingAndLmHead.logits,
    )

    def counted(self, x):
        if next(calls) == 8:
            doomed.kill()
        return logits(self, x)

    with Ring(tiny, peers=peers, layer_split="1/3/3", threads=1) as ring:
        draft_with(ring, Oracle("mixed", [wanted]))
        monkeypatch.setattr(EmbeddingAndLmHead, "logits", counted)
        done = ring.generate(PROMPT, **options)
        assert (said(done), ring.recoveries) == (said(wanted), 1)
    assert done.accepted_tokens > 70
