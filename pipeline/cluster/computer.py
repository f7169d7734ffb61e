"""A worker's computing thread: it loads and runs layers, so that the port never waits on them."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from ..model.checkpoint import Checkpoint
from ..model.files.weights import some_of
from ..model.manifest import verify
from ..model.share import Backends, Share
from ..params import ContextParams
from .report import rss

log = logging.getLogger(__name__)


class Computer:
    """Runs jobs in order. Only they may call `load` and touch `share`."""

    def __init__(self, params: ContextParams, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._backends: Backends | None = Backends(params)  # now, so that a bad --device fails now
        self._loaded: object = None  # what `share` was made from
        self._share: Share | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.submit = self._jobs.put
        self.idle_rss = rss()
        threading.Thread(target=self._run, name="compute", daemon=True).start()

    def _run(self) -> None:
        while True:
            self._jobs.get()()

    @property
    def share(self) -> Share:
        if self._share is None:
            raise RuntimeError("work came before the layers were loaded")
        return self._share

    def load(
        self, params: ContextParams, layers: range, manifest: object, check: Callable[[], None]
    ) -> int:
        """Hold these layers, with empty caches. Returns how many tensors could not be verified."""
        checkpoint, began = self.checkpoint, time.monotonic()
        unverified = verify(checkpoint, checkpoint.layer_tensors(layers), manifest)
        if unverified:
            log.warning("the head has no digest to compare with for %s", some_of(unverified))
        wanted = (layers, params.quant, params.cache_type, params.context, manifest)
        if wanted != self._loaded:
            self._loaded = self._share = None  # freed before the new layers take their place
            # Ops keep hold of the memory that they last loaded into, so each load has its own.
            backends, self._backends = self._backends or Backends(params), None
            self._share = Share(
                checkpoint, backends, layers, params.quant, params.cache_type, check, params.context
            )
            self._loaded = wanted
            seconds = time.monotonic() - began
            log.info("loaded layers %d to %d in %.1f s", layers.start, layers.stop - 1, seconds)
        return len(unverified)

    def forget_all(self) -> None:
        if self._share:
            self._share.forget_all()
