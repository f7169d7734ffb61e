"""A peer's memory, shared among the ranks whose experts it holds."""

import logging
import threading
from collections.abc import Sequence
from itertools import accumulate

from pipeline.errors import InputError
from pipeline.kernels.gpus import working_gpu
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.system.free_memory import free_memory
from pipeline.system.memory import rss

log = logging.getLogger(__name__)

_SCRATCH_BYTES = 64 << 20  # for jobs and their sums
_GPU_SCRATCH_BYTES = 256 << 20  # likewise, and for its kernels
_GPU_SHARE = 0.9  # of its free memory, since some types are wider there than as stored
_STREAMED_SHARE = 7 / 8  # of the free memory; the rest is for any rank that comes later


class ShardMemory:
    """Decides where each rank's experts go on this peer: on the GPU, in memory, or on disk.

    It counts the bytes that it has promised, since loads overlap and streamed experts come late.
    """

    def __init__(self, params: ContextParams) -> None:
        self._params, self._idle = params, rss()
        self._promised: dict[object, int] = {}
        self._lock = threading.Lock()

    def take(self, owner: object, sizes: Sequence[tuple[int, int]]) -> tuple[int, int | None]:
        """Reserve memory. `sizes` has each layer's count of experts, and the bytes of one.

        Returns how many of the first layers go on the GPU, and the bytes within which to stream
        the experts of the others, or None if those fit in memory.
        """
        params, gpu = self._params, working_gpu(self._params)
        if not gpu or params.keeps_experts_on_cpu:
            return 0, self._take_on_host(owner, sizes)
        room = _GPU_SHARE * gpu.memory(with_held=False) - _GPU_SCRATCH_BYTES
        room = min(room, params.max_memory or room)
        totals = accumulate(count * each for count, each in sizes)
        on_gpu = sum(self._bounded(total, sizes) <= room for total in totals)
        if params.gpu_layers is not None:
            on_gpu = min(params.gpu_layers, len(sizes))
        if gpu.info.shares_memory:
            budget = self._take_on_host(owner, sizes)
            return 0 if budget else on_gpu, budget
        return on_gpu, self._take_on_host(owner, sizes[on_gpu:]) if sizes[on_gpu:] else None

    def _bounded(self, need: int, sizes: Sequence[tuple[int, int]]) -> int:
        """`need`, or less if --expert-cache or --expert-slots bounds it."""
        params, largest = self._params, max(each for _, each in sizes)
        bound = params.expert_cache or (params.expert_slots or 0) * largest
        return min(need, bound) if bound else need

    def _take_on_host(self, owner: object, sizes: Sequence[tuple[int, int]]) -> int | None:
        params, largest = self._params, max(each for _, each in sizes)
        need = self._bounded(sum(count * each for count, each in sizes), sizes)
        with self._lock:
            used, room = rss(), min(free_memory().values())
            if params.max_memory:
                room = min(room, params.max_memory - used)
            room -= _SCRATCH_BYTES + max(sum(self._promised.values()) - (used - self._idle), 0)
            if room < largest:
                lacking = shown_size(largest - room)
                raise InputError(f"it lacks {lacking} of memory even to read experts from disk")
            budget = None if need <= room else int(room * _STREAMED_SHARE)
            self._promised[owner] = budget or need
        if budget:
            shown = shown_size(need), shown_size(room)
            log.warning("the experts need %s and %s is free, so they are read from disk", *shown)
        return budget

    def give_back(self, owner: object) -> None:
        with self._lock:
            self._promised.pop(owner, None)
