"""What a test does when a tool that stands in for a GPU is missing."""

import os

import pytest


def require(available, what):
    """Skips the test, or fails it under PIPELINE_REQUIRE_EMULATORS."""
    if not available:
        (pytest.fail if os.environ.get("PIPELINE_REQUIRE_EMULATORS") else pytest.skip)(what)
