"""A layer's experts, read from disk as they are chosen. Those at hand run while the rest arrive."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import Array
from pipeline.kernels.interface.base import Mlp
from pipeline.kernels.interface.experts import Routes
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.blob import extent_of
from pipeline.model.files.disk_reader import DiskReader
from pipeline.model.loader import Loader
from pipeline.system import watchdog

from .prefetch import Prefetch
from .slots import ExpertTable, Slots
from .store import StoredExperts

_SCAN = 0.9  # a batch that needs this share of one layer's experts will need the next one's too
_WAVE_VALUES = 1 << 21  # of output, which takes scratch memory until the next wave


@dataclass
class Counts:
    """What a rank's streamed experts have needed, found in memory and waited for."""

    needed: int = 0  # experts, once for each batch
    hits: int = 0  # of those, in memory before anything asked for them
    prefetched: int = 0
    prefetch_hits: int = 0
    wait_s: float = 0.0


class Rank(Protocol):
    """What the streamed layers of a rank share."""

    reader: DiskReader
    counts: Counts
    prefetch: Prefetch

    def enter(self, store: "StreamedExperts") -> None:
        """Gives every layer its slots, and drops what was read ahead for any other."""

    def leave(self, store: "StreamedExperts", tokens: int, scanned: bool) -> None: ...


class StreamedExperts:
    """The ExpertStore of one layer whose experts come from disk, through the rank's slots."""

    slots: Slots

    def __init__(
        self, rank: Rank, load: Loader, layer: int, config: ExpertsConfig, held: range | None
    ) -> None:
        self.ops, self.layer, self.used = load.ops, layer, config.used
        self.held = range(config.count) if held is None else held
        self.table = ExpertTable(load.ops, rank.reader, StoredExperts(load, layer, config))
        self.size = sum(self.table.sizes)  # of one expert in memory
        self.following: StreamedExperts | None = None
        self.prefetched: dict[int, int] = {}  # expert -> slot, for those read ahead
        self._rank = rank
        self._wave_uses = max(_WAVE_VALUES // load.config.hidden, 1)
        self._choose: Callable[[Array], Routes] | None = None
        self._file_order = _file_order(self.table.stored, self.held)

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        self._choose = choose

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        rank, tokens = self._rank, len(h)
        uses = self._uses(routes, only)
        needed = self._file_order[uses[self._file_order] > 0].tolist()
        if len(needed) != np.count_nonzero(uses):
            raise ValueError("a chosen expert is not held")
        if not needed:
            return add_to
        rank.enter(self)
        self.table.count(uses, tokens)
        self.slots.rescore(self.table)
        scanned = tokens > 1 and len(needed) >= _SCAN * len(self.held)

        def look_ahead() -> None:
            if self.following and rank.prefetch.allowed:
                if scanned:
                    self.following.read_ahead(None)
                elif rank.prefetch.guessing and only is None:  # then `add_to` is the residual
                    self.following.read_ahead(add_to)

        mixture = self.ops.mixture(h, routes, only)
        self._feed(needed, uses.tolist(), mixture.add, look_ahead)
        result = mixture.finish(add_to)
        rank.leave(self, tokens, scanned)
        return result

    def read_ahead(self, x: Array | None) -> None:
        """The experts that the residual stream `x` would choose here; with None, the first ones."""
        likely = self._file_order
        if x is not None:
            if not self._choose:
                return
            likely = likely[self._uses(self._choose(x), None)[likely] > 0]
        slots, table = self.slots, self.table
        absent = likely[table.slot_of[likely] < 0].tolist()
        for expert in absent[: min(slots.window(self.used), slots.count // 2)]:
            if (slot := slots.fetch(table, expert, prefetch=True)) is None:
                break
            self.prefetched[expert] = slot
            self._rank.counts.prefetched += 1

    def drop_prefetched(self) -> None:
        while self.prefetched:
            self.slots.abandon(self.prefetched.popitem()[1])

    def _uses(self, routes: Routes, only: range | None) -> NDArray[np.intp]:
        """How many tokens chose each expert."""
        ids, count = self.ops.download_ids(routes).ravel(), self.table.stored.count
        if ids.size and not 0 <= ids.min() <= ids.max() < count:
            raise ValueError("a token's experts are out of range or out of order")
        uses = np.bincount(ids, minlength=count)
        if only is not None:
            uses[: only.start] = uses[only.stop :] = 0
        return uses

    def _feed(
        self,
        needed: list[int],
        uses: list[int],
        run: Callable[[object], None],
        look_ahead: Callable[[], None],
    ) -> None:
        """Passes each needed expert to `run` once, in waves of whichever have arrived."""
        slots, table, counts = self.slots, self.table, self._rank.counts
        coming = {e: self.prefetched.pop(e) for e in needed if e in self.prefetched}
        self.drop_prefetched()
        for expert, slot in list(coming.items()):
            job = slots.job(slot)
            job.hurry()
            if job.done and not job.filled:  # it gets tries of its own, now that it is needed
                slots.abandon(coming.pop(expert))
        slot_of = table.slot_of.tolist()
        hits = {e: slot_of[e] for e in needed if slot_of[e] >= 0 and e not in coming}
        absent = deque(e for e in needed if slot_of[e] < 0)
        slots.pin(list(hits.values()))
        counts.needed += len(needed)
        counts.hits += len(hits)
        counts.prefetch_hits += len(coming)
        window, looked = slots.window(self.used), False
        most = window + len(coming) // 2  # or the drive would idle while those run
        try:
            while hits or coming or absent:
                watchdog.advance()
                while absent and len(coming) < most:
                    if (free := slots.fetch(table, absent[0])) is None:
                        break
                    coming[absent.popleft()] = free
                if not absent and not looked and len(coming) <= window:
                    looked = True
                    look_ahead()
                if not hits and not any(slots.job(slot).done for slot in coming.values()):
                    began = time.perf_counter()
                    slots.job(next(iter(coming.values()))).wait()
                    counts.wait_s += time.perf_counter() - began
                wave = self._wave(hits | coming, uses)
                experts: list[Mlp | None] = [None] * len(uses)
                for expert, slot in wave.items():
                    experts[expert] = slots.expert(slot)
                run(self.ops.expert_set(experts, table.stored.biases))
                slots.unpin([(hits if e in hits else coming).pop(e) for e in wave])
            if not looked:
                look_ahead()
        finally:
            for slot in (hits | coming).values():
                slots.abandon(slot)

    def _wave(self, pinned: dict[int, int], uses: list[int]) -> dict[int, int]:
        wave, room = {}, self._wave_uses
        for expert, slot in pinned.items():
            job = self.slots.job(slot)
            if room > 0 and job.done:
                if not job.filled:
                    job.wait()  # which tries again, or raises
                wave[expert] = slot
                room -= uses[expert]
        return wave


def _file_order(stored: StoredExperts, held: range) -> NDArray[np.intp]:
    """With a tensor for each expert, 10 may well lie before 2."""
    gates = stored.stacks[0]
    rows = gates.rows // stored.count

    def place(expert: int) -> tuple[str, int]:
        extent = extent_of(gates.read, expert * rows, expert * rows + 1)
        return (str(extent.path), extent.offset) if extent else ("", expert)

    return np.array(sorted(held, key=place), np.intp)
