"""Any mix of rewinds, commits, forks, dumps and loads, against one pass over the same tokens."""

import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.errors import StateError
from pipeline.kernels.interface import PAGE_TOKENS
from pipeline.kernels.native import NativeOps, _PagePool, _ScanPool
from pipeline.model.state import layer as layer_state
from tests.in_process import TOKENS, Model, saved
from tests.layer_dumps import dump, load

HYBRID, WINDOWED = "qwen3.5", "mistral"


@cache
def reference(variant, cache_type):
    return Model(saved(variant), cache_type=cache_type)


def run(model, parts=(), **riders):
    spans = tuple(Span(seq, start, len(tokens), len(tokens)) for seq, start, tokens in parts)
    x = model.ends.embed([token for *_, tokens in parts for token in tokens])
    x = model.forward(Batch(0, spans, **riders), x)
    return model.ends.logits(x) if spans else None


def move(sequence, source, target):
    dumps = {layer: d for shard in source.shards for layer, d in dump(shard, sequence).items()}
    return {load(shard, sequence, dumps) for shard in target.shards}


def held(model):
    return sum(shard.cache_bytes for shard in model.shards)


class Walk:
    """Three sequences, which now and then all move to a ring with another split or backend."""

    def __init__(self, seed, models, check):
        self.rng, self.models, self.check = random.Random(seed), models, check
        self.tokens, self.committed = {0: [1], 1: [1], 2: [1]}, {0: 0, 1: 0, 2: 0}
        run(models[0], [(sequence, 0, [1]) for sequence in self.tokens])

    def position(self, sequence):
        low, high = self.committed[sequence], len(self.tokens[sequence])
        edge = max(high - high % PAGE_TOKENS, low)
        choices = [high, self.rng.randint(low, high), max(high - 1, low), low, edge, 0]
        return self.rng.choices(choices, [16, 4, 2, 1, 1, 0.4 if high < 300 else 20])[0]

    def cut(self, source, target, length):
        self.tokens[target] = self.tokens[source][:length]
        self.committed[target] = min(self.committed[source], length)

    def step(self):
        rng, forks, parts, commits = self.rng, [], [], []
        if rng.random() < 0.3:
            source, target = rng.sample(range(3), 2)
            forks.append(Fork(source, target, self.position(source)))
            self.cut(*forks[0])
        for sequence in rng.sample(range(3), rng.randint(0, 3)):
            start, new = self.position(sequence), rng.sample(TOKENS, rng.choice([1, 1, 5, 30, 70]))
            self.cut(sequence, sequence, start)
            self.tokens[sequence] += new
            parts.append((sequence, start, new))
        for sequence in rng.sample(range(3), rng.choice([0, 0, 1, 2])):
            commits.append(Commit(sequence, self.position(sequence)))
            self.committed[sequence] = max(self.committed[sequence], commits[-1].position)
        logits = run(self.models[0], parts, forks=tuple(forks), commits=tuple(commits))
        for sequence, start, new in parts:
            self.check(logits[: len(new)], self.tokens[sequence], start)
            logits = logits[len(new) :]

    def walk(self, steps):
        for step in range(steps):
            self.step()
            if step % 12 == 11:
                for sequence, tokens in self.tokens.items():
                    assert move(sequence, *self.models) == {len(tokens)}
                self.models.reverse()


@pytest.mark.parametrize(
    ("variant", "cache_type"),
    [(HYBRID, "f16"), ("granite4", "f32"), (WINDOWED, "q8_0"), ("deepseek-v3", "f16")],
)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow_unless(seed=[0])
def test_native_logits_never_change(variant, cache_type, seed, monkeypatch):
    def check(got, tokens, start):
        np.testing.assert_array_equal(got, reference(variant, cache_type).logits(tokens)[start:])

    monkeypatch.setattr(layer_state, "SNAPSHOT_EVERY", [4, 40, 256][seed])
    models = [Model(saved(variant), cuts, cache_type=cache_type) for cuts in ([1], [2])]
    Walk(seed, models, check).walk(60)


@pytest.mark.parametrize("variant", [HYBRID, WINDOWED])
def test_state_moves_between_the_backends(variant):
    def check(got, tokens, start):
        np.testing.assert_allclose(got, reference(variant, "f32").logits(tokens)[start:], atol=5e-4)

    models = [Model(saved(variant), [1], backend="torch"), Model(saved(variant))]
    Walk(3, models, check).walk(36)


