"""The best cuts of the layers for machines in a given order.

A ring's cost rises with two figures: a sum over its ranks, and the pace of the slowest. For a bound
on the pace, dynamic programming over the cuts finds the least sum. A search over the bound then
finds the best pair.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .costs import Numbers, Sums
from .layout import PER_MISSING_BYTE, PER_UNSTORED_BYTE, LinkCosts, Predictor
from .load import ANSWER, Load, Pace
from .machines import Machine

TOLERANCE = 0.002  # the search ends once no cut can be better by this share


class _Solution(NamedTuple):
    counts: list[int]
    total: float
    pace: float


class _Rank(NamedTuple):
    """One rank's costs as `[end, start]`, for the layers from `start` up to `end`."""

    total: Numbers
    pace: Numbers


class Partitioner:
    """Divides the layers among machines in a given order."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        layers = predictor.model.layers
        edges = np.arange(len(layers) + 1)
        self._count = edges[:, None] - edges
        self._ranges: dict[int, tuple[Sums, np.ndarray]] = {}
        self._loads: dict[tuple[str, Pace], tuple[Load, np.ndarray]] = {}
        self.work = 0  # so far, in cells of the tables; it bounds a search without a clock

    def cuts(
        self, ring: Sequence[Machine], laps: int = 1, most: int | None = None
    ) -> list[list[int]]:
        """Each machine's layers, of which it gets `laps` to `most`: one or two likely answers."""
        pace = self._predictor.pace(len(ring), laps)
        return self._solve(ring, pace, self._predictor.link_costs(ring, pace), most, None)

    def members(self, machines: Sequence[Machine], ranks: int) -> list[list[Machine]]:
        """The machines worth a hop in a ring of about `ranks`, if all links were the head's."""
        predictor, head = self._predictor, machines[0]
        pace = predictor.pace(ranks, 1)
        round_trips = (predictor.link_costs([head, one], pace).step for one in machines[1:])
        hop_costs = [0, *(ANSWER * seconds / 2 for seconds in round_trips)]
        return [
            [machine for machine, count in zip(machines, counts, strict=True) if count]
            for counts in self._solve(machines, pace, LinkCosts(0, 0, 0, 0), None, hop_costs)
        ]

    def _solve(
        self,
        ring: Sequence[Machine],
        pace: Pace,
        link_costs: LinkCosts,
        most: int | None,
        hop_costs: Sequence[float] | None,
    ) -> list[list[int]]:
        """With `hop_costs`, a worker may get no layers, and otherwise adds its hop's cost."""
        loads = [self._load(machine, rank == 0, pace) for rank, machine in enumerate(ring)]
        barred = (self._count < pace.laps) | (self._count > (most or len(self._count)))
        throughput = self._predictor.goal.throughput
        totals = []
        for rank, (machine, (load, index)) in enumerate(zip(ring, loads, strict=True)):
            own = ANSWER * load.step + (0 if throughput else load.prefill / pace.chunks)
            own += PER_UNSTORED_BYTE * load.memory.unstored
            total = (own + PER_MISSING_BYTE * np.maximum(-load.memory.spare, 0))[index]
            if (moving := self._predictor.moving(machine)) is not None:
                moved = np.concatenate([[0], np.cumsum(moving)])
                total += moved[:, None] - moved
            total[barred] = np.inf
            if hop_costs and rank:
                total += hop_costs[rank]
                np.fill_diagonal(total, 0)
            totals.append(total)

        def best(
            pace_of: Callable[[Load], Numbers], cost: Callable[[float, float], float]
        ) -> list[int]:
            paces = [np.where(self._count > 0, pace_of(load)[index], 0) for load, index in loads]
            return self._search(list(map(_Rank, totals, paces)), cost)

        def round_trip(total: float, busiest: float) -> float:
            bottleneck = pace.batches * max(busiest, link_costs.busiest)
            return max(total + ANSWER * link_costs.step, ANSWER * bottleneck)

        def request(total: float, slowest: float) -> float:
            rest = ANSWER * link_costs.step + link_costs.fill
            return total + rest + (1 - 1 / pace.chunks) * max(slowest, link_costs.prefill)

        if throughput:
            return [best(lambda load: np.maximum(load.step, load.disk), round_trip)]
        found = [best(lambda load: load.prefill, request)]
        starts = np.cumsum([0, *found[0]])
        if any(load.disk[index[starts[i + 1], starts[i]]] for i, (load, index) in enumerate(loads)):
            found.append(best(lambda load: load.disk, round_trip))
        return found

    def _load(self, machine: Machine, is_head: bool, pace: Pace) -> tuple[Load, np.ndarray]:
        """The load of each distinct range of layers, and which one each `[end, start]` is."""
        if (machine.name, pace) not in self._loads:
            table = self._predictor.table(machine, pace)
            if id(table) not in self._ranges:
                self._ranges[id(table)] = _distinct_ranges(table)
            sums, index = self._ranges[id(table)]
            load = self._predictor.cost_model.load(machine, sums, is_head, pace)
            self._loads[machine.name, pace] = load, index
            self.work += 40 * len(sums.layers) + 50_000
        return self._loads[machine.name, pace]

    def _search(self, ranks: list[_Rank], cost: Callable[[float, float], float]) -> list[int]:
        free = self._least_total(ranks, np.inf)
        floor = self._least_pace(ranks)
        # Of answers that cost the same, the evenest is kept.
        best = self._least_total(ranks, floor)
        # An entry stands for the paces between `low` and `high`, where no sum is under `total`.
        spans = [(cost(free.total, floor), floor, free.pace, free.total)]
        latest = free
        while True:
            least = cost(best.total, best.pace) * (1 - TOLERANCE)
            if cost(latest.total, latest.pace) < least:
                best = latest
                continue
            if not spans or spans[0][0] >= least:
                return best.counts
            _, low, high, total = heapq.heappop(spans)
            middle = (low + high) / 2
            latest = self._least_total(ranks, middle)
            for start, end, sum_ in (low, latest.pace, latest.total), (middle, high, total):
                if end > start * (1 + TOLERANCE):
                    heapq.heappush(spans, (cost(sum_, start), start, end, sum_))

    def _least_total(self, ranks: list[_Rank], bound: float) -> _Solution:
        """The cuts of least sum whose pace is within the bound. There must be some."""
        so_far = np.full(len(self._count), np.inf)  # by the number of layers assigned
        so_far[0] = 0
        ends, starts = np.arange(len(so_far)), []
        for rank in ranks:
            options = np.where(rank.pace <= bound, rank.total, np.inf)
            options += so_far
            starts.append(options.argmin(axis=1))
            so_far = options[ends, starts[-1]]
        self.work += len(ranks) * (self._count.size + 5_000)
        counts, end, pace = [], len(so_far) - 1, 0.0
        for rank, start in zip(ranks[::-1], starts[::-1], strict=True):
            counts.append(int(end - start[end]))
            end, pace = start[end], max(pace, rank.pace[end, start[end]])
        return _Solution(counts[::-1], so_far[-1], pace)

    def _least_pace(self, ranks: list[_Rank]) -> float:
        so_far = np.full(len(self._count), np.inf)
        so_far[0] = 0
        for rank in ranks:
            paces = np.where(rank.total < np.inf, rank.pace, np.inf)
            so_far = np.maximum(paces, so_far, out=paces).min(axis=1)
        return float(so_far[-1])


def _distinct_ranges(table: Numbers) -> tuple[Sums, np.ndarray]:
    """The distinct sums of layer ranges, and each `[end, start]`'s index. Most are alike."""
    _, kinds = np.unique(table, axis=0, return_inverse=True)
    marks = np.random.default_rng(0).integers(1 << 44, size=len(table))[kinds.ravel()]
    edges = np.concatenate([[0], np.cumsum(marks)])
    keys = edges[:, None] - edges
    keys[keys <= 0] = marks[0]  # no range at all; any real one stands in
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    ends, starts = np.divmod(first, len(edges))
    ends, starts = np.where(ends > starts, ends, 1), np.where(ends > starts, starts, 0)
    totals = np.concatenate([np.zeros((1, table.shape[1])), np.cumsum(table, axis=0)])
    return Sums(*(totals[ends] - totals[starts]).T.copy()), index.reshape(keys.shape)
