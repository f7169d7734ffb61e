"""Damaged input for every parser. docs/limits.md says what is covered."""
