"""A rank's own experts: all in memory, or streamed through slots that its layers share."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import asdict
from fractions import Fraction
from itertools import pairwise

from pipeline.errors import InputError
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.disk_reader import DiskReader
from pipeline.model.loader import Loader
from pipeline.options import shown_size
from pipeline.params import ContextParams

from .prefetch import Prefetch
from .slots import Slots
from .store import ExpertStore, ResidentExperts
from .streamed import Counts, StreamedExperts

_LEAST_APART = 32  # slots. With fewer for any size of expert, all share slots of the largest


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

    def _shares(self) -> list[tuple[list[StreamedExperts], int, int]]:
        """Layers that share slots, how many they have, and of what size."""
        apart = self._divide(lambda store: (id(store.ops), store.size))
        if all(count >= min(_LEAST_APART, _experts(stores)) for stores, count, _ in apart):
            return apart
        return self._divide(lambda store: id(store.ops))

    def _divide(
        self, key: Callable[[StreamedExperts], Hashable]
    ) -> list[tuple[list[StreamedExperts], int, int]]:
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
