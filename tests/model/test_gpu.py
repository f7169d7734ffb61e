"""Every family on the torch ops, on a real GPU. Without one, these skip."""

import numpy as np
import pytest
import torch

from tests import tiny_models
from tests.in_process import TOKENS, Model, expected, saved

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="torch sees no GPU")


def test_each_family_matches_transformers_through_cuts_chunks_and_rewinds():
    for variant in tiny_models.VARIANTS:
        model, start = Model(saved(variant), [1], backend="torch", device=DEVICE), 0
        for stop, wrong in (1, 3), (60, 80), (64, 1), (65, 2), (len(TOKENS), 0):
            got = model.run((0, start, TOKENS[start:stop] + TOKENS[::-1][:wrong]))[: stop - start]
            np.testing.assert_allclose(got, expected(variant)[start:stop], 0, 5e-4, False, variant)
            start = stop


def test_each_family_runs_partly_on_the_gpu():
    for variant in tiny_models.VARIANTS:
        model = Model(saved(variant, "gguf"), backend="torch", device=DEVICE, gpu_layers=1)
        got = model.logits(chunk=63)
        np.testing.assert_allclose(got, expected(variant, "gguf"), 0, 5e-4, False, variant)
