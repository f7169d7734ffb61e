"""The scheduler's commits and bookmarks, against a rank that only checks them."""

import math
import random
from itertools import pairwise

import pytest

from pipeline.engine.kv_cache.sequences import MARGIN, MAX_KEPT_SNAPSHOTS, REACH, History
from pipeline.engine.scheduling.scheduler import Request, Scheduler


class Rank:
    """Holds tokens where a real one holds state."""

    def __init__(self, chunk=None, forgets_after=0):
        self.scheduler = Scheduler(1, 4, 10**6, chunk, forgets_after)
        self.history = History()
        self.tokens, self.committed, self.batches = {}, {}, []
        self._random = random.Random(0)

    def new_tokens(self, count):
        return self._random.choices(range(10**9), k=count)

    def turn(self, prompt, reply, most_batches=10**6, alone=False):
        """Returns how many tokens were cached, and the prompt with its reply."""
        request = Request(list(prompt), len(prompt) - 1, None if alone else self.history)
        self.scheduler.add(request)
        while len(request.tokens) < len(prompt) + reply and most_batches:
            most_batches -= 1
            if self.step():
                assert self.tokens[request.sequence] == request.tokens
                request.tokens += self.new_tokens(1)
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
        assert len(rank.tokens) <= 1 + MAX_KEPT_SNAPSHOTS
        for sequence, tokens in rank.tokens.items():
            assert len(tokens) <= max(rank.committed[sequence], window) + REACH
    rank.scheduler.cache_manager.forget(rank.history)
    rank.step()
    assert not rank.tokens


@pytest.mark.parametrize(
    ("reply", "differs_at"),
    [(3000, 1000 - MARGIN), (3000, 1000 + MARGIN), (3000, 3999 - MARGIN), (224, 1100), (1, 999)],
)
@pytest.mark.parametrize("window", [0, 128, 980, 1024])
def test_the_last_prompts_end_and_the_replys_stay_in_reach(reply, differs_at, window):
    rank, said = Rank(forgets_after=window), []
    for length in (300, 600, 1000):
        _, said = rank.turn(
            said + rank.new_tokens(length - len(said)), 100 if length < 1000 else reply
        )
    assert rank.turn(said[:differs_at] + rank.new_tokens(5), 1)[0] == differs_at


def test_an_edit_further_back_starts_from_a_bookmark_or_afresh():
    rank, said = Rank(), []
    for length in (300, 600, 900):
        _, said = rank.turn(said + rank.new_tokens(length - len(said)), 100)
    starts = [rank.turn(said[:at] + rank.new_tokens(5), 1)[0] for at in (800, 500, 200)]
    assert starts == [600 + MARGIN, 300 + MARGIN, 0]


def test_a_conversation_within_its_window_can_go_back_anywhere():
    rank = Rank(forgets_after=4096)
    _, said = rank.turn(rank.new_tokens(3000), 1000)
    assert rank.turn([*said[:1500], 0], 1)[0] == 1500


def test_bookmarks_spread_over_a_long_reply():
    rank = Rank()
    _, said = rank.turn(rank.new_tokens(100), 4000)
    edges = [mark.length for mark in rank.history.snapshots] + [len(said)]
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
    assert [batch.tokens for batch in rank.batches] == [500 - MARGIN, MARGIN]


def test_a_lone_request_commits_all_and_full_attention_nothing():
    rank, plain = Rank(), Rank(forgets_after=math.inf)
    rank.turn(rank.new_tokens(300), 3, alone=True)
    assert [batch.commits for batch in rank.batches] == [
        ((0, n),) for n in (128, 256, 300, 301, 302)
    ]
    _, said = plain.turn(plain.new_tokens(300), 400)
    assert plain.turn([*said[:5], 0], 1)[0] == 5
    assert not any(batch.commits or batch.forks for batch in plain.batches)
