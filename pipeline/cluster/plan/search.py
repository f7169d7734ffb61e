"""The best layout at one context: which machines, in which order, and in how many laps."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

import numpy as np

from .cuts import TOLERANCE, Partitioner
from .layout import Layout, Predictor
from .machines import Machine

_ALL_RINGS = 4  # machines up to which every ring is tried
_WORK = 30_000_000  # in the Partitioner's table cells: about a tenth of a second
_LAP_GAIN = 0.02  # less is no reason for more laps
_POLISHED = 4  # ranks up to which single layers are moved between every pair

Ring = tuple[Machine, ...]


class Search:
    """Tries rings and numbers of laps, within a fixed amount of work."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._goal = predictor, predictor.goal
        self._layers = len(predictor.model.layers)
        self._partitioner = Partitioner(predictor)
        self._tried: dict[tuple[str, ...], Layout] = {}

    def in_order(self, ring: Ring) -> Layout:
        """The best layout in which every machine keeps its place."""
        return self._refined(self._plain(ring))

    def among(self, machines: Ring) -> Layout:
        """The best layout with the first machine as head. Others may be left out or reordered."""
        head, workers = machines[0], machines[1:]
        if len(machines) <= _ALL_RINGS:
            sizes = range(min(len(machines), self._layers))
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
        return 1 if ranks == 1 else min(self._goal.counts or [self._layers // ranks])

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
                if counts[giver] >= laps and counts[taker] <= self._most(len(ring), laps):
                    best = _cheapest([best, self._predictor.layout(ring, counts, laps)])
            if best is before:
                return best

    def _best(self, rings: Iterable[Ring]) -> Layout:
        return _cheapest(self._plain(ring) for ring in rings if len(ring) <= self._layers)

    def _climb(self, machines: Ring) -> None:
        """Start from the members that the Partitioner picks, and change one at a time."""
        head = machines[0]
        workers = sorted(machines[1:], key=lambda machine: -machine.best_rate)
        best, ranks, seen = self._plain((head,)), min(len(machines), self._layers), set[int]()
        while ranks not in seen and len(seen) < 3:
            seen.add(ranks)
            rings = list(map(self._by_links, self._partitioner.members([head, *workers], ranks)))
            best = _cheapest([best, self._best(rings)])
            ranks = max(len(rings[0]), 2)
        if best.streams_layers or best.missing or len(machines) <= 2 * _ALL_RINGS:
            best = _cheapest([best, self._plain(self._by_links([head, *workers][: self._layers]))])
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
        added = outside if len(ring) < self._layers else []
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
        if (other.missing, other.cost) < (best.missing, best.cost * (1 - TOLERANCE)):
            best = other
    return best
