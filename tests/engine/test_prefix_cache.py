"""Rings that keep prefixes give what others give, for less work, in bounded memory."""

import random
from functools import cache

import psutil
import pytest

from pipeline import CommParams, InputError, Ring
from pipeline.cluster.launch.local import WorkerProcess
from pipeline.engine.kv_cache.manager import REPLY_STRIDE, TAIL, CacheManager
from tests.cluster.test_recovery import struck
from tests.engine.oracles import Oracle, be_eager, draft_with
from tests.in_process import saved
from tests.tiny_models import EOS_ID

GREEDY = {"temp": 0, "ignore_eos": True}
KINDS = ["llama", "gemma3", "qwen3.5"]  # full attention, sliding windows, and a hybrid
LIMITS = {"llama": 600_000, "gemma3": 1_100_000, "qwen3.5": 1_000_000}  # a few sequences


def ring_of(variant, **options):
    return Ring(saved(variant), **{"context": 2048, "threads": 1, "prefix_cache": "on"} | options)


@cache
def plain(variant):
    return ring_of(variant, prefix_cache="off")


def words(count, seed):
    return random.Random(seed).choices(range(280), k=count)


def checked(variant, done):
    wanted = plain(variant).generate(done.prompt_tokens, max_tokens=len(done.tokens), **GREEDY)
    assert (done.tokens, done.logprobs) == (wanted.tokens, wanted.logprobs)
    assert wanted.cached_tokens == 0
    return done


def peak(ring):
    return max(rank.peak_cache_bytes for rank in ring.ranks())


@pytest.mark.parametrize("variant", KINDS)
def test_later_turns_edits_and_shared_openings_compute_little_more_than_what_changed(variant):
    def ask(prompt, unchanged, slack=0):
        done = checked(variant, ring.generate(prompt, max_tokens=20, **GREEDY))
        assert unchanged - slack * (variant != "llama") <= done.cached_tokens <= unchanged
        return [*prompt, *done.tokens]

    system, first, second = ([*words(n, n), EOS_ID] for n in (200, 90, 70))
    with ring_of(variant, local=2) as ring:
        said = ask(system + first, 0)
        ask([*said, EOS_ID, *second], len(said) - 1)
        ask([*said, EOS_ID, *second[:9], *first], len(said) + 10, TAIL + 10)  # an edited turn
        ask(system + second, len(system))  # another user
        ask([*system, *first[:-3], *second], len(system + first) - 3, TAIL)  # a reply left out

        prompt = words(400, 1)
        choices = [ring.stream(prompt, max_tokens=4, **GREEDY) for _ in range(4)]
        cached = [checked(variant, one.result()).cached_tokens for one in choices]
        assert cached[0] == 0
        assert min(cached[1:]) >= len(prompt) - TAIL


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(KINDS)))
@pytest.mark.slow_unless(seed=[2])
def test_a_crowd_in_little_memory_waits_or_is_replayed_and_stays_exact(variant, seed):
    rng, limit = random.Random(seed), LIMITS[variant]
    chunk = rng.choice([48, 100])
    with ring_of(variant, state_memory=limit, chunk_size=chunk) as ring:
        conversations, said, cached = [ring.conversation() for _ in range(2)], [words(150, 0)], 0
        for _ in range(4):
            running = []
            for owner in [*conversations, ring, ring, ring, ring]:
                base = rng.choice(said)
                prompt = base[: min(rng.choice([999, rng.randrange(len(base))]), 300)]
                prompt += words(rng.choice([1, 20, 90]), rng.random())
                count = rng.choice([1, 10, 140])
                running.append(owner.stream(prompt, max_tokens=count, **GREEDY))
            rng.choice(running).cancel()
            for done in [one.result() for one in running]:
                if done.tokens:
                    said.append(done.prompt_tokens + checked(variant, done).tokens)
                    cached += done.cached_tokens
        assert cached
        assert limit / 8 < peak(ring) <= limit


