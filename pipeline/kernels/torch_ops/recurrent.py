"""The recurrent scans in torch."""

from pipeline.kernels.torch_ops.base import TorchBase


class TorchRecurrent(TorchBase):
    pass
