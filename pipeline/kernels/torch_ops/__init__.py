"""The op set in plain torch: the reference for the native ops, and the path to GPUs."""

from pipeline.kernels.torch_ops.ops import TorchOps

__all__ = ["TorchOps"]
