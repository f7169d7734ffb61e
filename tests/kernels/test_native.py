"""Each native op against its torch twin, and against itself however the work is cut."""

import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.kernels.block_types import FLOAT_TYPES, SAMPLE_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import Mlp, Norm, StoredMatrix
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.kernels.torch_ops import TorchOps
from tests.kernels.random_weights import random_matrix
from tests.kernels.reference_weights import values_of

pytestmark = pytest.mark.parametrize("isa", usable_isas())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def columns_for(kind):
    return 599 if kind in FLOAT_TYPES else 768  # more than a slab; floats need no whole blocks


def tolerance(kind):
    return 1e-5 if kind in FLOAT_TYPES else 0.02  # the rest multiply int8 activations


def linear_of(ops, kind):
    columns = columns_for(kind)
    stack = [random_matrix(kind, 37, columns)[0], random_matrix("F16", 16, columns, 1)[0]]
    matrices = tuple(ops.matrix(stored) for stored in stack)
    norm, bias = Norm(ops.upload(normal(columns, seed=2)), 1e-5), ops.upload(normal(53, seed=3))
    return lambda x: ops.download(
        ops.linear(ops.upload(x), matrices, norm, bias, ops.upload(x[:, :53]))
    )


def mlp_of(ops, kind):
    hidden, inner = (41, 70) if kind in FLOAT_TYPES else (256, 512)
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    weights = [ops.matrix(random_matrix(kind, *s, seed)[0]) for seed, s in enumerate(shapes)]
    norm = Norm(ops.upload(normal(hidden, seed=2)), 1e-5)

    def run(x):
        rows = ops.upload(x[:, :hidden])
        return ops.download(ops.gated_mlp(rows, Mlp(*weights), norm, rows))

    return run


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_rows_equal_the_reference(isa, kind):
    stored, values = random_matrix(kind, 37, columns_for(kind))
    ops = NativeOps(1, isa)
    rows = ops.take_rows(ops.matrix(stored), range(37))
    np.testing.assert_allclose(rows, values, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_product_is_tight_when_activations_lose_nothing(isa, kind):
    stored, values = random_matrix(kind, 37, columns_for(kind))
    x = np.random.default_rng(0).integers(-63, 64, (11, stored.columns)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 127, -127  # which makes each block's scale 1
    ops = NativeOps(1, isa)
    expected = x.astype(np.float64) @ values.T
    assert distance(ops.linear(x, (ops.matrix(stored),)), expected) < 2e-6


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0", "Q6_K", "IQ4_NL", "MXFP4"])
def test_largest_codes_do_not_overflow(isa, kind):
    from gguf import GGMLQuantizationType, quants

    stored, _ = random_matrix(kind, 16, 256)
    data = stored.read(0, 16).copy()
    blocks = data.reshape(16, 1 if kind == "Q6_K" else 8, -1)
    codes = {"Q6_K": slice(0, 192), "MXFP4": slice(1, None)}.get(kind, slice(2, None))
    blocks[..., codes] = {"Q8_0": 127, "MXFP4": 0x77}.get(kind, 255)
    ops = NativeOps(1, isa)
    matrix = ops.matrix(StoredMatrix("w", kind, 16, 256, lambda a, b: data[a:b]))
    x = np.ones((9, 256), np.float32)  # each is coded as 63.5, rounded up: the largest pairs
    expected = x * (64 / 63.5) @ quants.dequantize(data, GGMLQuantizationType[kind]).T
    assert distance(ops.linear(x, (matrix,)), expected) < 1e-5


@pytest.mark.parametrize(("kind", "bytes"), [("INT4_G32_F16", 128), ("INT8_G32_F16_Z", 256)])
def test_largest_affine_codes_do_not_overflow(isa, kind, bytes):
    data = random_matrix(kind, 16, 256)[0].read(0, 16).copy()
    data[:, :bytes] = 255
    ops, x = NativeOps(1, isa), np.ones((9, 256), np.float32)
    matrix = ops.matrix(StoredMatrix("w", kind, 16, 256, lambda a, b: data[a:b]))
    assert distance(ops.linear(x, (matrix,)), x * (64 / 63.5) @ values_of(kind, data, 256).T) < 1e-5


@pytest.mark.parametrize("op_of", [linear_of, mlp_of])
@pytest.mark.parametrize("kind", SAMPLE_TYPES)
def test_products_match_torch_and_ignore_the_cut(isa, kind, op_of):
    x = normal(141, columns_for(kind))
    whole = op_of(NativeOps(1, isa), kind)(x)
    assert distance(whole, op_of(TorchOps(), kind)(x)) < tolerance(kind)
    threaded = op_of(NativeOps(3, isa), kind)
    pieces = np.split(x, np.cumsum([1, 2, 3, 4, 5, 7, 8, 9, 13, 14, 17]))
    assert np.array_equal(np.concatenate([threaded(piece) for piece in pieces]), whole)


@pytest.mark.parametrize("tokens", [1, 4, 13])
def test_a_stack_of_unlike_types_equals_each_alone(isa, tokens):
    ops, x = NativeOps(2, isa), normal(tokens, 256)
    kinds = ["Q4_K", "Q6_K", "Q4_0", "Q8_0", "BF16", "Q2_K", "IQ2_XS", "Q5_K"]
    stack = tuple(ops.matrix(random_matrix(kind, 17, 256)[0]) for kind in kinds)
    assert np.array_equal(ops.linear(x, stack), np.hstack([ops.linear(x, (m,)) for m in stack]))


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row(isa, kind, bad):
    x = normal(3, 256)
    x[1, 40] = bad
    ops = NativeOps(1, isa)
    out = ops.linear(x, (ops.matrix(random_matrix(kind, 16, 256)[0]),))
    assert np.isfinite(out).any(axis=1).tolist() == [True, False, True]


def test_arguments_that_do_not_fit_are_refused(isa):
    ops = NativeOps(1, isa)
    matrix = ops.matrix(random_matrix("Q8_0", 16, 64)[0])
    with pytest.raises(ValueError, match="wrong size"):
        ops.linear(normal(2, 32), (matrix,))
    with pytest.raises(ValueError, match="no such row"):
        ops.take_rows(matrix, [16])


def test_the_environment_forces_an_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("PIPELINE_ISA", isa.upper())
    assert NativeOps(1).isa == isa
    monkeypatch.setenv("PIPELINE_ISA", "mmx")
    with pytest.raises(InputError, match=f"PIPELINE_ISA=mmx.*{isa}"):
        NativeOps(1)
