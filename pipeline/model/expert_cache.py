"""A rank's cache of routed experts, which are read from disk as they are chosen.

Decode visits the layers in a cycle, on which evicting the least recent expert misses every time
once a token's experts outnumber the slots. So the least used goes. Use is counted for every expert,
in memory or not, and fades. A batch counts as a few tokens at most, so a prefill's scan adds little
to any but its own favourites, and what it reads in is the first to go again.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.kernels.interface import Array, Mlp, Ops, Routes
from pipeline.kernels.read_queue import Job
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.system import watchdog

from .config.feed_forward import ExpertsConfig
from .experts import ExpertStore, ResidentExperts, StoredExperts, mlp_of
from .files.blob import extent_of
from .files.disk_reader import DiskReader
from .loader import Loader

_TRIAL = 16  # passes through the layers, half of them guessing
_PAUSES = 64, 512  # passes between trials: at first, and at most while the verdict stays the same
_LEAST_GAIN, _LEAST_WINS = 1.03, 6  # in so many of the trial's pairs, since one stall skews a sum
_HALF_LIFE = 16  # tokens
_MOST_WEIGHT = 8  # tokens, of one batch
_EMPTY = -1.0  # the score of a slot that holds nothing
_WINDOW_BYTES = 32 << 20  # enough on its way to keep a drive busy
_SCAN = 0.9  # a batch that needs this share of one layer's experts will need the next one's too
_WAVE_VALUES = 1 << 21  # of output, which takes scratch memory until the next wave
_LEAST_APART = 32  # slots. With fewer for any size of expert, all share slots of the largest


class Prefetch:
    """Decides whether to read the next layer's likely experts ahead.

    It pays only while the drive has time to spare. `mode` is on, off or auto, which tries both in
    turn and keeps guessing if that was faster.
    """

    def __init__(self, mode: str) -> None:
        self.allowed = mode != "off"
        self.guessing = mode == "on"
        self.kept = self.guessing  # the last verdict
        self._auto = mode == "auto"
        self._passes, self._pause = 0, 0
        self._seconds: dict[bool, list[float]] = {False: [], True: []}

    def passed(self, seconds: float) -> None:
        """A pass of decode has ended, and took this long for each token."""
        if not self._auto:
            return
        if self._passes >= 0:
            self._seconds[self.guessing].append(seconds)
        self._passes += 1
        if self._passes == _TRIAL:
            pairs = zip(self._seconds[False], self._seconds[True], strict=True)
            gains = sum(off > _LEAST_GAIN * on for off, on in pairs) >= _LEAST_WINS
            longer = 2 * self._pause if gains == self.kept else 0
            self.kept, self._pause = gains, min(max(longer, _PAUSES[0]), _PAUSES[1])
            self._passes, self._seconds = -self._pause, {False: [], True: []}
        # Off, on, on, off: a cache that is warming up favours neither.
        self.guessing = self.kept if self._passes < 0 else self._passes % 4 in (1, 2)


class ExpertTable:
    """A table of one layer's experts: each one's use, its slot, and its place on disk."""

    def __init__(self, ops: Ops, reader: DiskReader, stored: StoredExperts) -> None:
        self.stored = stored
        matrices = stored.matrices(0)
        self.sizes = [ops.matrix_bytes(matrix) for matrix in matrices]
        self.layout = stored.activation, *((m.type, m.rows, m.columns) for m in matrices)
        self.use = np.zeros(stored.count)
        self.slot_of = np.full(stored.count, -1)  # -1 while it is not in memory
        places = [reader.locate(stored.matrices(expert)) for expert in range(stored.count)]
        self.places = np.array(places) if all(places) else None

    def count(self, uses: NDArray[np.intp], tokens: int) -> None:
        """`uses` is how many of a batch's tokens chose each expert."""
        weight = min(tokens, _MOST_WEIGHT)
        self.use *= 0.5 ** (weight / _HALF_LIFE)
        self.use += uses * (weight / tokens)


