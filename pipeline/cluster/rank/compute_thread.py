"""A worker's computing thread: it loads and runs layers, so that the port never waits on them."""

import logging
import threading
from contextlib import suppress

from pipeline.params import ContextParams
from pipeline.system.watchdog import Watchdog

from .job_queue import JobQueue
from .model_runner import ModelRunner
from .runner_cache import RunnerCache

log = logging.getLogger(__name__)


class ComputeThread:
    """Runs jobs in order. Only they may touch `runner_cache` and `runner`."""

    def __init__(self, params: ContextParams) -> None:
        self.runner_cache = RunnerCache(params)
        self.watchdog = Watchdog()
        self.jobs = JobQueue()
        self.submit = self.jobs.put
        threading.Thread(target=self._run, name="compute", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self.jobs.get()()
            except Exception as error:  # such as a lost device's, when its memory is freed
                log.warning("this rank lets its layers go, after %r", error)
                with suppress(Exception):
                    self.runner_cache.drop()

    @property
    def runner(self) -> ModelRunner:
        if self.runner_cache.runner is None:
            raise RuntimeError("work came before the layers were loaded")
        return self.runner_cache.runner
