"""--join and --discover: workers announce themselves by zeroconf, and a head gathers them."""

from .announcer import Announcer
from .finder import Finder

__all__ = ["Announcer", "Finder"]