@pytest.mark.parametrize("variant", KINDS)
def test_the_youngest_is_preempted_when_replies_outgrow_the_memory(variant, monkeypatch):
    preempt, preempted = CacheManager.preempt, []

    def spy(cache_manager):
        preempted.extend(requests := preempt(cache_manager))
        return requests

    monkeypatch.setattr(CacheManager, "preempt", spy)
    with ring_of(variant, state_memory=LIMITS[variant], chunk_size=48) as ring:
        running = [ring.stream(words(30, n), max_tokens=330, **GREEDY) for n in range(3)]
        assert [len(checked(variant, one.result()).tokens) for one in running] == [330] * 3
        assert peak(ring) <= LIMITS[variant]
    assert preempted
    assert all(request.tokens[:30] != words(30, 0) for request in preempted)


@pytest.mark.parametrize(("variant", "kind"), [("gemma3", "right"), ("qwen3.5", "mixed")])
def test_no_draft_gets_into_a_kept_prefix(variant, kind, monkeypatch):
    be_eager(monkeypatch)
    wanted = plain(variant).generate(words(40, 0), max_tokens=200, **GREEDY)
    with ring_of(variant, local=2) as ring:
        draft_with(ring, Oracle(kind, [wanted]))
        assert ring.generate(wanted.prompt_tokens, max_tokens=200, **GREEDY).accepted_tokens > 100
        for at in (240, 200):
            prompt = (wanted.prompt_tokens + wanted.tokens)[:at] + words(9, at)
            done = checked(variant, ring.generate(prompt, max_tokens=9, **GREEDY))
            assert done.cached_tokens > at - 2 * REPLY_STRIDE


def test_a_recurrent_models_cache_fills_again_after_a_recovery(monkeypatch):
    others, prompt = psutil.Process().children(), words(100, 0)
    with ring_of("qwen3.5", local=2) as ring:
        (worker,) = (one for one in psutil.Process().children() if one not in others)
        ring.generate(prompt, max_tokens=1)
        monkeypatch.setattr(WorkerProcess, "start", lambda self: None)  # a return empties the cache
        interrupted = struck(
            worker.kill, monkeypatch, lambda: ring.stream(prompt, max_tokens=600, **GREEDY)
        )
        said = prompt + checked("qwen3.5", interrupted.result()).tokens
        assert ring.recoveries == 1
        for again, cached in (prompt, len(prompt) - TAIL), ([*said, 1], len(said) - 1):
            done = checked("qwen3.5", ring.generate(again, max_tokens=3, **GREEDY))
            assert done.cached_tokens == cached


def test_a_prompt_that_can_never_fit_is_refused_and_a_reply_ends_at_the_limit():
    with ring_of("llama", state_memory=300_000) as ring:
        with pytest.raises(InputError, match=r"500 tokens needs .* on rank 0, which may hold"):
            ring.generate(words(500, 0))
        done = checked("llama", ring.generate(words(200, 0), **GREEDY))
        assert (done.finish_reason, len(done.tokens)) == ("length", 120)
        assert peak(ring) <= 300_000


def test_the_least_recently_used_prefix_goes_first():
    def cached(seed):
        return ring.generate([seed, *words(120, seed)], max_tokens=1).cached_tokens

    with ring_of("llama", prefix_cache=200_000) as ring:  # room for two
        assert list(map(cached, [1, 2, 1, 3, 1, 2])) == [0, 0, 120, 0, 120, 0]


def test_state_that_came_through_another_codec_is_not_reused():
    prompt = words(100, 0)
    with ring_of("llama", local=2, comm_datatype="q4_0") as ring:
        lossy = [ring.generate(prompt, max_tokens=5, **GREEDY) for _ in range(2)]
        assert (lossy[1].cached_tokens, lossy[1].logprobs) == (99, lossy[0].logprobs)
        ring._engine.start().set_comm(CommParams())
        assert checked("llama", ring.generate(prompt, max_tokens=5, **GREEDY)).cached_tokens == 0
