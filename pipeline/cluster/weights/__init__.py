"""Weights for ranks that have no model: sent once, and kept on disk. See docs/weights.md."""

from .depot import Depot
from .protocol import WeightsRefused, WeightsTag, piece_bytes
from .sender import supply

__all__ = ["Depot", "WeightsRefused", "WeightsTag", "piece_bytes", "supply"]