class Slots:
    """A cache of experts in slots of one size, which evicts the least used.

    A pinned slot is never taken: its expert is being read, or is about to run.
    """

    def __init__(self, ops: Ops, reader: DiskReader, count: int, size: int, now: bool) -> None:
        self.count, self.size = count, size
        self._ops, self._reader = ops, reader
        self._memory = ops.memory(count * size, now)
        self._score = np.full(count, _EMPTY)
        self._pins = np.zeros(count)  # infinite where pinned
        self._owners: list[tuple[ExpertTable, int] | None] = [None] * count
        self._jobs: list[Job | None] = [None] * count
        self._views: list[tuple[Hashable, Mlp] | None] = [None] * count

    def window(self, used: int) -> int:
        """The most experts to have on their way. Each displaces one, so a scan gets few."""
        return max(min(self.count // 4, _WINDOW_BYTES // self.size), used, 2)

    def rescore(self, table: ExpertTable) -> None:
        present = table.slot_of >= 0
        self._score[table.slot_of[present]] = table.use[present]

    def pin(self, slots: Sequence[int]) -> None:
        self._pins[slots] = np.inf

    def unpin(self, slots: Sequence[int]) -> None:
        self._pins[slots] = 0

    def fetch(self, table: ExpertTable, expert: int, prefetch: bool = False) -> int | None:
        """Starts to read an expert into a slot, and pins that. None if all are pinned."""
        slot = int((self._score + self._pins).argmin())
        if self._pins[slot]:
            return None
        self._evict(slot)
        if (earlier := self._jobs[slot]) and not earlier.done:
            earlier.cancel()
        view = self._view(slot, table)
        matrices = *view.first_matrices, view.down
        self._jobs[slot] = self._reader.fill_from(
            self._ops,
            None if table.places is None else table.places[expert].tolist(),
            matrices,
            lambda: zip(table.stored.matrices(expert), matrices, strict=True),
            prefetch,
        )
        self._owners[slot], table.slot_of[expert] = (table, expert), slot
        self._score[slot], self._pins[slot] = table.use[expert], np.inf
        return slot

    def job(self, slot: int) -> Job:
        job = self._jobs[slot]
        assert job
        return job

    def expert(self, slot: int) -> Mlp:
        view = self._views[slot]
        assert view
        return view[1]

    def abandon(self, slot: int) -> None:
        """Unpin a slot. An expert that has not wholly arrived is forgotten."""
        job = self.job(slot)
        if not job.filled:
            job.drop()
            self._evict(slot)
        self._pins[slot] = 0

    def close(self) -> None:
        for slot, job in enumerate(self._jobs):
            self._evict(slot)
            if job:
                job.cancel()

    def _view(self, slot: int, table: ExpertTable) -> Mlp:
        view = self._views[slot]
        if not view or view[0] != table.layout:
            offsets = accumulate(table.sizes[:-1], initial=slot * self.size)
            matrices = [
                self._ops.matrix_in(matrix, self._memory, offset)
                for matrix, offset in zip(table.stored.matrices(0), offsets, strict=True)
            ]
            view = self._views[slot] = table.layout, mlp_of(matrices, table.stored.activation)
        return view[1]

    def _evict(self, slot: int) -> None:
        if owner := self._owners[slot]:
            table, expert = owner
            table.slot_of[expert] = -1
        self._owners[slot], self._score[slot] = None, _EMPTY


@dataclass
class Counts:
    """What a rank's streamed experts have needed, found in memory and waited for."""

    needed: int = 0  # experts, once for each batch
    hits: int = 0  # of those, in memory before anything asked for them
    prefetched: int = 0
    prefetch_hits: int = 0
    wait_s: float = 0.0


class StreamedExperts:
    """The ExpertStore of one layer whose experts come from disk, through the rank's slots."""

    slots: Slots

    def __init__(
        self, rank: LocalStores, load: Loader, layer: int, config: ExpertsConfig, held: range | None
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


_Share = tuple[list[StreamedExperts], int, int]  # layers, their number of slots, and a slot's size


class LocalStores:
    """Makes the ExpertStore of each of a rank's layers, and shares slots among the streamed ones.

    It is a StoreMaker, for one thread. `budget` is in bytes, and also covers the reader's buffers.
    It does not bound the layers in `resident`, whose experts a plan has put on a GPU.
    Streamed experts take no memory and no thread until one runs, or `prepare`.
    """

    def __init__(
        self, params: ContextParams, budget: int | None = None, resident: Collection[int] = ()
    ) -> None:
        self._resident = () if params.expert_cache or params.expert_slots else resident
        self.reader = DiskReader(params.chunk_kb << 10, params.io_threads)
        self.counts = Counts()
        self.prefetch = Prefetch(params.expert_prefetch)
        self._most_slots, self._cache = params.expert_slots, params.expert_cache
        self._most_bytes = params.expert_cache
        if budget is not None and budget != params.expert_cache:
            left = max(budget - params.io_threads * (params.chunk_kb << 10), 1)
            self._most_bytes = min(left, params.expert_cache or left)
        self._stores: dict[int, StreamedExperts] = {}
        self._pools: list[Slots] = []
        self._last: StreamedExperts | None = None  # the one that ran last
        self._left_at = self._pass_s = 0.0
        self._last_layer = self._tokens_before = 0

    def __call__(
        self, load: Loader, layer: int, config: ExpertsConfig, held: range | None = None
    ) -> ExpertStore:
        """Make a layer's store. `held` are the only ids that will run here, if not all."""
        if layer in self._resident or not (self._most_slots or self._most_bytes):
            return ResidentExperts(load, layer, config, held)
        self.release()
        store = self._stores[layer] = StreamedExperts(self, load, layer, config, held)
        for stack in store.table.stored.stacks:
            self.reader.files.hold(load.checkpoint.files(stack.name))
        self._require_one_each()
        return store

    def prepare(self) -> None:
        """Take the slots' memory now, and not in a request. Call it after the last layer."""
        if self._stores and not self._pools:
            self._make_pools(now=True)

    def stats(self) -> dict[str, float]:
        """Totals since the start. Empty if no expert is streamed."""
        if not self._stores:
            return {}
        counts, pools = self.counts, self._shares()
        return {
            "slots": sum(count for _, count, _ in pools),
            "slot_bytes": sum(count * size for _, count, size in pools),
            "experts": sum(len(store.held) for store in self._stores.values()),
            **asdict(counts),
            "hit_rate": counts.hits / max(counts.needed, 1),
            **self.reader.stats(),
            "prefetch": self.prefetch.kept,
        }

    def release(self) -> None:
        """Frees the slots. They are made again when an expert next runs."""
        if self._pools:
            for store in self._stores.values():
                store.prefetched.clear()
                del store.slots
        while self._pools:
            self._pools.pop().close()
        self._last = None

    def close(self) -> None:
        self.release()
        self.reader.close()

    def enter(self, store: StreamedExperts) -> None:
        """Gives every layer its slots, and drops what was read ahead for any other."""
        if not self._pools:
            self._make_pools(now=False)
        expected = self._last and self._last.following
        if expected and expected is not store:
            expected.drop_prefetched()
        if expected is not store or (self._last and self._last.layer + 1 != store.layer):
            self._left_at = time.perf_counter()  # the time since may have been other ranks'
        self._last = store

    def leave(self, store: StreamedExperts, tokens: int, scanned: bool) -> None:
        """Times each pass through the layers, attention too, since reading ahead slows that."""
        now = time.perf_counter()
        self._pass_s += math.nan if scanned else (now - self._left_at) / tokens
        self._left_at = now
        if store.layer == self._last_layer:
            if tokens == self._tokens_before and not math.isnan(self._pass_s):
                self.prefetch.passed(self._pass_s)
            self._pass_s, self._tokens_before = 0.0, tokens

    def _make_pools(self, now: bool) -> None:
        for stores, count, size in self._shares():
            slots = Slots(stores[0].ops, self.reader, count, size, now)
            self._pools.append(slots)
            for store in stores:
                store.slots = slots
        ordered = [self._stores[layer] for layer in sorted(self._stores)]
        for store, following in pairwise(ordered):
            store.following = following if following.ops is store.ops else None
        self._last_layer = ordered[-1].layer

    def _shares(self) -> list[_Share]:
        apart = self._divide(lambda store: (id(store.ops), store.size))
        if all(count >= min(_LEAST_APART, _experts(stores)) for stores, count, _ in apart):
            return apart
        return self._divide(lambda store: id(store.ops))

    def _divide(self, key: Callable[[StreamedExperts], Hashable]) -> list[_Share]:
        """Each group gets one slot, and then the same share of its other experts as the rest."""
        groups = defaultdict(list)
        for store in list(self._stores.values()):
            groups[key(store)].append(store)
        sizes = [max(store.size for store in stores) for stores in groups.values()]
        wants = [_experts(stores) - 1 for stores in groups.values()]
        share = Fraction(1)
        if self._most_slots and any(wants):
            share = min(share, Fraction(self._most_slots - len(sizes), sum(wants)))
        if self._most_bytes and any(wants):
            wanted = sum(want * size for want, size in zip(wants, sizes, strict=True))
            share = min(share, Fraction(self._most_bytes - sum(sizes), wanted))
        share = max(share, Fraction(0))
        counts = [1 + int(share * want) for want in wants]
        if not self._most_bytes:  # what rounding left over
            for at in range(int(share * sum(wants)) + len(counts) - sum(counts)):
                counts[at] += 1
        return list(zip(groups.values(), counts, sizes, strict=True))

    def _require_one_each(self) -> None:
        sizes = [size for _, _, size in self._divide(lambda store: id(store.ops))]
        if self._most_slots and self._most_slots < len(sizes):
            raise InputError(
                "--expert-slots must be 2 or more: the device and the CPU need one each"
            )
        if self._cache and self._cache < sum(sizes):
            raise InputError(
                f"--expert-cache {shown_size(self._cache)} cannot hold one expert"
                f"{' on each device' * (len(sizes) > 1)}: give at least {sum(sizes)} bytes"
            )


def _experts(stores: list[StreamedExperts]) -> int:
    return sum(len(store.held) for store in stores)
