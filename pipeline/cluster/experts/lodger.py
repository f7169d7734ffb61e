"""The experts that a peer holds for one rank."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ...comm.wire import field
from ...errors import InputError, WireError
from ...kernels.interface import Floats, Ops
from ...kernels.interface.experts import Routes
from ...model.checkpoint import Checkpoint
from ...model.experts import ExpertStore, LocalStores, partial_sum
from ...model.experts.store import StoredExperts
from ...model.loader import Loader
from ...model.share import Backends
from ...params import ContextParams
from ..protocol import text_field
from .messages import Job, experts_of, records
from .room import Room

log = logging.getLogger(__name__)

_MAX_LAYERS = 4096


class Order(NamedTuple):
    """What a rank asks a peer to hold."""

    model_hash: str
    quant: str | None
    held: dict[int, range]  # by layer

    @classmethod
    def parse(cls, meta: dict[str, Any]) -> Self:
        if (quant := field(meta, "quant", str)) not in ("", "q8_0", "q4_0"):
            raise WireError(f"--quant {quant!r:.20} is not known here")
        held = {layer: range(*ids) for layer, *ids in records(meta, "experts", 3, _MAX_LAYERS)}
        return cls(text_field(meta, "model_hash"), quant or None, dict(sorted(held.items())))


class Lodger:
    """Loads an order, on this process's own --device, threads and bounds on experts."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        order: Order,
        room: Room,
        check: Callable[[], None],
    ) -> None:
        began, config = time.monotonic(), checkpoint.config
        if params.quant and params.quant != order.quant:
            raise InputError(
                f"--quant differs: {params.quant} here, {order.quant or 'none'} on the head"
            )
        for layer, ids in order.held.items():
            if not 0 <= ids.start < ids.stop <= experts_of(config, layer).count:
                raise WireError(f"layer {layer} has no experts [{ids.start}, {ids.stop})")
        self.order, self.checkpoint = order, checkpoint
        layers = list(order.held)
        homes = Backends(params).assign(layers)
        loads = {ops: Loader(checkpoint, ops, order.quant, check) for ops in homes.values()}
        self.backend = "+".join(ops.backend for ops in loads)
        self.isa = "+".join(ops.isa for ops in loads)
        sizes = [
            (len(ids), StoredExperts(loads[homes[at]], at, experts_of(config, at)).bytes_each)
            for at, ids in order.held.items()
        ]
        self._room = room
        self._local = LocalStores(params, room.take(self, sizes))
        self._stores: dict[int, tuple[Ops, ExpertStore]] = {}
        try:
            for layer, ops in homes.items():
                store = self._local(loads[ops], layer, experts_of(config, layer), order.held[layer])
                self._stores[layer] = ops, store
        except BaseException:
            self.close()
            raise
        self.is_resident = not self._local.stats()
        experts, seconds = sum(map(len, order.held.values())), time.monotonic() - began
        log.info("loaded %d experts of %d layers in %.1f s", experts, len(layers), seconds)

    def run(self, job: Job) -> Floats:
        ops, store = self._stores[job.layer]
        if ops.backend != "native":
            h, routes = ops.upload(job.h), Routes(job.ids, ops.upload(job.weights))
            parts = [partial_sum(ops, store, h, routes, subtree) for subtree in job.subtrees]
            return np.stack([ops.download(part) for part in parts])
        # The same without a copy, since the native ops take numpy's arrays and add in place.
        sums = np.full((len(job.subtrees), *job.h.shape), -0.0, np.float32)
        for subtree, part in zip(job.subtrees, sums, strict=True):
            if (
                result := store.run(job.h, Routes(job.ids, job.weights), part, subtree)
            ) is not part:
                part[:] = result
        return sums

    def close(self) -> None:
        self._stores.clear()
        self._local.close()
        self._room.give_back(self)
