"""Runs prefill and decode of one rank under each setting for its experts."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from pipeline.batch import Batch, Span
from pipeline.kernels.interface import Array, Routes
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.expert_cache import LocalStores
from pipeline.model.experts import ExpertStore, ResidentExperts
from pipeline.model.loader import Loader
from pipeline.model.shard import Backends, ModelShard
from pipeline.params import ContextParams

from .report import Phase, Setting

USUAL_BATCH = 512  # prompt tokens
_COUNTERS = ("needed", "hits", "prefetch_hits", "bytes_read", "read_s", "repack_s", "wait_s")


class Sample(NamedTuple):
    """One run of one setting."""

    prefill: Phase
    decode: Phase
    digest: bytes  # of all the logits
    direct: bool


class _SwappableStore:
    """A layer's ExpertStore, which passes each call to whichever store it has been given."""

    store: ExpertStore
    choose: Callable[[Array], Routes]

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        self.layer = load, layer, config
        self.resident: ExpertStore | None = None

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        return self.store.run(h, routes, add_to, only)

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        self.choose = choose


class ExpertsRunner:
    """One rank whose dense weights load once, and whose experts can be moved between runs."""

    def __init__(self, params: ContextParams, checkpoint: Checkpoint) -> None:
        self._params = params
        self._layers: list[_SwappableStore] = []
        backends, layers = Backends(params), range(checkpoint.config.layers)
        self.shard = ModelShard(
            checkpoint, backends, layers, params.quant, params.cache_type, stores=self._new_store
        )
        self._ends = self.shard.load_ends()

    def slots_in(self, size: int) -> int:
        return int(self._stats_with(size)["slots"])

    def all_experts(self) -> tuple[int, int]:
        """Their number, and their bytes in memory."""
        stats = self._stats_with(1 << 59)
        return int(stats["slots"]), int(stats["slot_bytes"])

    def close(self) -> None:
        self.shard.close()
        self._layers.clear()
        del self._ends

    def run(self, setting: Setting, prompt: Sequence[int], rest: Sequence[int]) -> Sample:
        """From empty slots. Decode is fed `rest`, so that every setting does the same work."""
        with closing(self._streamed(replace(self._params, **setting.options()))) as stores:
            stores.prepare()
            self.shard.forget_all()
            digest, size = hashlib.sha256(), self._params.chunk_size or USUAL_BATCH

            def phase(tokens: Sequence[int], start: int, step: int) -> Phase:
                before, seconds = stores.stats(), 0.0
                for at in range(0, len(tokens), step):
                    began, some = time.perf_counter(), tokens[at : at + step]
                    batch = Batch(0, (Span(0, start + at, len(some), 1),))
                    logits = self._ends.logits(self.shard.forward(batch, self._ends.embed(some)))
                    seconds += time.perf_counter() - began
                    digest.update(logits.tobytes())
                return _phase(len(tokens), seconds, before, stores.stats())

            phases = phase(prompt, 0, size), phase(rest, len(prompt), 1)
            return Sample(*phases, digest.digest(), stores.reader.files.direct)

    def _stats_with(self, size: int) -> dict[str, float]:
        with closing(self._streamed(replace(self._params, expert_cache=size))) as stores:
            return stores.stats()

    def _new_store(self, load: Loader, layer: int, config: ExpertsConfig) -> _SwappableStore:
        self._layers.append(_SwappableStore(load, layer, config))
        return self._layers[-1]

    def _streamed(self, params: ContextParams) -> LocalStores:
        """Gives every layer a new streamed store, or its resident one if `params` set no bound."""
        stores = LocalStores(params)
        for swappable in self._layers:
            if params.expert_slots or params.expert_cache:
                swappable.store = stores(*swappable.layer)
            else:
                swappable.store = swappable.resident = swappable.resident or ResidentExperts(
                    *swappable.layer
                )
            swappable.store.foresee(swappable.choose)
        return stores


def _phase(tokens: int, seconds: float, before: dict[str, float], after: dict[str, float]) -> Phase:
    gained = {name: after.get(name, 0) - before.get(name, 0) for name in _COUNTERS}
    needed = gained["needed"]
    return Phase(
        seconds=seconds,
        tokens_per_s=tokens / seconds,
        hit_rate=gained["hits"] / needed if needed else 1.0,
        prefetch_hit_rate=gained["prefetch_hits"] / max(needed, 1),
        bytes_per_token=gained["bytes_read"] / tokens,
        read_s=gained["read_s"],
        repack_s=gained["repack_s"],
        wait_s=gained["wait_s"],
    )
