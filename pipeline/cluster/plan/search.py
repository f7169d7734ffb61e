"""The best layout at one context: which machines, in which order, laps and cuts.

A ring's cost rises with two figures: a sum over its ranks, and the pace of the slowest. For a bound
on the pace, dynamic programming over the cuts finds the least sum. A search over the bound then
finds the best pair.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from .costs import Numbers, Sums
from .layout import (
    ANSWER,
    PER_MISSING_BYTE,
    PER_UNSTORED_BYTE,
    Layout,
    LinkCosts,
    Load,
    Pace,
    Predictor,
)
from .machines import Machine

_TOLERANCE = 0.002  # the search ends once no cut can be better by this share
_ALL_RINGS = 4  # machines up to which every ring is tried
_WORK = 30_000_000  # in the Partitioner's table cells: about a tenth of a second
_LAP_GAIN = 0.02  # less is no reason for more laps
_POLISHED = 4  # ranks up to which single layers are moved between every pair
Ring = tuple[Machine, ...]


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
        if pace.laps == 1 and not self._predictor.goal.window:  # or the layout moves the cuts
            barred[list(self._predictor.model.illegal_cuts)] = True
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
            load = self._predictor.load(machine, sums, is_head, pace)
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
            least = cost(best.total, best.pace) * (1 - _TOLERANCE)
            if cost(latest.total, latest.pace) < least:
                best = latest
                continue
            if not spans or spans[0][0] >= least:
                return best.counts
            _, low, high, total = heapq.heappop(spans)
            middle = (low + high) / 2
            latest = self._least_total(ranks, middle)
            for start, end, sum_ in (low, latest.pace, latest.total), (middle, high, total):
                if end > start * (1 + _TOLERANCE):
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


class Search:
    """Tries rings and numbers of laps, within a fixed amount of work."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._goal = predictor, predictor.goal
        self._layers, self._stages = len(predictor.model.layers), predictor.model.most_stages
        self._partitioner = Partitioner(predictor)
        self._tried: dict[tuple[str, ...], Layout] = {}

    def in_order(self, ring: Ring) -> Layout:
        """The best layout in which every machine keeps its place."""
        return self._refined(self._plain(ring))

    def among(self, machines: Ring) -> Layout:
        """The best layout with the first machine as head. Others may be left out or reordered."""
        head, workers = machines[0], machines[1:]
        if len(machines) <= _ALL_RINGS:
            sizes = range(min(len(machines), self._stages))
            self._best((head, *others) for size in sizes for others in permutations(workers, size))
        else:
            self._climb(machines)
        best = _cheapest(self._tried.values())
        if not (best.streams_layers or self._goal.window):
            return self._polished(best)
        # Laps let the drives work at once, which may make a longer ring the better one.
        rivals = list(self._tried.values())
        if len(machines) > _ALL_RINGS:
            longest = max(rivals, key=lambda layout: (len(layout.parts), -layout.cost))
            rivals = [best] if longest is best else [best, longest]
        return _cheapest(map(self._refined, rivals))

    def _plain(self, ring: Ring) -> Layout:
        """This ring's layout in one lap, or in the fewest that the goal's window allows."""
        names = tuple(machine.name for machine in ring)
        if names not in self._tried:
            most = max(self._goal.counts or [-(-self._layers // len(ring))])
            self._tried[names] = self._in_laps(ring, self._laps_for(most, len(ring)))
        return self._tried[names]

    def _laps_for(self, layers: int, ranks: int) -> int:
        """The laps in which a rank with so many layers keeps to the goal's window."""
        window = self._goal.window
        return min(-(-layers // window), self._most_laps(ranks)) if window else 1

    def _most_laps(self, ranks: int) -> int:
        return 1 if ranks == 1 else min([self._stages // ranks, *(self._goal.counts or ())])

    def _most(self, ranks: int, laps: int) -> int:
        """The layers that a rank may have."""
        window = self._goal.window
        return max(window * laps, -(-self._layers // ranks)) if window else self._layers

    def _in_laps(self, ring: Ring, laps: int) -> Layout:
        fixed = self._goal.counts or ((self._layers,) if len(ring) == 1 else None)
        cuts = [fixed] if fixed else self._partitioner.cuts(ring, laps, self._most(len(ring), laps))
        self._partitioner.work += 40_000 * len(ring) * len(cuts)
        return _cheapest(self._predictor.layout(ring, counts, laps) for counts in cuts)

    def _refined(self, layout: Layout) -> Layout:
        ring, best = layout.machines, self._polished(layout)
        laps, most = layout.laps, self._most_laps(len(ring))
        if self._goal.window and not self._goal.counts:
            # More laps serve only to let a rank have the share that it would have had.
            share = max(self._partitioner.cuts(ring)[0])
            most = self._laps_for(share, len(ring))
        elif self._goal.window or not layout.streams_layers:
            return best
        budget = self._partitioner.work + _WORK
        while laps < most and self._partitioner.work < budget:
            laps = min(laps + max(laps // 2, 1), most)
            other = self._polished(self._in_laps(ring, laps))
            if other.cost < best.cost * (1 - _LAP_GAIN):
                best = other
        return best

    def _polished(self, best: Layout) -> Layout:
        """Moves single layers, since the Partitioner ignores laps, shared drives and cores."""
        ring, laps = best.machines, best.laps
        hosts = [machine.host for machine in ring if machine.host]
        exact = laps == 1 and not best.is_short_of_memory and len(set(hosts)) == len(hosts)
        if exact or self._goal.counts or len(ring) > _POLISHED:
            return best
        while True:
            before = best
            for giver, taker in permutations(range(len(ring)), 2):
                counts = best.counts
                counts[giver] -= 1
                counts[taker] += 1
                if min(counts) >= laps and counts[taker] <= self._most(len(ring), laps):
                    best = _cheapest([best, self._predictor.layout(ring, counts, laps)])
            if best is before:
                return best

    def _best(self, rings: Iterable[Ring]) -> Layout:
        return _cheapest(self._plain(ring) for ring in rings if len(ring) <= self._stages)

    def _climb(self, machines: Ring) -> None:
        """Start from the members that the Partitioner picks, and change one at a time."""
        head = machines[0]
        workers = sorted(machines[1:], key=lambda machine: -machine.best_rate)
        best, ranks, seen = self._plain((head,)), min(len(machines), self._stages), set[int]()
        while ranks not in seen and len(seen) < 3:
            seen.add(ranks)
            rings = list(map(self._by_links, self._partitioner.members([head, *workers], ranks)))
            best = _cheapest([best, self._best(rings)])
            ranks = max(len(rings[0]), 2)
        if best.streams_layers or best.missing or len(machines) <= 2 * _ALL_RINGS:
            best = _cheapest([best, self._plain(self._by_links([head, *workers][: self._stages]))])
        budget, before = self._partitioner.work + _WORK, None
        while best is not before:
            before = best
            for ring in self._neighbours(best, workers):
                if self._partitioner.work > budget:
                    return
                if (best := _cheapest([best, self._plain(ring)])) is not before:
                    break

    def _neighbours(self, layout: Layout, workers: Sequence[Machine]) -> Iterator[Ring]:
        ring, counts = layout.machines, layout.counts
        names = {machine.name for machine in ring}
        outside = [machine for machine in workers if machine.name not in names]
        yield (ring[0], *ring[:0:-1])
        weakest = sorted(range(1, len(ring)), key=counts.__getitem__)
        without = [ring[:rank] + ring[rank + 1 :] for rank in weakest]
        added = outside if len(ring) < self._stages else []
        for i in range(max(len(without), len(added))):
            yield from map(self._by_links, without[i : i + 1])
            yield from (self._by_links([*ring, machine]) for machine in added[i : i + 1])
        yield from (self._by_links([*rest, machine]) for rest in without for machine in outside)
        for a, b in permutations(range(1, len(ring)), 2):  # rank a moves to place b
            rest = ring[:a] + ring[a + 1 :]
            yield (*rest[:b], ring[a], *rest[b:])

    def _by_links(self, ring: Sequence[Machine]) -> Ring:
        """The ring in an order with quick links, by 2-opt: reversing stretches while that helps."""
        links, row = self._predictor.links, 4 * self._predictor.model.hidden
        speeds = [[links.between(a.name, b.name) for b in ring] for a in ring]
        one_way = [[link.delay_s + row / link.bytes_per_s for link in out] for out in speeds]
        far = (np.array(one_way) + np.transpose(one_way)).tolist()  # there and back
        self._partitioner.work += 1_500 * len(ring) ** 2
        order, changed = [*range(len(ring)), 0], True
        while changed:
            changed = False
            for i in range(1, len(ring) - 1):
                for j in range(i + 1, len(ring)):
                    a, b, c, d = order[i - 1], order[i], order[j], order[j + 1]
                    if far[a][c] + far[b][d] < (far[a][b] + far[c][d]) * 0.99:
                        order[i : j + 1], changed = order[j : i - 1 : -1], True
        return tuple(ring[i] for i in order[:-1])


def _cheapest(layouts: Iterable[Layout]) -> Layout:
    """The first layout, unless another is clearly better."""
    best, *others = layouts
    for other in others:
        if (other.missing, other.cost) < (best.missing, best.cost * (1 - _TOLERANCE)):
            best = other
    return best
