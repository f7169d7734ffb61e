"""Weights for ranks that have no model: sent once, and kept on disk."""
