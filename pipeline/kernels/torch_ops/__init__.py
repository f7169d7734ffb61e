"""The op set in plain torch: the reference that our own kernels are tested against."""

from pipeline.kernels.torch_ops.attention import TorchAttention
from pipeline.kernels.torch_ops.experts import TorchExperts
from pipeline.kernels.torch_ops.recurrent import TorchRecurrent

__all__ = ["TorchOps"]


class TorchOps(TorchAttention, TorchExperts, TorchRecurrent):
    pass
