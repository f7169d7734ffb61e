"""Weights for ranks that have no model: sent once, and kept on disk. See docs/weights.md."""

from .protocol import WeightsRefused, WeightsTag, piece_bytes
from .receiver import WeightReceiver
from .sender import supply

__all__ = ["WeightReceiver", "WeightsRefused", "WeightsTag", "piece_bytes", "supply"]
