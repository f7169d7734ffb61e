"""Choosing a ring's members, their order and their layers. docs/planning.md has the method."""

from .failures import DoesNotFit, Unreachable
from .planner import Planner
from .profiler import Profiler

__all__ = ["DoesNotFit", "Planner", "Profiler", "Unreachable"]
