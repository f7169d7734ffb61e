"""Totals over sets of layers. Each figure is an array, with an entry for each set."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[np.float64]


class Sums(NamedTuple):
    layers: Numbers
    dense: Numbers
    experts: Numbers
    ops: Numbers  # for a token, with attention at DEPTH
    cache_read: Numbers  # by a token at DEPTH
    cache: Numbers  # held at the planned context
    experts_for_batch: Numbers  # bytes read
    experts_for_chunk: Numbers
    expert_ops: Numbers  # the part of `ops` that is the routed experts'
    pool_step: Numbers  # the least by which a GPU's cache grows

    def without(self, other: "Sums") -> "Sums":
        return Sums(*(a - b for a, b in zip(self, other, strict=True)))
