"""The commits, forks and pinned prefixes of conversations, against a rank that only checks them."""

import math
import random
from itertools import pairwise

import pytest

from pipeline.engine.kv_cache.budget import MAX_UNCOMMITTED, REWIND_MARGIN, Budget, UnitBytes
from pipeline.engine.kv_cache.manager import MAX_PINNED, TAIL, CacheConfig, Provenance
from pipeline.engine.request import Pin, Request
from pipeline.engine.scheduler import Scheduler


class Rank:
    """Holds tokens where a real one holds state."""

    def __init__(self, chunk=None, forgets_after=0, prefix_cache=False):
        self.scheduler = Scheduler(1, 4, 10**6, chunk, CacheConfig(forgets_after, prefix_cache))
        self.manager, self.pin = self.scheduler.cache_manager, Pin()
        self.tokens, self.committed, self.batches = {}, {}, []
        self._random = random.Random(0)

    def new_tokens(self, count):
        return self._random.choices(range(10**9), k=count)

    def turn(self, prompt, reply, most_batches=10**6, alone=False, pin=None, lost_at=None):
        """Returns how many tokens were cached, and the prompt with its reply."""
        request = Request(list(prompt), len(prompt) - 1, None if alone else pin or self.pin)
        self.scheduler.add(request)
        while len(request.tokens) < len(prompt) + reply and most_batches:
            most_batches -= 1
            if self.step():
                assert self.tokens[request.sequence] == request.tokens
                request.tokens += self.new_tokens(1)
                if len(request.tokens) == lost_at:
                    self.scheduler.reset()
                    self.tokens, self.committed = {}, {}
        self.scheduler.remove(request)
        return request.reused, request.tokens

    def step(self):
        batch, tokens = self.scheduler.next_work()
        self.batches.append(batch)
        for source, target, length in batch.forks:
            self.tokens[target], self.committed[target] = self._back(source, length)
        for sequence in batch.released:
            self.tokens.pop(sequence, None)
        for sequence, start, _, _ in batch.spans:
            kept, self.committed[sequence] = self._back(sequence, start)
            self.tokens[sequence] = kept + tokens
        for sequence, position in batch.commits:
            assert self.committed[sequence] < position <= len(self.tokens[sequence])
            self.committed[sequence] = position
        return self.scheduler.complete(batch)

    def _back(self, sequence, position):
        if not position:
            return [], 0
        assert self.committed[sequence] <= position <= len(self.tokens[sequence])
        return self.tokens[sequence][:position], self.committed[sequence]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow_unless(seed=range(5))
def test_any_conversation_asks_only_for_what_is_kept_and_keeps_little(seed):
    rng = random.Random(seed)
    window = rng.choice([0, 0, 24, 1024])
    rank, said = Rank(rng.choice([None, 7, 512]), window), []
    for _ in range(15):
        back = rng.choice([0, 1, rng.randrange(300), rng.randrange(len(said) + 1)])
        prompt = said[: max(len(said) - back, 0)]
        prompt += rank.new_tokens(rng.choice([not prompt, 3, 40, 700]))
        cut_short = rng.choice([0, 1, 2, *[10**6] * 6])
        _, said = rank.turn(prompt, rng.choice([1, 30, 500]), cut_short)
        assert len(rank.tokens) <= 1 + MAX_PINNED
        for sequence, tokens in rank.tokens.items():
            assert len(tokens) <= max(rank.committed[sequence], window) + MAX_UNCOMMITTED
    rank.manager.cache.unpin(rank.pin)
    rank.step()
    assert not rank.tokens


@pytest.mark.parametrize(
    ("reply", "differs_at"),
    [
        (3000, 1000 - REWIND_MARGIN),
        (3000, 1000 + REWIND_MARGIN),
        (3000, 3999 - REWIND_MARGIN),
        (224, 1100),
        (1, 999),
    ],
)
@pytest.mark.parametrize("window", [0, 128, 980, 1024])
@pytest.mark.slow_unless(window=[0, 980])
def test_the_last_prompts_end_and_the_replys_stay_in_reach(reply, differs_at, window):
    rank, said = Rank(forgets_after=window), []
    for length in (300, 600, 1000):
        _, said = rank.turn(
            said + rank.new_tokens(length - len(said)), 100 if length < 1000 else reply
        )
    assert rank.turn(said[:differs_at] + rank.new_tokens(5), 1)[0] == differs_at


def test_an_edit_further_back_starts_from_a_pinned_prefix_or_afresh():
    rank, said = Rank(), []
    for length in (300, 600, 900):
        _, said = rank.turn(said + rank.new_tokens(length - len(said)), 100)
    starts = [rank.turn(said[:at] + rank.new_tokens(5), 1)[0] for at in (800, 500, 200)]
    assert starts == [600 + REWIND_MARGIN, 300 + REWIND_MARGIN, 0]


def test_a_conversation_within_its_window_can_go_back_anywhere():
    rank = Rank(forgets_after=4096)
    _, said = rank.turn(rank.new_tokens(3000), 1000)
    assert rank.turn([*said[:1500], 0], 1)[0] == 1500


