"""Matrices in memory that is filled again and again, and experts that arrive in waves."""

import numpy as np
import pytest

from pipeline.kernels.block_types import FLOAT_TYPES, SAMPLE_TYPES
from pipeline.kernels.interface import ExpertBiases, Mlp, Routing
from pipeline.kernels.native import NativeOps
from pipeline.kernels.torch_ops import TorchOps
from tests.kernels.random_weights import random_matrix
from tests.kernels.torch_probes import normal

BACKENDS = {
    "native": lambda: NativeOps(2),
    "torch": TorchOps,
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_refilled_matrix_equals_a_loaded_one_whatever_was_there(backend):
    ops = BACKENDS[backend]()
    memory = ops.memory(1 << 18)
    junk = random_matrix("F32", 64, 992)[0]
    for kind in SAMPLE_TYPES:
        ops.fill(ops.matrix_in(junk, memory, 0), 0, np.full((64, 4 * 992), 255, np.uint8))  # NaNs
        stored = random_matrix(kind, 70, 75 if kind in FLOAT_TYPES else 256)[0]
        view = ops.matrix_in(stored, memory[: 512 + ops.matrix_bytes(stored)], 512)
        for first in reversed(range(0, 70, ops.fill_rows)):
            ops.fill(view, first, stored.read(first, min(first + ops.fill_rows, 70)))
        # As a gate, since then its padding rows reach the result as well.
        down = ops.matrix(random_matrix("F16", stored.columns, 70)[0])
        x, loaded = ops.upload(normal(3, stored.columns)), ops.matrix(stored)
        got, wanted = (ops.gated_mlp(x, Mlp(m, m, down), None, None) for m in (view, loaded))
        assert np.array_equal(ops.download(got), ops.download(wanted)), kind


def test_rows_that_cut_a_panel_or_overrun_the_memory_are_refused():
    ops, stored = NativeOps(1), random_matrix("Q8_0", 40, 32)[0]
    view = ops.matrix_in(stored, ops.memory(ops.matrix_bytes(stored)), 0)
    for start, stop in (8, 24), (0, 8):
        with pytest.raises(ValueError, match="do not fit"):
            ops.fill(view, start, stored.read(start, stop))
    with pytest.raises(ValueError, match="wrong size"):
        ops.matrix_in(stored, ops.memory(1024), 0)


def layer(ops, tokens):
    experts = [
        Mlp(*(ops.matrix(random_matrix("Q8_0", 32, 32, 3 * e + i)[0]) for i in range(3)))
        for e in range(21)
    ]
    biases = ExpertBiases(*(ops.upload(normal(21, 32)) for _ in range(3)))

    def some(ids):
        return ops.expert_set([mlp if e in ids else None for e, mlp in enumerate(experts)], biases)

    return some, ops.route(ops.upload(normal(tokens, 21)), Routing(21, 7))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("tokens", [1, 600])
@pytest.mark.parametrize("only", [None, range(5, 14)])
def test_waves_in_any_order_give_the_bits_of_one_run(backend, tokens, only):
    ops, x = BACKENDS[backend](), normal(tokens, 32)
    some, routes = layer(ops, tokens)
    whole = ops.run_experts(ops.upload(x), some(range(21)), routes, ops.upload(x), only)
    other = ops.matrix(random_matrix("F16", 32, 32)[0])
    for waves in 2, 21:
        mixture = ops.mixture(ops.upload(x), routes, only)
        for wave in np.array_split(np.random.default_rng(waves).permutation(21), waves):
            mixture.add(some([*wave, 0]))  # one that comes again runs only once
            ops.linear(ops.upload(x), (other,))  # other ops may run meanwhile
        assert np.array_equal(ops.download(mixture.finish(ops.upload(x))), ops.download(whole))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_missing_expert_is_an_error_and_not_a_zero(backend):
    ops = BACKENDS[backend]()
    (some, routes), x = layer(ops, 50), ops.upload(normal(50, 32))
    with pytest.raises(ValueError, match="not held"):
        ops.run_experts(x, some(range(20)), routes, x)
    mixture = ops.mixture(x, routes)
    with pytest.raises(ValueError, match="not held"):
        mixture.finish(x)
    mixture.add(some(range(20)))
    with pytest.raises(ValueError, match="not held"):
        mixture.finish(x)
