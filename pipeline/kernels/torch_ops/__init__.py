"""The op set in plain torch: the reference for the native ops, and the path to GPUs."""

from pipeline.kernels.torch_ops.attention import TorchAttention
from pipeline.kernels.torch_ops.experts import TorchExperts
from pipeline.kernels.torch_ops.recurrent import TorchRecurrent

__all__ = ["TorchOps"]


class TorchOps(TorchAttention, TorchExperts, TorchRecurrent):
    pass
