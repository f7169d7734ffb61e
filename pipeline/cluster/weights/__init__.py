"""Weights for ranks that have no model: sent once, and kept on disk."""

from .limits import WeightsRefused, piece_bytes
from .receiver import WeightReceiver
from .sender import supply

__all__ = ["WeightReceiver", "WeightsRefused", "piece_bytes", "supply"]
