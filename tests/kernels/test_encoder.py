"""The encoders' ops: native against torch, and a sequence alone against it among others."""

import math

import numpy as np
import pytest

from pipeline.kernels.encoder import encoder_attention
from pipeline.kernels.interface import PLAIN_ACTIVATIONS, Norm, PlainMlp, StoredMatrix
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.kernels.random_weights import random_matrix
from pipeline.kernels.torch_ops import TorchOps

LENGTHS = [5, 1, 64, 530, 67]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attended(ops, dim, has_options, rows=slice(None), lengths=LENGTHS):
    norms = [Norm(ops.upload(normal(dim, seed=i)), 1e-6) for i in range(3)] if has_options else []
    spec = encoder_attention(4, dim, 2 if has_options else 4, None, *norms)
    qkv = normal(sum(LENGTHS), (4 + spec.cached_heads) * dim)[rows]
    rotation = ops.upload(normal(sum(LENGTHS), dim - 4)[rows] / 2) if has_options else None
    return ops.download(ops.attend_both_ways(ops.upload(qkv), spec, rotation, lengths))


@pytest.mark.parametrize(("dim", "has_options"), [(32, False), (64, True), (72, False), (80, True)])
def test_attention_is_torchs_and_depends_on_no_neighbour(dim, has_options):
    together = attended(NativeOps(3), dim, has_options)
    np.testing.assert_allclose(together, attended(TorchOps(), dim, has_options), atol=3e-5)
    for end, length in zip(np.cumsum(LENGTHS), LENGTHS, strict=True):
        rows = slice(end - length, end)
        alone = attended(NativeOps(1), dim, has_options, rows, [length])
        np.testing.assert_array_equal(alone, together[rows])


def test_a_nan_stays_in_its_own_sequence():
    qkv, spec = normal(70, 96), encoder_attention(1, 32)
    qkv[30] = np.nan
    out = NativeOps(1).attend_both_ways(qkv, spec, None, [60, 10])
    assert np.isnan(out[:60]).all()
    assert np.isfinite(out[60:]).all()


@pytest.mark.parametrize("lengths", [[], [3], [4, 0], [5, -1]])
def test_segments_must_cover_the_batch(lengths):
    with pytest.raises(ValueError, match="do not cover"):
        NativeOps(1).attend_both_ways(normal(4, 96), encoder_attention(1, 32), None, lengths)


def transformed(ops, kind):
    up, down = ops.matrix(random_matrix("F32", 75, 40)), ops.matrix(random_matrix("F16", 40, 75))
    biases = ops.upload(4 * normal(75)), ops.upload(normal(40))
    x = ops.normed_parts(ops.upload(normal(131, 40) + 9), 40, Norm(biases[1], 1e-12), biases[1])
    out = ops.plain_mlp(x, PlainMlp(up, biases[0], down, biases[1], kind), x)
    return ops.download(ops.clamped(out, -3, 4))


@pytest.mark.parametrize("kind", PLAIN_ACTIVATIONS)
def test_a_layer_norm_and_a_plain_mlp_are_torchs(kind):
    got, expected = transformed(NativeOps(2), kind), transformed(TorchOps(), kind)
    np.testing.assert_allclose(got, expected, atol=3e-5)


def test_gelu_is_within_a_rounding_of_its_definition():
    ops, eye = NativeOps(1), np.eye(32, dtype=np.float32).view(np.uint8)
    same = ops.matrix(StoredMatrix("eye", "F32", 32, 32, lambda start, stop: eye[start:stop]))
    x = np.linspace(-12, 12, 32 * 200, dtype=np.float32).reshape(-1, 32)
    exact = np.vectorize(lambda v: v * math.erfc(-v / math.sqrt(2)) / 2)(x.astype(float))
    got = ops.plain_mlp(x, PlainMlp(same, None, same, None, "gelu"))
    np.testing.assert_allclose(got, exact, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("isa", [isa for isa in usable_isas()[1:] if isa != "portable"])
def test_instruction_sets_agree(isa):
    for run in (lambda ops: attended(ops, 72, True)), (lambda ops: transformed(ops, "gelu")):
        np.testing.assert_array_equal(run(NativeOps(1, isa)), run(NativeOps(1)))
