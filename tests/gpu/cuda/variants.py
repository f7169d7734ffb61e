"""Which kernels the cases of the start-up check launch, found without running any."""

import numpy as np

from pipeline.kernels.gpu.cases import cases_for
from pipeline.kernels.gpu.device import DeviceInfo
from pipeline.kernels.gpu.ops import GpuOps


class IdleDevice:
    """It does nothing, and all its memory reads as zeros."""

    info = DeviceInfo("idle:0", "", "", "", 0)

    def read(self, buffer, offset, size, *more):
        return np.zeros(size * (1 + len(more)), np.uint8)

    def __getattr__(self, name):
        return lambda *arguments: None


def variants_for(*needs):
    ops = GpuOps(IdleDevice(), checked=False)
    for need in needs:
        for case in cases_for(need):
            case.run(ops)
    return list(ops.launched)
