"""Encoders: models whose tokens all see each other, and which keep no cache."""
