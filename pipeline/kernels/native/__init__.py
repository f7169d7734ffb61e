"""The native ops: numpy arrays in, the C of csrc/ underneath. They never import torch."""

from .attention import NativeAttention
from .base import memory_bandwidth, usable_isas
from .experts import NativeExperts
from .recurrent import NativeRecurrent

__all__ = ["NativeOps", "memory_bandwidth", "usable_isas"]


class NativeOps(NativeAttention, NativeExperts, NativeRecurrent):
    """The CPU backend."""
