"""A worker's computing thread: it loads and runs layers, so that the port never waits on them."""

import threading

from ..params import ContextParams
from ..system.processes import effort_meter
from .holding import Holding
from .jobs import Jobs
from .keeper import Keeper


class Computer:
    """Runs jobs in order. Only they may touch `keeper` and `holding`."""

    def __init__(self, params: ContextParams) -> None:
        self.keeper = Keeper(params)
        self.in_a_batch = False  # the jobs say so
        self.jobs = Jobs()
        self.submit = self.jobs.put
        self._effort: object = None
        self._stalled_s = 0.0
        thread = threading.Thread(target=self._run, name="compute", daemon=True)
        thread.start()
        self._meter = effort_meter(thread)

    def _run(self) -> None:
        while True:
            self.jobs.get()()

    @property
    def holding(self) -> Holding:
        if self.keeper.holding is None:
            raise RuntimeError("work came before the layers were loaded")
        return self.keeper.holding

    def stalled_s(self, passed_s: float = 0) -> float:
        """For how long a batch has used neither processor nor disk, which a long batch does.

        The caller gives the time since its last call, so that a pause of the process is left out.
        """
        effort = self._meter() if self.in_a_batch and self._meter else None
        still = effort is not None and effort == self._effort
        self._effort, self._stalled_s = effort, self._stalled_s + passed_s if still else 0.0
        return self._stalled_s
