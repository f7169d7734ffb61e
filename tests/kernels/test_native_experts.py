"""Routing, experts and the MLP's variants: against torch, and however the work is cut."""

import numpy as np
import pytest

from pipeline.kernels.interface import Activation, ExpertBiases, Mlp, Norm, Routes, Routing
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.kernels.torch_ops import TorchOps
from tests.kernels.random_weights import random_matrix
from tests.kernels.torch_probes import relative_error

pytestmark = pytest.mark.parametrize("isa", usable_isas())
ROUTINGS = {
    "plain": Routing(20, 4),
    "unnormalised": Routing(20, 3, normalise=False, scale=0.22),
    "grouped": Routing(20, 5, True, True, 2.5, 4, 2),
    "groups of one": Routing(20, 2, True, False, 1, 20, 3),
    "all": Routing(20, 20),
    "alone": Routing(1, 1, True, False),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def route(ops, routing, logits):
    bias = ops.upload(0.2 * normal(routing.experts, seed=1)) if routing.sigmoid else None
    return ops.route(ops.upload(logits), routing._replace(choice_bias=bias))


def make_experts(ops, kinds, hidden, inner, activation="silu", biased=False, count=6):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    experts = [
        Mlp(
            *(ops.matrix(random_matrix(kinds[i], *shapes[i], 3 * e + i)[0]) for i in range(3)),
            Activation(activation, 0.7),
        )
        for e in range(count)
    ]
    biases = [ops.upload(normal(count, shapes[i][0], seed=i)) for i in range(3) if biased]
    return ops.expert_set(experts, ExpertBiases(*biases))


@pytest.mark.parametrize("name", ROUTINGS)
def test_routes_match_torch(isa, name):
    routing, torch_ops = ROUTINGS[name], TorchOps()
    logits = 3 * normal(50, routing.experts)
    got, expected = route(NativeOps(2, isa), routing, logits), route(torch_ops, routing, logits)
    assert np.array_equal(got.ids, expected.ids)
    np.testing.assert_allclose(got.weights, torch_ops.download(expected.weights), rtol=1e-5)


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_nan_logit_spoils_its_own_token_and_leaves_valid_ids(isa, name):
    routing = ROUTINGS[name]
    logits = normal(3, routing.experts)
    logits[1, -1] = np.nan
    for ops in NativeOps(1, isa), TorchOps():
        ids, weights = route(ops, routing, logits)
        assert np.isnan(ops.download(weights)).all(axis=1).tolist() == [False, True, False]
        assert all(sorted(set(row) & set(range(20))) == row for row in ids.tolist())


@pytest.mark.parametrize(
    ("kinds", "hidden", "inner", "activation", "biased", "most"),
    [
        (("F32", "F16", "BF16"), 41, 70, "clamped", True, 1e-5),
        (("F16", "F16", "F16"), 41, 70, "gelu_tanh", False, 1e-5),
        (("Q4_0", "Q8_0", "Q5_1"), 64, 96, "silu", False, 0.03),
        (("MXFP4", "MXFP4", "MXFP4"), 64, 32, "clamped", True, 0.03),
        (("Q4_K", "IQ2_XS", "Q4_0"), 256, 32, "silu", False, 0.03),
    ],
)
def test_experts_match_torch_and_ignore_the_cut(
    isa, kinds, hidden, inner, activation, biased, most
):
    def runner(ops):
        experts = make_experts(ops, kinds, hidden, inner, activation, biased)

        def run(x):
            routes, rows = route(ops, Routing(6, 3), x[:, :6]), ops.upload(x)
            return ops.download(ops.run_experts(rows, experts, routes, rows))

        return run

    x = normal(600, hidden)  # more than a round, and more for one expert than a pass
    whole = runner(NativeOps(1, isa))(x)
    assert relative_error(whole - x, runner(TorchOps())(x) - x) < most
    threaded = runner(NativeOps(3, isa))
    pieces = np.split(x, np.cumsum([0, 1, 2, 3, 5, 8, 17, 40]))
    assert np.array_equal(np.concatenate([threaded(piece) for piece in pieces]), whole)


def test_a_subtree_of_experts_can_be_summed_apart(isa):
    ops, x = NativeOps(1, isa), normal(9, 32)
    experts = make_experts(ops, ["F16"] * 3, 32, 32, count=8)

    def part(*ids):
        routes = Routes(np.tile(np.int32(ids), (9, 1)), np.full((9, len(ids)), 0.3, np.float32))
        return ops.run_experts(x, experts, routes, np.zeros_like(x))

    whole = part(1, 2, 3, 4, 6, 7)
    assert np.array_equal(whole, (part(1) + part(2, 3)) + part(4, 6, 7))
    assert not np.array_equal(whole, part(1, 2) + part(3, 4, 6, 7))


@pytest.mark.parametrize("ids", [[0, 6], [-1, 2], [3, 3], [4, 1]])
def test_bad_ids_are_refused(isa, ids):
    ops, x = NativeOps(1, isa), normal(1, 32)
    experts = make_experts(ops, ["F16"] * 3, 32, 32)
    with pytest.raises(ValueError, match="out of range or out of order"):
        ops.run_experts(x, experts, Routes(np.int32([ids]), normal(1, 2)), x)


def test_unlike_experts_are_refused(isa):
    ops = NativeOps(1, isa)
    a, b = (ops.matrix(random_matrix(kind, 32, 32)[0]) for kind in ("F16", "Q8_0"))
    with pytest.raises(ValueError, match="differ in type"):
        ops.expert_set([Mlp(a, a, a), Mlp(a, b, a)], ExpertBiases())


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "clamped"])
def test_activations_scales_and_post_norms_match_torch(isa, activation):
    def run(ops):
        m = ops.matrix(random_matrix("F32", 45, 45)[0])
        norm, x = Norm(ops.upload(8 * normal(45)), 1e-5), ops.upload(normal(7, 45, seed=1))
        y = ops.gated_mlp(x, Mlp(m, m, m, Activation(activation, 7)), norm, None, 0.3)
        y = ops.linear(ops.normed(y, norm), (m,), None, ops.upload(normal(45)), y, 0.2)
        return ops.download(ops.add_normed(x, y, norm))

    assert relative_error(run(NativeOps(1, isa)), run(TorchOps())) < 1e-5
