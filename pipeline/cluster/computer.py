"""A worker's computing thread: it loads and runs layers, so that the port never waits on them."""

import logging
import threading
from contextlib import suppress

from ..params import ContextParams
from ..system.watchdog import Watchdog
from .holding import Holding
from .jobs import Jobs
from .keeper import Keeper

log = logging.getLogger(__name__)


class Computer:
    """Runs jobs in order. Only they may touch `keeper` and `holding`."""

    def __init__(self, params: ContextParams) -> None:
        self.keeper = Keeper(params)
        self.watchdog = Watchdog()
        self.jobs = Jobs()
        self.submit = self.jobs.put
        threading.Thread(target=self._run, name="compute", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self.jobs.get()()
            except Exception as error:  # such as a lost device's, when its memory is freed
                log.warning("this rank lets its layers go, after %r", error)
                with suppress(Exception):
                    self.keeper.drop()

    @property
    def holding(self) -> Holding:
        if self.keeper.holding is None:
            raise RuntimeError("work came before the layers were loaded")
        return self.keeper.holding
