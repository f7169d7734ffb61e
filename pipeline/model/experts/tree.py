"""A token's experts are summed in the binary tree over their ids, so a subtree can run elsewhere.

A subtree is a range of ids that starts at a multiple of a power of two and is that long, or is cut
short by the last expert.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.kernels.interface import Array, Floats, Ops
from pipeline.kernels.interface.experts import MAX_EXPERTS, Routes

from .store import ExpertStore


def subtrees(ids: range, count: int) -> list[range]:
    """The fewest that make up `ids`, in a layer of `count` experts."""
    found, start = [], ids.start
    while start < ids.stop:
        size = start & -start or MAX_EXPERTS
        while min(start + size, count) > ids.stop:
            size //= 2
        found.append(range(start, min(start + size, count)))
        start += size
    return found


def partial_sum(ops: Ops, store: ExpertStore, h: Array, routes: Routes, subtree: range) -> Floats:
    """A token with no expert there gets -0.0, the one value that changes no bit of any sum."""
    nothing = ops.upload(np.full(h.shape, -0.0, np.float32))
    return ops.download(store.run(h, routes, nothing, subtree))


def join(parts: Sequence[tuple[range, Floats]], add_to: Floats) -> Floats:
    """`add_to` plus the partial sums of disjoint subtrees, to the bit as if run together.

    May reuse any of the arrays.
    """

    def total(some: Sequence[tuple[int, Floats]]) -> Floats:
        if len(some) == 1:
            return some[0][1]
        bit = (some[0][0] ^ some[-1][0]).bit_length() - 1
        lower = sum(not start >> bit & 1 for start, _ in some)
        return _added(total(some[:lower]), total(some[lower:]))

    ordered = sorted(((ids.start, values) for ids, values in parts), key=lambda part: part[0])
    return _added(add_to, total(ordered)) if parts else add_to


def _added(to: Floats, values: Floats) -> Floats:
    return np.add(to, values, out=to if to.flags.writeable else None)
