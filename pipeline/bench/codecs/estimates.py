"""Means and standard errors from running sums, for values that come in correlated groups."""

import math
from collections.abc import Sequence
from itertools import pairwise

BLOCKS_IN_A_WINDOW = 8


class GroupedMean:
    """The sum of all totals over the sum of all sizes. Only the groups count as independent."""

    def __init__(self) -> None:
        self.groups = 0
        self.total = self.size = 0.0
        self._total_total = self._total_size = self._size_size = 0.0  # sums of products

    def add(self, total: float, size: float) -> None:
        self.groups += 1
        self.total += total
        self.size += size
        self._total_total += total * total
        self._total_size += total * size
        self._size_size += size * size

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def standard_error(self) -> float | None:
        if self.groups < 2:
            return None
        mean = self.mean
        squares = self._total_total - 2 * mean * self._total_size + mean * mean * self._size_size
        return math.sqrt(max(squares, 0) * self.groups / (self.groups - 1)) / self.size


class TokenMean:
    """A mean over scored tokens, which are alike within a window.

    Windows are the right groups, but a few of them give an error that is often far too small, and
    one gives none. So the error is never less than that from blocks of neighbouring tokens.
    """

    def __init__(self) -> None:
        self._windows, self._blocks = GroupedMean(), GroupedMean()

    def add_window(self, values: Sequence[float]) -> None:
        self._windows.add(math.fsum(values), len(values))
        blocks = min(BLOCKS_IN_A_WINDOW, len(values))
        for start, end in pairwise(len(values) * i // blocks for i in range(blocks + 1)):
            self._blocks.add(math.fsum(values[start:end]), end - start)

    @property
    def count(self) -> int:
        return int(self._windows.size)

    @property
    def mean(self) -> float:
        return self._windows.mean

    @property
    def standard_error(self) -> float | None:
        errors = (self._windows.standard_error, self._blocks.standard_error)
        return max((error for error in errors if error is not None), default=None)
