"""Weights for ranks that have no model: sent once, and kept on disk."""

from .receiver import WeightReceiver
from .sender import WeightsRefused, supply

__all__ = ["WeightReceiver", "WeightsRefused", "supply"]
