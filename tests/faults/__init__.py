"""Seeded faults on rings of real processes. `python -m tests.faults --help` runs them."""
