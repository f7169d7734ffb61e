"""Every family on the torch ops, on a GPU, against transformers.

A real GPU is used if torch sees one. The mock GPU always runs: it fails any op that leaves the
device or that MPS lacks, but its arithmetic is the CPU's.
"""

import numpy as np
import pytest
import torch

from pipeline.kernels.torch_ops import base
from tests import tiny_models
from tests.in_process import TOKENS, Model, expected, expected_with_quant, saved
from tests.kernels import torch_mock_gpu

REAL = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None

real_gpu = pytest.mark.skipif(REAL is None, reason="torch sees no GPU")
variants = pytest.mark.parametrize("variant", tiny_models.VARIANTS)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=5e-4, equal_nan=False)


def check_chunks_and_rewinds(model, wanted, steps):
    """Each step runs the text up to a position, and then tokens that the next step takes back."""
    start = 0
    for stop, wrong in steps:
        got = model.run((0, start, TOKENS[start:stop] + TOKENS[::-1][:wrong]))
        assert_close(got[: stop - start], wanted[start:stop])
        start = stop


@real_gpu
@variants
@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0"])
def test_a_real_gpu_matches_transformers_through_cuts_chunks_and_rewinds(variant, quant):
    path = saved(variant, "gguf") if quant else saved(variant)
    wanted = expected_with_quant(variant, quant) if quant else expected(variant)
    model = Model(path, [1], quant, backend="torch", device=REAL)
    check_chunks_and_rewinds(model, wanted, [(1, 3), (60, 80), (64, 1), (65, 2), (len(TOKENS), 0)])


@real_gpu
@variants
def test_a_model_runs_partly_on_a_real_gpu(variant):
    model = Model(saved(variant, "gguf"), backend="torch", device=REAL, gpu_layers=1)
    assert_close(model.logits(chunk=63), expected(variant, "gguf"))


@pytest.mark.slow
@variants
def test_a_quantised_model_stays_on_the_mock_gpu(variant, monkeypatch):
    path, wanted = saved(variant, "gguf"), expected_with_quant(variant, "q4_0")
    monkeypatch.setattr(base, "find_device", lambda name: torch_mock_gpu.DEVICE)
    with torch_mock_gpu.MockGpu() as gpu:
        model = Model(path, [1], "q4_0", backend="torch")
        check_chunks_and_rewinds(model, wanted, [(4, 2), (5, 0)])
    assert gpu.downloads
