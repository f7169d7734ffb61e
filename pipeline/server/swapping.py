"""The blocking steps of a swap: what can be checked beforehand, and making the next ring."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.engine.api.ring import Ring, monitor_of, ring_in, status_of
from pipeline.errors import RingError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends
from pipeline.params import ContextParams

Result = TypeVar("Result")


def in_thread(job: Callable[[], Result]) -> asyncio.Future[Result]:
    """On a thread of its own, so that a download holds up neither other jobs nor the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="swap", daemon=True).start()
    return asyncio.wrap_future(future)


def check_ring(params: ContextParams, present: Ring) -> None:
    """Raise what can be known to stop this model, and download it. The present ring serves on."""
    if (monitor := monitor_of(present)) and (leaving := monitor.leaving()):
        raise RingError(f"{', '.join(leaving)} would exit with the present ring, as --once says")
    Ring(params).close()  # its config, tokenizer and split
    if (params.backend, params.device) != (present.params.backend, present.params.device):
        Backends(params)
    checkpoint = open_checkpoint(params.model)
    layers = range(checkpoint.config.layers)
    for name in checkpoint.end_tensors() + checkpoint.layer_tensors(layers):
        checkpoint.tensor(name)  # which fetches its shard, and reads no weights


def successor(params: ContextParams, preset_info: PresetInfo, present: Ring) -> Ring:
    """A ring that is not started yet, and will wait for no worker that the present one lacks."""
    preset_info = preset_info._replace(follows=True, keeps_workers=not params.local)
    if not params.local:  # whose workers are started afresh
        members = status_of(present).members
        missing = (one.address for one in members if one.reason or one.state == "awaited")
        preset_info = preset_info._replace(missing=frozenset(missing))
    return ring_in(preset_info, params)
