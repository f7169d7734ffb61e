"""Where a layer's routed experts live and run: in memory, or on disk behind a cache."""

from .local import LocalStores
from .offloaded import OffloadedExperts
from .store import ExpertStore, ResidentExperts, StoreMaker
from .tree import join, partial_sum, subtrees

__all__ = [
    "ExpertStore",
    "LocalStores",
    "OffloadedExperts",
    "ResidentExperts",
    "StoreMaker",
    "join",
    "partial_sum",
    "subtrees",
]
