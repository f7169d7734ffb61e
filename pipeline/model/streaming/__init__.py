"""Layers that do not fit in memory, read from disk for each batch. See docs/memory.md."""