def test_pinned_prefixes_spread_over_a_long_reply():
    rank = Rank()
    _, said = rank.turn(rank.new_tokens(100), 4000)
    edges = [prefix.length for prefix in rank.manager.cache.pinned(rank.pin)]
    assert edges[-1] == len(said) - 1
    assert max(b - a for a, b in pairwise(edges)) < 2000


def test_the_speed_benchs_rewinds_stay_at_their_depth():
    rank = Rank()
    fill = rank.new_tokens(4096)
    rank.turn(fill, 1)
    for _ in range(3):
        assert rank.turn(fill + rank.new_tokens(512), 1)[0] == 4096
        assert rank.turn(fill, 129)[0] == 4095


def test_a_large_chunk_ends_where_the_uncommitted_part_begins():
    rank = Rank(512)
    rank.turn(rank.new_tokens(500), 1)
    assert [batch.tokens for batch in rank.batches] == [500 - REWIND_MARGIN, REWIND_MARGIN]


def test_a_lone_request_commits_all_and_full_attention_nothing():
    rank, plain = Rank(), Rank(forgets_after=math.inf)
    rank.turn(rank.new_tokens(300), 3, alone=True)
    assert [batch.commits for batch in rank.batches] == [
        ((0, n),) for n in (128, 256, 300, 301, 302)
    ]
    _, said = plain.turn(plain.new_tokens(300), 400)
    assert plain.turn([*said[:5], 0], 1)[0] == 5
    assert not any(batch.commits for batch in plain.batches)
    assert len(plain.tokens) == 1


@pytest.mark.parametrize("window", [0, 128, math.inf])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_turn_goes_on_in_the_last_ones_sequence_and_serves_others_only_if_shared(
    window, prefix_cache
):
    rank = Rank(forgets_after=window, prefix_cache=prefix_cache)
    _, said = rank.turn(rank.new_tokens(300), 20)
    cached, said = rank.turn(said + rank.new_tokens(50), 20)
    assert cached == 319
    # A codec's state goes by the sequence.
    assert len({span.sequence for batch in rank.batches for span in batch.spans}) == 1
    shared = len(said) - 1 if prefix_cache else 0
    assert rank.turn([*said, 1], 1, alone=True)[0] == shared
    assert rank.turn([*said[:-1], 2, 2], 1, pin=Pin())[0] == shared
    rank.manager.cache.unpin(rank.pin)
    assert rank.turn([*said[:-1], 3, 3], 1, alone=True)[0] == shared


@pytest.mark.parametrize("seed", range(12))
def test_conversations_and_plain_requests_that_share_a_cache_ask_only_for_what_is_kept(seed):
    rng = random.Random(seed)
    rank = Rank(rng.choice([None, 7]), rng.choice([0, 24, 400, math.inf]), prefix_cache=True)
    budget = Budget(unit_bytes=[UnitBytes((1,), 0, 0)])
    budget.limits = budget.lone_limits = budget.shared_limits = [pages := rng.choice([30, 1000])]
    rank.manager.set_budget(budget)
    if seed % 3 == 0:
        rank.manager.set_provenance(Provenance(((1, "q8_0", "f16"),)))
    pins, texts = [Pin(), Pin(), None], [rank.new_tokens(200)]
    for _ in range(25):
        base, pin = rng.choice(texts), rng.choice(pins)
        prompt = base[: rng.choice([900, max(len(base) - 20, 0), rng.randrange(len(base))])][:900]
        prompt += rank.new_tokens(rng.choice([1, 40, 300]))
        cut_short = rng.choice([0, 1, 2, *[10**6] * 6])
        texts.append(rank.turn(prompt, rng.choice([1, 30, 300]), cut_short, not pin, pin)[1])
        held = rank.tokens.values()
        assert len({tuple(one[:at]) for one in held for at in range(64, len(one), 64)}) <= pages
    rank.manager.cache.drop_all()
    rank.step()
    assert not rank.tokens


def test_shared_prefixes_are_evicted_before_pinned_ones_and_those_the_oldest_first():
    rank, budget = Rank(None, math.inf, prefix_cache=True), Budget([0], [UnitBytes((1,), 0, 0)])
    budget.limits = budget.lone_limits = [18]  # pages, of which each request takes six
    rank.manager.set_budget(budget)
    pins = [Pin() for _ in range(4)]

    def held():
        return [rank.manager.cache.end_of(pin) is not None for pin in pins]

    for pin in pins[:2]:
        rank.turn(rank.new_tokens(300), 1, pin=pin)
    _, plain = rank.turn(rank.new_tokens(300), 1, alone=True)
    rank.turn(rank.new_tokens(300), 1, pin=pins[2])
    assert held() == [True, True, True, False]
    assert rank.turn(plain[:300], 1, pin=pins[3])[0] == 0
    assert held() == [False, True, True, True]


@pytest.mark.parametrize("window", [0, 128])
def test_a_replay_after_a_loss_leaves_its_prompts_end_in_reach(window):
    shared, pinned = Rank(None, window, prefix_cache=True), Rank(None, window)
    prompt = shared.new_tokens(200)
    shared.turn(prompt, 400, alone=True, lost_at=550)
    assert shared.turn(prompt, 1, alone=True)[0] == len(prompt) - TAIL
    pinned.turn(prompt, 400, lost_at=550)
    assert pinned.turn([*prompt[:-3], 0, 0], 1)[0] == len(prompt) - 3
