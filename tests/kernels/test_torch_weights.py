"""The torch ops' weights and products, against gguf-py and float64 numpy."""

import dataclasses

import numpy as np
import pytest
import torch

from pipeline.errors import InputError
from pipeline.kernels.block_types import BLOCKS, SAMPLE_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import Mlp, Norm, StoredMatrix
from pipeline.kernels.torch_ops import TorchOps, matrices
from tests.kernels.random_weights import random_matrix
from tests.kernels.reference_weights import values_of
from tests.kernels.torch_probes import LargestTensor, held_bytes, normal, rms_norm


@pytest.fixture
def ops():
    return TorchOps()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("pipeline.kernels.interface._PIECE_VALUES", 7 * 512)
    monkeypatch.setattr(matrices, "CPU_SLAB_WEIGHTS", 5 * 512)


@pytest.mark.parametrize("type", WEIGHT_TYPES)
def test_rows_equal_the_reference_bit_for_bit(ops, type):
    stored, values = random_matrix(type, 300, 768)
    rows = [*range(299, -1, -1), 7, 7]
    taken = ops.take_rows(ops.matrix(stored), rows)
    np.testing.assert_array_equal(taken.view(np.uint32), values[rows].view(np.uint32))


@pytest.mark.parametrize("type", SAMPLE_TYPES)
def test_any_bytes_equal_the_reference(ops, type):
    """Scales that are subnormal, huge, infinite or NaN too."""
    shape = 512, BLOCKS[type].row_bytes(512)
    data = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    matrix = ops.matrix(StoredMatrix("w", type, 512, 512, lambda a, b: data[a:b]))
    with np.errstate(all="ignore"):
        wanted = values_of(type, data, 512)
    np.testing.assert_array_equal(ops.take_rows(matrix, range(512)), wanted)


@pytest.mark.parametrize("type", SAMPLE_TYPES)
def test_products_are_float32_accurate_across_slabs(ops, small_pieces, type):
    stored, values = random_matrix(type, 23, 512)
    matrix = ops.matrix(stored)
    for tokens in (0, 1, 9):
        x = normal(tokens, 512)
        y = ops.download(ops.linear(ops.upload(x), (matrix,)))
        np.testing.assert_allclose(y, x.astype(np.float64) @ values.T, atol=1e-5, rtol=0)
    assert ops.take_rows(matrix, []).shape == (0, 512)


@pytest.mark.parametrize("type", SAMPLE_TYPES)
def test_weights_load_in_pieces_and_stay_at_their_stored_size(ops, small_pieces, type):
    stored, _ = random_matrix(type, 100, 512)
    reads = []

    def read(start, stop):
        reads.append((start, stop))
        return stored.read(start, stop)

    matrix = ops.matrix(dataclasses.replace(stored, read=read))
    assert reads == [(start, min(start + 7, 100)) for start in range(0, 100, 7)]
    x = ops.upload(normal(1, 512))
    ops.take_rows(matrix, [3])  # sends the type's tables
    with LargestTensor() as largest:
        ops.linear(x, (matrix,))
    assert largest.elements <= 5 * 512
    assert held_bytes(matrix) == stored.read(0, 100).nbytes


def test_linear_norms_stacks_and_adds(ops):
    stored, values = zip(*(random_matrix(t, 9, 64) for t in ("Q8_0", "F16", "Q4_1")), strict=True)
    x, weight, bias, base = normal(5, 64) / 100, normal(64), normal(27), normal(5, 27)
    y = ops.linear(
        ops.upload(x),
        tuple(map(ops.matrix, stored)),
        Norm(ops.upload(weight), 1e-4),
        ops.upload(bias),
        ops.upload(base),
    )
    wanted = base + rms_norm(x, weight, 1e-4) @ np.vstack(values).T + bias
    np.testing.assert_allclose(ops.download(y), wanted, atol=1e-5)


def test_gated_mlp(ops):
    shapes = [("Q4_0", 96, 64), ("BF16", 96, 64), ("Q5_0", 64, 96)]
    stored, (gate, up, down) = zip(*(random_matrix(*shape) for shape in shapes), strict=True)
    x, weight = normal(5, 64), normal(64)
    mlp, norm = Mlp(*map(ops.matrix, stored)), Norm(ops.upload(weight), 1e-5)
    y = ops.gated_mlp(ops.upload(x), mlp, norm, ops.upload(x))
    h = rms_norm(x, weight, 1e-5)
    wanted = x + (h @ gate.T / (1 + np.exp(-h @ gate.T)) * (h @ up.T)) @ down.T
    np.testing.assert_allclose(ops.download(y), wanted, atol=1e-5)


def test_upload_and_select_copy(ops):
    x = normal(4, 3)
    wanted = x[[2, 0, 2]]
    uploaded = ops.upload(x)
    x[:] = 0
    selected = ops.select(uploaded, [2, 0, 2])
    ops.download(uploaded)[:] = 1
    np.testing.assert_array_equal(ops.download(selected), wanted)
    assert ops.upload(np.ones(2)).dtype == torch.float32


def test_bad_weights_and_rows_are_refused_by_name(ops):
    stored, _ = random_matrix("Q4_K", 4, 256)
    with pytest.raises(InputError, match=r"random\.Q4_K has the unsupported type Q8_K"):
        ops.matrix(dataclasses.replace(stored, type="Q8_K"))
    with pytest.raises(InputError, match="96 columns, but Q4_K needs a multiple of 256"):
        ops.matrix(dataclasses.replace(stored, columns=96))
    for row in (-1, 4):
        with pytest.raises(InputError, match=f"row {row} is out of range"):
            ops.take_rows(ops.matrix(stored), [0, row])
