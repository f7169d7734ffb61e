"""The experts that a peer holds for one rank."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.errors import DeviceError, InputError, WireError
from pipeline.kernels.interface import Floats, Ops
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.expert_cache import LocalStores
from pipeline.model.experts import ExpertStore, StoredExperts, partial_sum
from pipeline.model.loader import Loader
from pipeline.model.shard import Backends
from pipeline.params import ContextParams
from pipeline.placement import Assignment

from .job import Job, experts_of
from .memory import ShardMemory

log = logging.getLogger(__name__)


class Order(NamedTuple):
    """What a rank asks a peer to hold."""

    model_hash: str
    quant: str | None
    held: dict[int, range]  # by layer


class ExpertShard:
    """The loaded experts of one Order, on this process's own --device, threads and limits."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        order: Order,
        memory: ShardMemory,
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
        self._backends, self._memory = Backends(params), memory
        self._local, self._stores = LocalStores(params), dict[int, tuple[Ops, ExpertStore]]()
        while True:
            try:
                self._load(check)
                break
            except BaseException as error:
                self.close()
                if not (isinstance(error, DeviceError) and self._backends.retreat(error)):
                    raise
        # Neither a disk nor a GPU can make a job wait.
        self.is_prompt = not self._local.stats() and self.backend == "native"
        experts, seconds = sum(map(len, order.held.values())), time.monotonic() - began
        log.info("loaded %d experts of %d layers in %.1f s", experts, len(order.held), seconds)

    def _load(self, check: Callable[[], None]) -> None:
        backends, config, held = self._backends, self.checkpoint.config, self.order.held
        load = Loader(self.checkpoint, backends.cpu, self.order.quant, check)
        sizes = [
            (len(ids), StoredExperts(load, at, experts_of(config, at)).bytes_each)
            for at, ids in held.items()
        ]
        count, budget = self._memory.take(self, sizes)
        layers = tuple(range(layer, layer + 1) for layer in held)
        homes = backends.assign(Assignment(layers, gpu_layers=count)).experts
        loads = {
            ops: Loader(self.checkpoint, ops, self.order.quant, check) for ops in homes.values()
        }
        self.backend = "+".join(ops.backend for ops in loads)
        self.isa = "+".join(ops.isa for ops in loads)
        self._local = LocalStores(backends.params, budget, list(held)[:count])
        for layer, ops in homes.items():
            store = self._local(loads[ops], layer, experts_of(config, layer), held[layer])
            self._stores[layer] = ops, store

    def run(self, job: Job) -> Floats:
        ops, store = self._stores[job.layer]
        try:
            h, routes = ops.upload(job.h), ops.upload_routes(job.ids, job.weights)
            return np.array([partial_sum(ops, store, h, routes, tree) for tree in job.subtrees])
        except DeviceError as error:
            self._backends.retreat(error)  # for the rank's next order
            raise

    def close(self) -> None:
        self._stores.clear()
        self._local.close()
        self._memory.give_back(self)
