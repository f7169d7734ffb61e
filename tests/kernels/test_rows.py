"""The ops on rows, and the MLPs that they can stand in for."""

import numpy as np
import pytest

from pipeline.kernels.interface import ACTIVATIONS, Activation, HostStep, Mlp, Norm
from pipeline.kernels.native import NativeOps
from pipeline.kernels.random_weights import random_matrix
from pipeline.kernels.torch_ops import TorchOps


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture(params=["native", "torch"])
def ops(request):
    return NativeOps(2) if request.param == "native" else TorchOps()


def test_combine_follows_each_rule(ops):
    a, b = 9 * normal(5, 7001), normal(5, 7001, seed=1)
    low, within = np.minimum(a, 2), b.clip(-2, 2)
    for rule, second, scale, expected in [
        ("sum", b, 0.5, (a + b) / 2),
        ("sum", None, 3, a * 3),
        ("product", b, 2, a * b * 2),
        ("soft_cap", None, 5, 5 * np.tanh(a / 5)),
        (Activation("relu2"), None, 2, 2 * np.maximum(a, 0) ** 2),
        (Activation("clamped_silu", 2), b, 1, low / (1 + np.exp(-low)) * within),
    ]:
        given = None if second is None else ops.upload(second)
        got = ops.download(ops.combine(ops.upload(a), given, rule, scale))
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=2e-6)


def test_a_soft_cap_bounds_infinities_and_keeps_nan(ops):
    a = ops.upload(np.array([[np.inf, -3e38, 0, np.nan]], np.float32))
    capped = ops.download(ops.combine(a, None, "soft_cap", 30))
    np.testing.assert_array_equal(capped, [[30, -30, 0, np.nan]])


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_has_the_bits_of_a_gated_mlp(ops, kind):
    gate, up = (ops.matrix(random_matrix("Q8_0", 45, 64, seed)) for seed in (1, 2))
    x, activation = ops.upload(normal(3, 64)), Activation(kind, 0.5)
    mlp = Mlp(None if kind == "relu2" else gate, up, up, activation)
    halves = [*(ops.linear(x, (matrix,)) for matrix in mlp.first_matrices), None]
    apart = ops.download(ops.combine(*halves[:2], activation))
    np.testing.assert_array_equal(apart, ops.download(ops.gated(x, mlp, None)))


def test_columns_are_normed_taken_and_joined(ops):
    values, norm = normal(3, 50), Norm(ops.upload(normal(21)), 1e-5)
    x = ops.upload(values)
    parts = ops.columns(x, 0, 9), ops.normed(ops.columns(x, 9, 30), norm), ops.columns(x, 30, 50)
    joined = ops.download(ops.join(*parts))
    np.testing.assert_array_equal(joined[:, 30:], values[:, 30:])
    np.testing.assert_allclose(ops.download(ops.norm_columns(x, 9, norm)), joined, rtol=1e-6)


def test_arrays_that_do_not_fit_are_refused(ops):
    x, norm = ops.upload(normal(2, 8)), Norm(ops.upload(normal(4)), 1e-5)
    for call, message in [
        (lambda: ops.columns(x, 4, 9), "out of range"),
        (lambda: ops.norm_columns(x, 5, norm), "out of range"),
        (lambda: ops.combine(x, ops.columns(x, 0, 4), "sum"), "wrong size"),
        (lambda: ops.combine(x, None, "product"), "takes two arrays"),
        (lambda: ops.combine(x, None, "soft_cap", 0), "must be positive"),
        (lambda: ops.combine(x, x, "difference"), "unknown rule"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_replayed_step_reads_its_own_inputs():
    ops, graphs, calls = NativeOps(1), {}, []

    def compute(step):
        calls.append(step)
        return ops.combine(step.x, ops.columns(step.inputs[0], 2, 6), "sum")

    for seed in range(3):
        x, more = normal(2, 4, seed=seed), normal(2, 6, seed=seed)
        got = ops.run_step(compute, HostStep(x, [normal(2, 2)], [], None, [more]), graphs)
        np.testing.assert_array_equal(got, x + more[:, 2:])
    assert len(calls) == 1
