"""Attention within images gives the CPU's bits on PoCL."""

import numpy as np
import pytest

from pipeline.kernels.gpu.ops import GpuOps
from pipeline.kernels.native import NativeOps
from tests.kernels.test_ahead import attended

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("window", [0, 40])
def test_the_results_equal_the_cpus(pocl, window):
    found = attended(GpuOps(pocl, checked=False), [59, 500, 531], window)
    assert np.array_equal(found, attended(NativeOps(1), [], window))
