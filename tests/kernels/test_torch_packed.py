"""The packed 4-bit path, run through the CPU variants of torch's int4 ops."""

import numpy as np
import pytest
import torch

from pipeline.kernels.interface import WEIGHT_TYPES
from pipeline.kernels.torch_ops import TorchOps, packed
from pipeline.kernels.torch_ops.matrices import PlainMatrix
from pipeline.kernels.torch_ops.packed import CPU_KERNEL, PackedMatrix
from tests.kernels.random_weights import random_matrix
from tests.kernels.torch_probes import held_bytes, normal, relative_error

PACKED_TYPES = ("Q4_0", "Q4_1", "Q4_K")


@pytest.mark.parametrize(
    ("type", "rows", "columns"),
    [("Q4_0", 1, 32), ("Q4_0", 200, 960), ("Q4_1", 64, 96), ("Q4_K", 131, 512)],
)
def test_products_and_rows_match_gguf_to_bfloat16(monkeypatch, caplog, type, rows, columns):
    monkeypatch.setattr(packed, "PIECE_WEIGHTS", 1)  # a tile at a time
    ops = TorchOps(_int4=CPU_KERNEL)
    stored, values = random_matrix(type, rows, columns, seed=1)
    matrix = ops.matrix(stored)
    assert isinstance(matrix, PackedMatrix)
    assert not caplog.records

    x = 1e5 * normal(40, columns)  # past float16's range
    y = ops.download(ops.linear(ops.upload(x), (matrix,)))
    assert y.dtype == np.float32
    assert relative_error(y, x.astype(np.float64) @ values.T) < 0.006
    order = [*range(rows - 1, -1, -1), 0]
    bound = 2**-7 * np.abs(values).max()
    np.testing.assert_allclose(ops.take_rows(matrix, order), values[order], atol=bound, rtol=0)
    assert ops.take_rows(matrix, []).shape == (0, columns)
    assert ops.linear(ops.upload(x[:0]), (matrix,)).shape == (0, rows)


@pytest.mark.parametrize("type", PACKED_TYPES)
def test_a_packed_weight_takes_five_bits_a_value(type):
    ops = TorchOps(_int4=CPU_KERNEL)
    matrix = ops.matrix(random_matrix(type, 128, 256)[0])
    ops.take_rows(matrix, [5])
    assert held_bytes(matrix) == 128 * 256 * 5 / 8


def test_only_types_that_fit_are_packed_and_never_by_default_on_the_cpu():
    def packed_by(ops):
        loaded = {type: ops.matrix(random_matrix(type, 2, 256)[0]) for type in WEIGHT_TYPES}
        return tuple(type for type, matrix in loaded.items() if isinstance(matrix, PackedMatrix))

    assert packed_by(TorchOps(_int4=CPU_KERNEL)) == PACKED_TYPES
    assert packed_by(TorchOps()) == ()


def swap_neighbours(codes):
    return CPU_KERNEL.pack(codes.unflatten(1, (-1, 2)).flip(-1).flatten(1))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (CPU_KERNEL._replace(pack=swap_neighbours), "off by 1"),
        (CPU_KERNEL._replace(multiply=lambda *a: CPU_KERNEL.multiply(*a) * torch.nan), "nan"),
        (CPU_KERNEL._replace(pack=lambda codes: torch._no_such_op(codes)), "AttributeError"),
        (packed.GPU_KERNEL, "Error"),  # torch has no CPU version of it
    ],
)
def test_a_wrong_or_missing_op_warns_once_and_gives_exact_weights(caplog, kernel, reason):
    ops = TorchOps(_int4=kernel)
    stored, values = random_matrix("Q4_0", 8, 64)
    matrices = [ops.matrix(stored), ops.matrix(stored)]
    assert all(isinstance(matrix, PlainMatrix) for matrix in matrices)
    np.testing.assert_array_equal(ops.take_rows(matrices[1], range(8)), values)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "Q4_0 with 64 columns" in record.message
    assert reason in record.message


def test_each_width_is_checked_apart():
    def pack_multiples_of_64(codes):
        if codes.shape[1] % 64:
            raise RuntimeError("bad width")
        return CPU_KERNEL.pack(codes)

    ops = TorchOps(_int4=CPU_KERNEL._replace(pack=pack_multiples_of_64))
    kinds = [type(ops.matrix(random_matrix("Q4_0", 8, width)[0])) for width in (64, 96, 128)]
    assert kinds == [PackedMatrix, PlainMatrix, PackedMatrix]
