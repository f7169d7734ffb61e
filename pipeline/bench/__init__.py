"""Measurements of a ring, alone and beside llama.cpp."""
