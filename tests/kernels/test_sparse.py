"""Sparse attention and what feeds it: against dense attention, and against the torch twin."""

from itertools import pairwise

import numpy as np
import pytest

from pipeline.kernels.gpu.attention import AttentionKind
from pipeline.kernels.gpu.cases import cases_for, every_need
from pipeline.kernels.gpu.experts import Routed
from pipeline.kernels.gpu.products import Types
from pipeline.kernels.interface import AttentionSpec, Choice, Entries, HostStep, Pooling, Run
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.kernels.torch_ops import TorchOps

LENGTH = 600


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pages(ops, spec):
    return [ops.page_pool(spec).new() for _ in range(spec.pages_for(LENGTH))]


def keys_of(rate):
    return AttentionSpec(3, 1, 8, 1.0, 0, "f32", latent=8, rate=rate)


NEEDS = [
    need
    for need in every_need()
    if not isinstance(need, Types | Routed | AttentionKind) or getattr(need, "sparse", False)
]


@pytest.mark.parametrize("need", NEEDS, ids=str)
def test_the_gpus_cases_agree_with_torch(need):
    for case in cases_for(need):
        for ours, theirs in zip(case.run(NativeOps(3)), case.run(TorchOps()), strict=True):
            if ours.dtype == np.float32:
                np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)
            elif ours.dtype == np.int32:
                np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("isa", [isa for isa in usable_isas()[1:] if isa != "portable"])
def test_every_instruction_set_gives_the_same_bits(isa):
    for case in (case for need in NEEDS for case in cases_for(need)):
        for ours, best in zip(case.run(NativeOps(1, isa)), case.run(NativeOps(1)), strict=True):
            np.testing.assert_array_equal(ours, best, case.name)


@pytest.mark.parametrize("cache", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize(("kv_heads", "latent"), [(2, 0), (1, 24)])
def test_choosing_every_position_is_dense_attention(cache, kv_heads, latent):
    ops, keys = NativeOps(2), keys_of(4)
    dense = AttentionSpec(4, kv_heads, 40, 0.2, 0, cache, latent=latent)
    qkv, rotation = normal(LENGTH, (4 + dense.cached_heads) * 40), normal(LENGTH, 16)
    plan = [Run(pages(ops, keys), 0, LENGTH)]
    chosen = ops.choose_positions(normal(LENGTH, 24), None, keys, plan, Choice(150, True))
    results = []
    for spec, own in (dense, None), (dense._replace(sparse=True), chosen):
        run = Run(pages(ops, spec), 0, LENGTH)
        out = ops.attend(qkv.copy(), spec, rotation, [run], own)
        results.append((out.tobytes(), ops.page_pool(spec).dump(run.pages[1], 64)))
    assert results[0] == results[1]


def test_the_best_keys_are_chosen_and_the_earlier_wins_a_tie():
    ops, spec = NativeOps(2), keys_of(1)
    keys, q, weights = (np.round(normal(LENGTH, width, seed=width)) for width in (8, 24, 3))
    plan = [Run(pages(ops, spec), 0, LENGTH)]
    ops.store(keys, spec, plan)
    chosen = ops.choose_positions(q, weights, spec, plan, Choice(20))
    merits = np.einsum("th,ths->ts", weights, (q.reshape(-1, 3, 8) @ keys.T).clip(0))
    for token, (count, *listed) in enumerate(chosen.tolist()):
        best = np.argsort(-merits[token, : token + 1], kind="stable")[:20]
        assert listed[:count] == sorted(best)


def test_attention_to_entries_ignores_the_cut_and_can_be_replayed():
    pooling, keys = Pooling(4, None, True), keys_of(4)
    spec = AttentionSpec(3, 1, 8, 0.4, 9, "f16", latent=8, sparse=True)
    specs, x = (spec, pooling.spec(32), spec._replace(window=0, rate=4), keys), normal(LENGTH, 32)

    def results(ops, cuts):
        tables, graphs = [pages(ops, one) for one in specs], {}
        biased = pooling._replace(bias=ops.upload(normal(4, 16)))

        def compute(step):
            own, tail, entries, of_keys = step.plans
            made = ops.compress(step.x, biased, tail)
            ops.store(made, specs[2], entries)
            ops.store(made, keys, of_keys)
            chosen = ops.choose_positions(
                ops.columns(step.x, 0, 24), None, keys, of_keys, Choice(7)
            )
            return ops.attend(step.x, spec, None, own, chosen, Entries(entries, 4))

        steps = (
            HostStep(x[a:b], [], [[Run(table, a, b - a)] for table in tables], None)
            for a, b in pairwise(cuts)
        )
        return np.concatenate([ops.run_step(compute, step, graphs) for step in steps])

    whole = results(NativeOps(1), [0, LENGTH])
    cuts = [0, 1, 3, 250, *range(251, 262), 599, LENGTH]
    np.testing.assert_array_equal(results(NativeOps(5), cuts), whole)
    np.testing.assert_allclose(results(TorchOps(), cuts), whole, atol=2e-3)


def test_pools_of_the_wrong_kind_are_refused():
    ops, spec = NativeOps(1), AttentionSpec(1, 1, 8, 1.0, 0, "f16")
    plan, chosen = [Run(pages(ops, spec), 0, 1)], np.ones((1, 2), np.int32)
    with pytest.raises(ValueError, match="only a sparse layer"):
        ops.attend(normal(1, 24), spec, None, plan, chosen)
    with pytest.raises(ValueError, match="within a window"):
        ops.attend(normal(1, 24), spec._replace(sparse=True, window=4), None, plan, chosen)
    with pytest.raises(ValueError, match="more than one key"):
        ops.store(normal(1, 8), spec, plan)
