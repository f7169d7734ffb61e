"""The op set in plain torch: the reference that our own kernels are tested against."""

from .attention import TorchAttention
from .encoder import TorchEncoder
from .experts import TorchExperts
from .recurrent import TorchRecurrent

__all__ = ["TorchOps"]


class TorchOps(TorchAttention, TorchEncoder, TorchExperts, TorchRecurrent):
    """The torch backend."""
