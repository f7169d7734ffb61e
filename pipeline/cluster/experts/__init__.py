"""Experts on a peer. docs/memory.md describes it for users."""
