"""Choosing a ring's members, their order and their layers. See docs/speed.md#the-split."""

from .failures import DoesNotFit, Unreachable
from .planner import Planner
from .profiler import Profiler

__all__ = ["DoesNotFit", "Planner", "Profiler", "Unreachable"]