@pytest.mark.parametrize("variant", [HYBRID, WINDOWED, "llama"])
def test_a_position_out_of_reach_is_an_error_that_changes_nothing(variant):
    model = Model(saved(variant))
    run(model, [(0, 0, TOKENS[:100]), (1, 0, TOKENS[:9])], commits=(Commit(0, 90),))
    for parts, forks, cause in [
        ([(1, 2, [5]), (0, 89, [5])], (), "back to 89, since it was committed up to 90"),
        ([(0, 101, [5])], (), "101 is past its sequence's end at 100"),
        ([(0, 100, [5]), (0, 101, [5])], (), "two spans"),
        ([], (Fork(0, 1, 89),), "back to 89"),
        ([], (Fork(7, 1, 1),), "end at 0"),
    ]:
        with pytest.raises(StateError, match=cause):
            run(model, parts, forks=forks)
    got = run(model, [(0, 90, TOKENS[90:]), (1, 9, TOKENS[9:])])
    whole = reference(variant, "f32").logits()
    np.testing.assert_array_equal(got, np.concatenate([whole[90:], whole[9:]]))


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(name, owner, method):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given: counts.update([name]) or real(*given))

    count("copy_scan_state", _ScanPool, "copy")
    count("copy_page", _PagePool, "copy")
    count("select", NativeOps, "select")
    return counts


def first_layer(variant):
    """Of a ring with a rank for it alone: recurrent in HYBRID, and sliding in WINDOWED."""
    model = Model(saved(variant), [1])
    del model.shards[1:]
    return model


def sizes_while_growing(model, behind):
    sizes, start = [], 0
    for count in [128] * 10 + [1] * 700:
        commit = Commit(0, max(start + count - behind, 0))
        run(model, [(0, start, TOKENS[:count])], commits=(commit,))
        sizes.append(held(model))
        start += count
    return sizes


def test_a_scan_that_is_committed_as_it_goes_keeps_one_state_and_copies_nothing(calls):
    model = first_layer(HYBRID)
    assert len(set(sizes_while_growing(model, behind=0))) == 1
    assert not calls


def test_a_scan_that_is_committed_late_stays_bounded_and_seldom_copies(calls):
    [state] = set(sizes_while_growing(first_layer(HYBRID), behind=0))
    sizes = sizes_while_growing(first_layer(HYBRID), behind=8)
    assert max(sizes) <= 3 * state + (layer_state.SNAPSHOT_EVERY + 128) * 64 * 4
    assert calls["copy_scan_state"] <= 1980 // layer_state.SNAPSHOT_EVERY


def test_a_scan_that_is_never_committed_keeps_its_rows_but_few_snapshots():
    [state] = set(sizes_while_growing(first_layer(HYBRID), behind=0))
    sizes = sizes_while_growing(first_layer(HYBRID), behind=10**6)
    assert sizes[-1] <= (1 + layer_state.MAX_SNAPSHOTS) * state + 1980 * 64 * 4


def test_a_scan_keeps_no_rows_of_rejected_drafts():
    [state] = set(sizes_while_growing(first_layer(HYBRID), behind=0))
    model = first_layer(HYBRID)
    for start in range(100):
        run(model, [(0, start, TOKENS[:9])])  # of which one is accepted
    assert held(model) <= (1 + layer_state.MAX_SNAPSHOTS) * state + (99 + 9) * 64 * 4


def test_a_window_keeps_only_the_pages_that_it_can_see():
    page = PAGE_TOKENS * 2 * 32 * 4
    assert set(sizes_while_growing(first_layer(WINDOWED), behind=0)) == {page, 2 * page}
    assert max(sizes_while_growing(first_layer(WINDOWED), behind=100)) == 3 * page


def test_forks_share_their_pages_until_one_writes(calls):
    model, page = first_layer("llama"), PAGE_TOKENS * 2 * 64 * 4
    run(model, [(0, 0, TOKENS)])
    run(model, forks=(Fork(0, 1, 150), Fork(0, 2, 64)))
    assert (held(model), calls["copy_page"]) == (3 * page, 0)
    run(model, [(1, 150, [5]), (2, 64, [5])])
    assert (held(model), calls["copy_page"]) == (5 * page, 1)
    run(model, released=(0, 1))
    assert held(model) == 2 * page
