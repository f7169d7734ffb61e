"""Damaged input for every parser. scripts/sanitize runs it under the sanitizers."""
