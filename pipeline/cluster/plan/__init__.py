"""Choosing a ring's members, their order and their layers. See docs/speed.md#the-split."""

from .choose import DoesNotFit
from .cluster_profile import Unreachable
from .local_profile import Profiler
from .planner import Planner

__all__ = ["DoesNotFit", "Planner", "Profiler", "Unreachable"]
